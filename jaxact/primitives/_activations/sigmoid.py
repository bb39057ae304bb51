"""The logistic function."""

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._activations import shared_tanh, unfused
from jaxact.lowering._activations.arithmetic import (
    at_least,
    at_most,
    decay,
    one_plus_cubed,
    one_plus_squared,
    overflow_point,
    plain_decay,
    plain_exp,
    saturation_point,
    side,
)
from jaxact.lowering._activations.declaration import Activation, Formulas, Length
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def logistic(x: Array) -> Array:
    t = at_least(at_most(-x, overflow_point(x)), -saturation_point(x))
    return 1 / (1 + plain_exp(t))


def logistic_slope(x: Array) -> Array:
    e = plain_decay(x)
    return e / one_plus_squared(e)


def _logistic_curvature(x: Array) -> Array:
    e = decay(x)
    return e.value * (side(x) * e.minus_one) / one_plus_cubed(e.value)


def _gpu_logistic_slope(x: Array) -> Array:
    e = plain_decay(x)
    return unfused.bell(e, e, 0.25)


def half_logistic(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


def _half_logistic_slope(x: Array) -> Array:
    e = jnp.exp(-jnp.abs(x))
    return e / one_plus_squared(e)


_SIGMOID = Elementwise(
    Activation(
        "sigmoid",
        value=logistic,
        slope=logistic_slope,
        curvature=_logistic_curvature,
        inline=lax.logistic,
        gpu=Formulas(slope=_gpu_logistic_slope),
        gpu_half=Formulas(half_logistic, _half_logistic_slope),
        native=True,
        length=Length.MEDIUM,
        replaces="sigmoid",
        jax_is_as_good=True,
        shared=shared_tanh.SIGMOID,
    )
)


@_SIGMOID.public
def sigmoid(x: Operand) -> Array:
    """The logistic function, `1 / (1 + exp(-x))`.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(f"{jax.grad(jaxact.sigmoid)(20.0):.4e}")
      2.0612e-09
    """
    return _SIGMOID(x)
