"""softmax, log_softmax and softmin."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxact.mx._symbols import takes_symbol_attributes
from jaxact.primitives._core.arguments import Operand, as_array, as_float
from jaxact.primitives._softmax import functions as operators
from jaxact.shapes._core.arguments import axis_from_end, real
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import expect


@takes_symbol_attributes
def softmax(
    data: Operand,
    length: Operand | None = None,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeLike | None = None,
    use_length: bool = False,
    *,
    name: str | None = None,
) -> Array:
    """The softmax of `data / temperature` along `axis`.

    Args:
      data: the logits.
      length: an integer for each row. Entries at or past it get probability 0 and gradient 0.
      axis: the axis of a row.
      temperature: divides the logits.
      dtype: the result's type, a float.
      use_length: whether there is a `length`.
      name: ignored.

    Returns:
      An array of `data`'s shape.

    Raises:
      ShapeError: if `axis` or `length` does not fit `data`, or `length` disagrees with
        `use_length`.
      TypeError: if `length` is not integers, or `dtype` is not a float.

    Examples:
      >>> print(jaxact.mx.softmax([[1.0, 1.0, 9.0]], [2], use_length=True))
      [[0.5 0.5 0. ]]
    """
    x = as_array("softmax", data)
    if bool(use_length) != (length is not None):
        raise ShapeError(
            "softmax: length and use_length=True go together, and only one was given. The second "
            "positional argument is length: pass axis by keyword."
        )
    where = None if length is None else _within(as_array("softmax", length), x, axis)
    return _apply("softmax", operators.softmax, x, axis, temperature, dtype, where)


@takes_symbol_attributes
def log_softmax(
    data: Operand,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeLike | None = None,
    use_length: bool = False,
    *,
    name: str | None = None,
) -> Array:
    """The logarithm of `softmax`.

    Args:
      data: the logits.
      axis: the axis of a row.
      temperature: divides the logits.
      dtype: the result's type, a float.
      use_length: must be false.
      name: ignored.

    Returns:
      An array of `data`'s shape.

    Raises:
      ShapeError: if `axis` is out of range.
      ValueError: if `use_length` is true.
      TypeError: if `dtype` is not a float.

    Examples:
      >>> print(jaxact.mx.log_softmax([1000.0, 0.0], temperature=2.0)[1])
      -500.0
    """
    x = _without_length("log_softmax", data, use_length)
    return _apply("log_softmax", operators.log_softmax, x, axis, temperature, dtype)


@takes_symbol_attributes
def softmin(
    data: Operand,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeLike | None = None,
    use_length: bool = False,
    *,
    name: str | None = None,
) -> Array:
    """The `softmax` of `-data`.

    Args:
      data: the logits.
      axis: the axis of a row.
      temperature: divides the logits.
      dtype: the result's type, a float.
      use_length: must be false.
      name: ignored.

    Returns:
      An array of `data`'s shape.

    Raises:
      ShapeError: if `axis` is out of range.
      ValueError: if `use_length` is true.
      TypeError: if `dtype` is not a float.

    Examples:
      >>> print(jaxact.mx.softmin([1000.0, 0.0]))
      [0. 1.]
    """
    x = _without_length("softmin", data, use_length)
    return _apply("softmin", operators.softmax, -x, axis, temperature, dtype)


def _without_length(name: str, data: Operand, use_length: bool) -> Array:
    if use_length:
        raise ValueError(f"{name}: only softmax supports use_length. Use jaxact's `where` instead.")
    return as_float(name, as_array(name, data))


def _within(length: Array, x: Array, axis: int) -> Array:
    """Whether each entry of x comes before its row's length."""
    axis = axis_from_end("softmax", axis, x.shape) + x.ndim
    if not jnp.issubdtype(length.dtype, jnp.integer):
        raise TypeError(f"softmax: length must be integers, got {length.dtype}.")
    if x.ndim == 1 and length.shape == (1,):  # MXNet's arrays have at least one axis.
        length = length[0]
    expect("softmax", "length", length, x.shape[:axis] + x.shape[axis + 1 :])
    length = length.astype(np.int32) if length.dtype.itemsize < 4 else length
    return lax.broadcasted_iota(length.dtype, x.shape, axis) < jnp.expand_dims(length, axis)


def _apply(
    name: str,
    operator: Callable[..., Array],
    x: Array,
    axis: int,
    temperature: float | None,
    dtype: DTypeLike | None,
    where: Array | None = None,
) -> Array:
    x, axis = as_float(name, x), axis_from_end(name, axis, x.shape)
    temperature = 1.0 if temperature is None else real(name, "temperature", temperature)
    if temperature < 0:
        x, temperature = -x, -temperature
    if dtype is None:
        return operator(x, axis, where, temperature=temperature)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name}: dtype must be a floating-point type, got {dtype}.")
    wide = np.float64 if 8 in (x.dtype.itemsize, np.dtype(dtype).itemsize) else np.float32
    return operator(x.astype(wide), axis, where, temperature=temperature).astype(dtype)
