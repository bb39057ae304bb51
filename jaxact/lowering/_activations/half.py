"""Short arithmetic for a GPU's formulas in half precision, good to about 2**-14.

A GPU keeps up with its memory only to about 25 instructions for each half-precision value. Its own
`exp` takes 8, and `minimum` and `maximum` one each. All arrays here are float32.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_LIFT = 2.0**16
_VANISHING_POINT = 128.0


class LiftedExp(NamedTuple):
    """An exponential times `_LIFT`, since bfloat16 reaches as far down as float32 does."""

    lifted: Array

    @property
    def value(self) -> Array:
        return self.lifted * (1 / _LIFT)

    def times(self, factor: Array) -> Array:
        """factor * exp, which can be a normal number where the exponential alone underflows."""
        return factor * self.lifted * (1 / _LIFT)


def exp(t: Array) -> LiftedExp:
    """For t up to 64."""
    return LiftedExp(jnp.exp(t + math.log(_LIFT)))


def magnitude(x: Array) -> Array:
    """|x|, up to where exp(-|x|) times any factor met here is 0."""
    return jnp.minimum(jnp.abs(x), _VANISHING_POINT)


def expm1(t: Array) -> Array:
    return jnp.where(jnp.abs(t) < 2**-6, t + t * t / 2, jnp.exp(t) - 1)


def log1p(f: Array) -> Array:
    """log(1 + f) for 0 <= f <= 1, as the series of 2 atanh(s)."""
    s = f / (2 + f)
    z = s * s
    return s * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7))))
