"""The arithmetic that the activations are built from, for float32 and float64.

XLA's own expm1, log1p, tanh and erfc are off by 2 to 500 ULP, and differ between platforms. These
use only +, *, /, selects and bit operations, so they fuse and vectorise. They can also be
differentiated, which is where derivatives beyond the second come from.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._activations import coefficients

_LN2 = Fraction("0.6931471805599453094172321214581765680755")


def at_most(x: Array, limit: float) -> Array:
    """min(x, limit), keeping NaN, with slope 1 at the limit.

    On x86 this select is one instruction, where `minimum` is four. It also keeps XLA from merging
    the caller's last multiply or add into arithmetic that depends on where roundings fall.
    """
    return jnp.where(x > limit, limit, x)


def at_least(x: Array, limit: float | Array) -> Array:
    """max(x, limit); see `at_most`."""
    return jnp.where(x < limit, limit, x)


def clamp(x: Array, low: float | Array, high: float) -> Array:
    return at_most(at_least(x, low), high)


def step(condition: Array, x: Array, height: float = 1.0) -> Array:
    """`height` where the condition holds and 0 elsewhere, in x's type."""
    return jnp.where(condition, height, jnp.zeros_like(x))


def side(x: Array) -> Array:
    """The slope of |x|, which is 1 at 0."""
    return jnp.where(x < 0, -1, jnp.ones_like(x))


def mirrored_slope(x: Array, left: Array) -> Array:
    """The slope of an f with f(x) = x + f(-x), from its slope at -|x|, where nothing cancels."""
    return jnp.where(x < 0, 0, 1) - side(x) * left


def one_plus_squared(e: Array) -> Array:
    """(1 + e)**2, expanded so that the rounding of 1 + e is not doubled."""
    return 1 + e * (2 + e)


def one_plus_cubed(e: Array) -> Array:
    return 1 + e * (3 + e * (3 + e))


def polynomial(table: Mapping[str, Sequence[float]], x: Array) -> Array:
    *rest, last = table[x.dtype.name]
    result = jnp.full_like(x, last)
    for coefficient in reversed(rest):
        result = result * x + coefficient
    return result


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def with_sign_of(x: Array, magnitude: Array) -> Array:
    """copysign for a magnitude whose sign bit is clear. Not differentiable."""
    sign = _bits(x) & np.iinfo(_bits(x).dtype).min
    return lax.bitcast_convert_type(_bits(magnitude) | sign, x.dtype)


def nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def half_precision(x: Array) -> int:
    """How many bits two factors may each have for their product to be exact in x's type."""
    return (jnp.finfo(x.dtype).nmant + 1) // 2


def split(x: Array) -> tuple[Array, Array]:
    """x as high + low, with `half_precision` bits in high.

    A bit mask, because XLA simplifies Dekker's multiply and subtract away.
    """
    dropped = jnp.finfo(x.dtype).nmant + 1 - half_precision(x)
    high = lax.bitcast_convert_type(_bits(x) & -(1 << dropped), x.dtype)
    return high, x - high


def split_constant(value: Fraction, bits: int) -> tuple[float, float]:
    """A constant as high + low, with `bits` significant bits in high."""
    unit = Fraction(2) ** (math.frexp(value)[1] - bits)
    high = round(value / unit) * unit
    return float(high), float(value - high)


def vanishing_point(x: Array) -> float:
    """A t at which exp(-t), times any factor met here, is 0 in x's type."""
    return -1.5 * jnp.finfo(x.dtype).minexp * math.log(2)


def underflow_point(x: Array) -> float:
    """A t at which `plain_exp(t)` is exactly 0."""
    return (jnp.finfo(x.dtype).minexp - 1) * math.log(2)


def overflow_point(x: Array) -> float:
    """A t at which `plain_exp(t)` is exactly inf."""
    return jnp.finfo(x.dtype).maxexp * math.log(2)


def saturation_point(x: Array) -> float:
    """A t at which exp(-t) is lost when added to 1, in x's type."""
    return (jnp.finfo(x.dtype).nmant + 4) * math.log(2)


