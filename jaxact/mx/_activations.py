"""Activation, its backward operator, and LeakyReLU."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxact.mx._arguments import required
from jaxact.mx._symbols import takes_symbol_attributes
from jaxact.primitives._activations.elu import elu, selu
from jaxact.primitives._activations.gelu import gelu
from jaxact.primitives._activations.registry import activation
from jaxact.primitives._activations.relu import leaky_relu
from jaxact.primitives._core.arguments import Operand, as_array, as_float
from jaxact.primitives._core.reduced import accepts_reduced, spread
from jaxact.shapes._activations import backward_operands
from jaxact.shapes._core.arguments import one_of, real
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import expect

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "softrelu", "softsign")
_LEAKY_ACTIVATIONS = ("leaky", "prelu", "rrelu", "elu", "selu", "gelu")


def Activation(data: Operand, act_type: str, *, name: str | None = None) -> Array:
    """Applies one of MXNet's five activations.

    Args:
      data: an array of floats.
      act_type: `"relu"`, `"sigmoid"`, `"tanh"`, `"softrelu"` or `"softsign"`.
      name: ignored.

    Returns:
      An array of `data`'s shape.

    Raises:
      ValueError: if `act_type` is unknown.
      TypeError: if `data` is not an array of floats.

    Examples:
      >>> print(jaxact.mx.Activation([-1000.0, 100.0], act_type="softrelu"))
      [  0. 100.]
    """
    act_type = one_of("Activation", "act_type", act_type, _ACTIVATIONS)
    return activation(_floats("Activation", data), act_type)


def backward_Activation(*inputs: Operand, act_type: str) -> Array:
    """The gradient of `Activation`'s data.

    Only relu's slope is taken from `y`; the others' come from `data`, because a saturated output
    has lost them.

    Args:
      *inputs: `dy, y` for relu, and `dy, y, data` for the others. `dy` is the gradient of the
        output `y`.
      act_type: as in `Activation`.

    Returns:
      The gradient, in `dy`'s shape.

    Raises:
      ShapeError: if the number of arrays is wrong, or their shapes differ.
      ValueError: if `act_type` is unknown.

    Examples:
      >>> print(jaxact.mx.backward_Activation([3.0, 3.0], [0.0, 2.0], act_type="relu"))
      [0. 3.]
    """
    name = "backward_Activation"
    act_type = one_of(name, "act_type", act_type, _ACTIVATIONS)
    names = backward_operands(act_type)
    if len(inputs) != len(names):
        raise ShapeError(
            f"{name}: {act_type} takes {len(names)} arrays ({', '.join(names)}), got {len(inputs)}."
        )
    arrays = {key: _floats(name, x) for key, x in zip(names, inputs, strict=True)}
    for key, array in arrays.items():
        expect(name, key, array, arrays["dy"].shape)
    dtype = jnp.result_type(*arrays.values())
    dy, point = (arrays[key].astype(dtype) for key in (names[0], names[-1]))
    return jax.vjp(lambda x: activation(x, act_type), point)[1](dy)[0]


@takes_symbol_attributes
def LeakyReLU(
    data: Operand,
    gamma: Operand | None = None,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    *,
    name: str | None = None,
) -> Array:
    """Applies a leaky rectifier or one of its relatives.

    At 0 the gradient is the negative branch's.

    Args:
      data: a real array.
      gamma: prelu's slope, of shape `(C,)` along axis 1, `(1,)` or `(N, C)`.
      act_type: `"leaky"`, `"prelu"`, `"rrelu"`, `"elu"`, `"selu"` or `"gelu"` (the erf form).
      slope: leaky's slope and elu's alpha.
      lower_bound: rrelu's slope is the mean of the two bounds, as in MXNet's inference.
      upper_bound: see `lower_bound`.
      name: ignored.

    Returns:
      An array of `data`'s shape.

    Raises:
      ShapeError: if `gamma` does not fit `data`, or comes with another `act_type`.
      ValueError: if `act_type` is unknown.
      TypeError: if prelu gets no `gamma`.

    Examples:
      >>> print(jaxact.mx.LeakyReLU([-4.0, 2.0]))
      [-1.  2.]
    """
    name = "LeakyReLU"
    x = as_float(name, as_array(name, data))
    act_type = one_of(name, "act_type", act_type, _LEAKY_ACTIVATIONS)
    if act_type == "prelu":
        return _leaky(x, _aligned_gamma(as_array(name, required(name, "gamma", gamma)), x))
    if gamma is not None:
        raise ShapeError(
            f"{name}: only act_type='prelu' takes gamma, got {act_type!r}. The second positional "
            "argument is gamma: pass act_type and slope by keyword."
        )
    if act_type == "selu":
        return selu(x)
    if act_type == "gelu":
        return gelu(x, approximate=False)
    if act_type == "rrelu":
        bounds = real(name, "lower_bound", lower_bound), real(name, "upper_bound", upper_bound)
        slope = sum(bounds) / 2
    return (elu if act_type == "elu" else _leaky)(x, real(name, "slope", slope))


def _floats(name: str, data: Operand) -> Array:
    x = as_array(name, data)
    # Python's own ints become floats, as they do in `mxnet.nd.array`.
    if hasattr(data, "dtype") and not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name}: data must be floating-point, got {x.dtype}. Cast it first.")
    return as_float(name, x)


@accepts_reduced("LeakyReLU", as_they_are=["slope"])
def _leaky(x: Array, slope: Array | float) -> Array:
    slope = spread(slope, x) if isinstance(slope, Array) else slope
    # jaxact's slope at 0 is 1. The inner `where` keeps an infinite x out of the slope's gradient.
    at_zero = jnp.where(x == 0, x, 0) * slope
    return jnp.where(x == 0, at_zero, leaky_relu(x, slope))


def _aligned_gamma(gamma: Array, x: Array) -> Array:
    """`gamma` at x's rank."""
    channels = x.shape[1:2] or x.shape
    if gamma.shape not in ((1,), channels, x.shape[:2]):
        raise ShapeError(
            f"LeakyReLU: gamma must have shape (1,), {channels} or {x.shape[:2]} for data "
            f"{x.shape}, got {gamma.shape}."
        )
    leading = (1, *gamma.shape) if gamma.ndim == 1 and x.ndim > 1 else gamma.shape
    return gamma.reshape((*leading, *[1] * x.ndim)[: x.ndim])
