"""The public functions of softmax and log-softmax."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import divide_by_parameter, to_rank, widen
from jaxact.lowering._core.chains import why_no_chain
from jaxact.lowering._softmax import portable
from jaxact.primitives._core.arguments import Operand, as_array, as_arrays, as_float, as_mask
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.derivatives import moving_zeros, rounded_once
from jaxact.primitives._core.operator import Operator
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced, spread
from jaxact.primitives._softmax import operators
from jaxact.shapes._core.arguments import Axes, axes_from_end, real
from jaxact.shapes._core.dtypes import accumulator_type, is_float8
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import check_broadcasts
from jaxact.shapes._core.sizes import reduced_shape

# Beyond this or its inverse, a temperature or its inverse is no float32, or its scaling overflows.
_EXTREME_TEMPERATURE = 2.0**64


def softmax(
    x: Operand, axis: Axes = -1, where: Operand | None = None, *, temperature: Operand = 1.0
) -> Array:
    """`exp(x/T) / sum(exp(x/T))` over `axis`.

    Entries that are -inf, or false in `where`, get probability 0 and gradient 0, and a row with no
    other entries gives zeros. +inf entries share their row equally.
    The manual has the error bounds.

    Args:
      x: the logits.
      axis: those of a row: an int, a sequence of them, or None for all axes.
      where: booleans that broadcast to `x`. A false one leaves its entry out.
      temperature: `T`. It may be an array that is constant along `axis`, and then has a gradient.
        At 0 the largest entries share the row, and gradients are 0.

    Returns:
      The probabilities, in `x`'s shape.

    Raises:
      ShapeError: if `axis`, `where` or `temperature` does not fit `x`.
      ValueError: if `temperature` is known to be negative, or is an infinite number.
      TypeError: if `x` is complex or `where` has floats.

    Examples:
      >>> print(jaxact.softmax([1.0, 1.0, jnp.nan], where=[True, True, False]))
      [0.5 0.5 0. ]
    """
    return _call(operators.softmax, x, axis, where, temperature)


def log_softmax(
    x: Operand, axis: Axes = -1, where: Operand | None = None, *, temperature: Operand = 1.0
) -> Array:
    """`x/T - log(sum(exp(x/T)))`, the logarithm of `softmax` with the same arguments.

    The largest entry's log-probability and its gradient keep their digits, however confident.

    Args:
      x: the logits.
      axis: those of a row: an int, a sequence of them, or None for all axes.
      where: booleans that broadcast to `x`. A false one leaves its entry out.
      temperature: `T`. It may be an array that is constant along `axis`, and then has a gradient.
        At 0 the largest entries share the row, and gradients are 0.

    Returns:
      The log-probabilities, in `x`'s shape.

    Raises:
      ShapeError: if `axis`, `where` or `temperature` does not fit `x`.
      ValueError: if `temperature` is known to be negative, or is an infinite number.
      TypeError: if `x` is complex or `where` has floats.

    Examples:
      >>> print(f"{jaxact.log_softmax([21.0, 1.0])[0]:.4e}")
      -2.0612e-09
    """
    return _call(operators.log_softmax, x, axis, where, temperature)


def _call(
    operator: Operator, x: Operand, axis: Axes, where: Operand | None, temperature: Operand
) -> Array:
    name = operator.name
    x = as_array(name, x)
    (mask,) = as_arrays(name, where)
    axes = axes_from_end(name, axis, x.shape)
    known = not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(temperature))
    if known and np.asarray(temperature).ndim == 0:
        temperature = real(name, "temperature", temperature)
        if not 0 <= temperature < math.inf:
            raise ValueError(
                f"{name}: temperature must be finite and not negative, got {temperature}."
            )
        if 1 / _EXTREME_TEMPERATURE < temperature < _EXTREME_TEMPERATURE:
            scale = None if temperature == 1 else 1 / temperature
            return _softmax(x, mask, None, scale, operator, axes)
    elif known and not np.all(np.asarray(temperature) >= 0):
        raise ValueError(f"{name}: temperature must not be negative, got {temperature}.")
    divisor = as_array(name, temperature)
    check_broadcasts(name, "temperature", divisor.shape, x.shape)
    if reduced_shape(divisor.shape, axes) != divisor.shape:
        raise ShapeError(
            f"{name}: temperature must be constant along axis {axis} of x {x.shape}, got shape "
            f"{divisor.shape}. For one per row, give it size 1 along that axis."
        )
    return _softmax(x, mask, divisor, None, operator, axes)


@jitted("operator", "axes")
@accepts_reduced("{operator.name}", as_they_are=["divisor"])
def _softmax(
    x: Array,
    where: Array | None,
    divisor: Array | None,
    scale: Array | None,
    operator: Operator,
    axes: tuple[int, ...],
) -> Array:
    """The temperature is the differentiable `divisor`, or the inverse of `scale`, or 1."""
    name = operator.name
    x = as_float(name, x)
    if is_float8(x.dtype):  # It may have no -inf to mask with.
        y = _softmax(widen(x), where, divisor, scale, operator, axes)
        return y.astype(x.dtype)
    if where is not None:
        x = jnp.where(as_mask(name, where, x.shape), x, -np.inf)

    def apply(x: Array, *scale: Array) -> Array:
        return operator(x, *map(lax.stop_gradient, scale), axes=axes)

    if divisor is not None:
        divisor = spread(divisor, x)
        return weak_like(apply(_divide(widen(x), as_float(name, divisor), axes)).astype(x.dtype), x)
    call = partial(rounded_once, apply, x, recompute_on_gpu=why_no_chain(x.shape, axes) is None)
    return call() if scale is None else weak_like(call(scale.astype(accumulator_type(x.dtype))), x)


def _divide(x: Array, temperature: Array, axes: tuple[int, ...]) -> Array:
    """Logits equivalent to `x / temperature` that neither overflow nor give NaN derivatives."""
    fixed = lax.stop_gradient(x)
    shifted = portable.shift(fixed, jnp.max(fixed, axes, keepdims=True, initial=-np.inf))
    temperature = to_rank(temperature.astype(x.dtype), x.ndim)
    greedy = temperature == 0  # So is one that has underflowed.
    divisor = jnp.where(greedy, 1, temperature)
    # The test of x itself holds in a row with a NaN too.
    absent = (x == -np.inf) | (shifted / divisor == -np.inf) | (greedy & (shifted < 0))
    shifted = jnp.where(absent, 0, shifted)
    # A softmax does not depend on the shift, so the shifted logits may move just as x does.
    logits = divide_by_parameter(shifted + moving_zeros(x), divisor)
    return jnp.where(absent, -np.inf, jnp.where(greedy, shifted, logits))