def power_of_two(n: Array) -> Array:
    """2**n for whole n; 0 just below the normal range and inf just above it.

    Adding 2**nmant leaves n in the low bits, without the range checks of a conversion to int.
    """
    info = jnp.finfo(n.dtype)
    biased = n + float(2**info.nmant + info.maxexp - 1)
    return lax.bitcast_convert_type(_bits(biased) << info.nmant, n.dtype)


class Exp(NamedTuple):
    """An exponential held as (1 + rest) * 2**power, so that each use can round it last."""

    rest: Array
    power: Array

    @property
    def scale(self) -> Array:
        """2**power, or 0 below the normal range."""
        return power_of_two(at_least(self.power, jnp.finfo(self.power.dtype).minexp - 1))

    @property
    def value(self) -> Array:
        return (1 + self.rest) * self.scale

    @property
    def minus_one(self) -> Array:
        scale = self.scale
        return self.rest * scale + (scale - 1)

    def times(self, factor: Array) -> Array:
        """factor * exp, which can be a normal number where the exponential alone underflows."""
        normal = at_least(self.power, jnp.finfo(self.power.dtype).minexp)
        return factor * ((1 + self.rest) * power_of_two(self.power - normal)) * power_of_two(normal)

    def capped(self) -> tuple[Array, Array]:
        """(c, s) such that exp = c / s, with c finite and s = 1 unless exp is about to overflow."""
        normal = at_most(self.power, jnp.finfo(self.power.dtype).maxexp - 4)
        return (1 + self.rest) * power_of_two(normal), power_of_two(normal - self.power)


@jax.custom_jvp
def _small_expm1(r: Array) -> Array:
    return r * r * polynomial(coefficients.EXPM1, r) + r


# A fitted polynomial loses digits each time it is differentiated.
_small_expm1.defjvps(lambda tangent, rest, _: tangent * (1 + rest))


def exp(
    high: Array,
    low: Array | None = None,
    *,
    rate: Fraction = Fraction(1),
    roughly: Array | None = None,
) -> Exp:
    """exp(rate * (high + low)), for an exponent that the caller has clamped.

    It may reach 1.3 times `vanishing_point` in magnitude. `capped` serves the upper end of that
    range, and the other uses the lower end. Given `roughly` the sum of the two parts, the first
    steps need not wait for those.
    """
    period = _LN2 / rate
    if roughly is None:
        roughly = high if low is None else high + low
    n = nearest(roughly * float(1 / period))
    # n has no more bits than an exponent, so the first product and difference are exact.
    info = jnp.finfo(high.dtype)
    period_high, period_low = split_constant(period, info.nmant + 1 - info.nexp)
    r = high - n * period_high
    r = r - n * period_low if low is None else r + (low - n * period_low)
    return Exp(_small_expm1(r if rate == 1 else r * float(rate)), n)


def decay(x: Array) -> Exp:
    """exp(-|x|), with the slope of the side x >= 0 at 0."""
    return exp(at_least(-jnp.abs(x), -vanishing_point(x)))


def plain_exp(t: Array) -> Array:
    """`exp(t).value` in one step fewer, for t between `underflow_point` and `overflow_point`."""
    rest, power = exp(t)
    return (1 + rest) * power_of_two(power)


def plain_decay(x: Array) -> Array:
    """`decay(x).value`."""
    return plain_exp(at_least(-jnp.abs(x), underflow_point(x)))


def log1p_shortfall(f: Array) -> Array:
    """1 - log1p(f) / f for 0 <= f <= 1. The division damps the polynomial's rounding errors."""
    return f / (2 + f * polynomial(coefficients.LOG1P, f))


def log1p(f: Array) -> Array:
    """log(1 + f) for 0 <= f <= 1."""
    return f - f * log1p_shortfall(f)


def log1m(f: Array) -> Array:
    """log(1 - f) for 0 <= f <= 1 / e."""
    return -(f * f * polynomial(coefficients.LOG1M, f) + f)
