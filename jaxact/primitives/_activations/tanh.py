"""The hyperbolic tangent."""

import math
import operator
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._activations import coefficients, half, shared_tanh, unfused
from jaxact.lowering._activations.arithmetic import (
    at_most,
    decay,
    one_plus_cubed,
    one_plus_squared,
    polynomial,
    power_of_two,
    saturation_point,
    side,
    with_sign_of,
)
from jaxact.lowering._activations.declaration import Activation, Formulas, Length
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def _tanh(x: Array, divide: Callable[[Array, Array], Array] = operator.truediv) -> Array:
    # With |x| = n log 2 + r and t = tanh(r), exp(2 |x|) = 4**n (1 + t) / (1 - t). So one polynomial
    # serves both the neighbourhood of 0, where that form would cancel, and all the rest.
    a = at_most(jnp.abs(x), saturation_point(x) / 2)
    n = jnp.floor(a * (1 / math.log(2)))
    r = a - n * math.log(2)
    z = r * r
    t = r * z * polynomial(coefficients.TANH, z) + r
    far = 1 - 2 * divide(1 - t, power_of_two(2 * n) * (1 + t) + (1 - t))
    return with_sign_of(x, jnp.where(n > 0, far, t))


def _lifted_decay(x: Array) -> Array:
    """4 e for e = exp(-2 |x|), which is still a normal number after e has underflowed."""
    e = decay(2 * x)
    return e._replace(power=e.power + 2).value


def _tanh_slope(x: Array) -> Array:
    lifted = _lifted_decay(x)
    return lifted / (1 + lifted * (0.5 + lifted / 16))  # 4 e / (1 + e)**2


def _tanh_curvature(x: Array) -> Array:
    e = decay(2 * x)
    return e.times(8 * side(x) * e.minus_one) / one_plus_cubed(e.value)


def _gpu_tanh_slope(x: Array) -> Array:
    lifted = _lifted_decay(x)
    return unfused.bell(lifted / 4, lifted, 1)


def _half_tanh_slope(x: Array) -> Array:
    e = half.exp(-2 * jnp.abs(x))
    return e.times(4 / one_plus_squared(e.value))


_TANH = Elementwise(
    Activation(
        "tanh",
        value=_tanh,
        slope=_tanh_slope,
        curvature=_tanh_curvature,
        inline=jnp.tanh,
        gpu=Formulas(partial(_tanh, divide=unfused.quotient), _gpu_tanh_slope),
        gpu_half=Formulas(jnp.tanh, _half_tanh_slope),
        keeps_zero=True,
        native=True,
        length=Length.MEDIUM,
        replaces="tanh",
        jax_is_as_good=True,
        shared=shared_tanh.TANH,
    )
)


@_TANH.public
def tanh(x: Operand) -> Array:
    """The hyperbolic tangent, `(exp(2*x) - 1) / (exp(2*x) + 1)`.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(f"{jax.grad(jaxact.tanh)(10.0):.4e}")
      8.2446e-09
    """
    return _TANH(x)
