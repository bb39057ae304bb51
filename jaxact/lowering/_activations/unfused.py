"""Arithmetic for a GPU's formulas in float32 and float64.

XLA does not fuse a product into a sum there, and a float32 quotient is up to 2 ULP off, though a
reciprocal is within 1. None of this is differentiated, so a select may discard a NaN.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._activations import coefficients
from jaxact.lowering._activations.arithmetic import Exp, exp, polynomial, power_of_two, step

# Lowered by this many binades, an exponential overflows only where x / exp is 0.
_LOWERING = 16
UNIT = 2.0**-_LOWERING


def quotient(a: Array, b: Array) -> Array:
    """a / b to 1.5 ULP, for finite operands."""
    inverse = 1 / b
    estimate = a * inverse
    return estimate + (a - estimate * b) * inverse


class Gate(NamedTuple):
    """An exponential that divides x, as in x / (1 + exp). `lowered` is it times `UNIT`."""

    lowered: Array
    is_saturated: Array  # Where the gate is 0 or 1, and `lowered` may be anything.

    @classmethod
    def of(cls, e: Exp) -> "Gate":
        """The exponent need not have been clamped."""
        info = jnp.finfo(e.power.dtype)
        power = jnp.maximum(e.power - _LOWERING, info.minexp)
        is_moderate = jnp.abs(e.power) < info.maxexp + _LOWERING - 4
        return cls((1 + e.rest) * power_of_two(power), ~is_moderate)

    def apply(self, x: Array, rest: Array | float = 1) -> Array:
        """x / (rest + exp), where `rest` tends to 1 as exp does to 0."""
        gated = quotient(x, self.lowered + rest * UNIT) * UNIT
        return jnp.where(self.is_saturated, jnp.maximum(x, 0), gated)


def bell(e: Array, top: Array, height: float) -> Array:
    """`height` * 4 e / (1 + e)**2 for e <= 1, where `top` is that numerator.

    Both sides take a small quotient off a leading term, which damps the division's error.
    """
    excess, is_near = e * (2 + e), e > 0.25
    shortfall = jnp.where(is_near, height * jnp.square(1 - e), top * excess)
    return jnp.where(is_near, height, top) - shortfall / (1 + excess)


def softrelu_tail(x: Array) -> Array:
    """log(1 + e) for e = exp(-|x|).

    That is log1p(g) for g = e, or for a large e, log(2) + log1p(g) for g = (e - 1) / 2. Either g
    enters the sum as two terms, before it is rounded. They are lifted, so that both stay normal.
    """
    info = jnp.finfo(x.dtype)
    below_subnormals = (info.minexp - info.nmant - 2) * math.log(2)
    e, binades = exp(jnp.maximum(-jnp.abs(x), below_subnormals)), 2 * info.nmant + 8
    lift, halvings = 2.0**binades, step(e.power >= -1, x)
    scale = power_of_two(e.power - halvings + binades)
    lead, rest = scale - halvings * (lift / 2), scale * e.rest
    g = (lead + rest) / lift
    shortfall = (lead + rest) * g / (2 + g * polynomial(coefficients.LOG1P_NEAR_0, g))
    return ((lead + halvings * (lift * math.log(2))) + (rest - shortfall)) / lift
