"""The two forms of gelu. No formula subtracts a gate from 1, which would cancel in a tail."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxact.lowering._activations import coefficients, half, unfused
from jaxact.lowering._activations.arithmetic import (
    Exp,
    at_least,
    at_most,
    exp,
    mirrored_slope,
    nearest,
    one_plus_cubed,
    one_plus_squared,
    polynomial,
    split,
    vanishing_point,
)
from jaxact.lowering._activations.declaration import Activation, Formulas
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand

_ROOT_TWO_PI = math.sqrt(2 * math.pi)

# From x to |x|, clamped, and an exponential that falls as that grows.
_Decay: TypeAlias = Callable[[Array], tuple[Array, Exp | half.LiftedExp]]


def _gaussian(x: Array) -> tuple[Array, Exp]:
    """|x|, clamped, and exp(-x**2 / 2). Rounding the square would cost x**2 / 2 ULP."""
    a = at_most(jnp.abs(x), math.sqrt(2 * vanishing_point(x)))
    high, low = split(a)
    return a, exp(high * high, low * (a + high), rate=Fraction(-1, 2), roughly=a * a)


def _normal_tail(a: Array) -> tuple[Array, Array]:
    """(p, q) such that Phi(-a) = exp(-a**2 / 2) / (2 + a * (sqrt(2 pi) - p / q)).

    The fitted ratio is a small term there, which damps its rounding errors.
    """
    return (
        polynomial(coefficients.NORMAL_TAIL_P, a),
        polynomial(coefficients.NORMAL_TAIL_Q, a),
    )


def _gelu_erf(x: Array, divide: Callable[[Array, Array], Array] = operator.truediv) -> Array:
    a, e = _gaussian(x)
    p, q = _normal_tail(a)
    # The last product fuses with the subtraction, so it is not flushed to 0 when x is tiny.
    return at_least(x, 0) - (a * e.scale) * divide(1 + e.rest, 2 + a * (_ROOT_TWO_PI - p / q))


def _tail_ratio(a: Array) -> Array:
    """Phi(-a) / exp(-a**2 / 2)."""
    p, q = _normal_tail(a)
    # Multiplied through by q: XLA would store a quotient that this shared with the value.
    return q / (2 * q + a * (_ROOT_TWO_PI * q - p))


def _gelu_erf_slope(x: Array, gaussian: _Decay = _gaussian) -> Array:
    a, e = gaussian(x)
    return mirrored_slope(x, e.times(_tail_ratio(a) - a * (1 / _ROOT_TWO_PI)))


def _half_gaussian(x: Array) -> tuple[Array, half.LiftedExp]:
    a = half.magnitude(x)
    return a, half.exp(a * a * -0.5)


def _half_gelu_erf(x: Array) -> Array:
    a, e = _half_gaussian(x)
    ratio = _tail_ratio(a)
    return jnp.where(x < 0, e.times(-a * ratio), x * (1 - e.value * ratio))


def _gelu_erf_curvature(x: Array) -> Array:
    a, e = _gaussian(x)
    return e.times((2 - a * a) * (1 / _ROOT_TWO_PI))


# The tanh form is x * sigmoid(u), where u = _LINEAR * x + _CUBIC * x**3.
_LINEAR = Fraction("1.595769121605730711759784239737527473903")  # sqrt(8 / pi)
_CUBIC = _LINEAR * Fraction("0.044715")


def _cubic_limit(x: Array) -> float:
    return (vanishing_point(x) / _CUBIC) ** (1 / 3)


def _cubic_exp(x: Array) -> Exp:
    """exp(-u) for a clamped x. Each rounding in u would cost |u| ULP, so u has two parts."""
    # In this unit, the whole number nearest to x has so few bits that its cube is exact.
    bits = (jnp.finfo(x.dtype).nmant + 1) // 3
    unit = Fraction(2) ** (math.ceil(math.log2(_cubic_limit(x))) - bits)
    x = x * float(1 / unit)
    whole = nearest(x)
    # u is a multiple of x * (x**2 + k).
    k = _LINEAR / _CUBIC / unit**2
    factor = whole * whole + float(round(k))
    rest = (x - whole) * (x * (x + whole) + factor) + x * float(k - round(k))
    return exp(whole * factor, rest, rate=-_CUBIC * unit**3, roughly=x * (x * x + float(k)))


def _cubic_decay(x: Array) -> tuple[Array, Exp]:
    a = at_most(jnp.abs(x), _cubic_limit(x))
    return a, _cubic_exp(a)


def _cubic_slope(x: Array) -> Array:
    return float(_LINEAR) + float(3 * _CUBIC) * (x * x)


def _below_saturation(x: Array) -> Array:
    """On the right the gate reaches 1 much sooner, and the exponential must stay normal."""
    return at_most(x, _cubic_limit(x) / 1.5)


def _gelu_tanh(x: Array) -> Array:
    x = at_least(x, -_cubic_limit(x))
    capped, scale = _cubic_exp(_below_saturation(x)).capped()
    return x * scale / (1 + capped)


def _gelu_tanh_slope(x: Array) -> Array:
    x = _below_saturation(at_least(x, -_cubic_limit(x)))
    capped, scale = _cubic_exp(x).capped()
    # It divides twice, since XLA would store a quotient that had two readers.
    return (1 + x * _cubic_slope(x) * (capped / (1 + capped))) * scale / (1 + capped)


def _gpu_gelu_tanh(x: Array) -> Array:
    return unfused.Gate.of(_cubic_exp(x)).apply(x)


def _gpu_gelu_tanh_slope(x: Array) -> Array:
    """From the value's exponential, so that a kernel that gives both takes only one."""
    lowered, is_saturated = unfused.Gate.of(_cubic_exp(x))
    inverse = 1 / (lowered + unfused.UNIT)
    closed = jnp.where(x < 0, 1 - unfused.UNIT * inverse, lowered * inverse)
    slope = inverse * (1 + x * _cubic_slope(x) * closed) * unfused.UNIT
    return jnp.where(is_saturated, jnp.clip(x, 0, 1), slope)


def _half_cubic_decay(x: Array) -> tuple[Array, half.LiftedExp]:
    a = half.magnitude(x)
    return a, half.exp(a * (float(-_LINEAR) - float(_CUBIC) * (a * a)))


def _half_gelu_tanh(x: Array) -> Array:
    a, e = _half_cubic_decay(x)
    return jnp.where(x < 0, e.times(-a), x) / (1 + e.value)


def _half_gelu_tanh_slope(x: Array) -> Array:
    a, e = _half_cubic_decay(x)
    return mirrored_slope(x, e.times(1 - a * _cubic_slope(a) + e.value) / one_plus_squared(e.value))


def _gelu_tanh_curvature(x: Array) -> Array:
    a, e = _cubic_decay(x)
    slope = _cubic_slope(a)
    even = float(2 * _LINEAR) + float(12 * _CUBIC) * (a * a)
    odd = a * slope * slope
    return e.times(even - odd + e.value * (even + odd)) / one_plus_cubed(e.value)


def _by_form(tanh: Callable[[Array], Array], erf: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda x, approximate: tanh(x) if approximate else erf(x)


_GELU = Elementwise(
    Activation(
        "gelu",
        value=_by_form(_gelu_tanh, _gelu_erf),
        slope=_by_form(_gelu_tanh_slope, _gelu_erf_slope),
        curvature=_by_form(_gelu_tanh_curvature, _gelu_erf_curvature),
        inline=jax.nn.gelu,
        gpu=Formulas(
            _by_form(_gpu_gelu_tanh, partial(_gelu_erf, divide=unfused.quotient)),
            _by_form(_gpu_gelu_tanh_slope, _gelu_erf_slope),
        ),
        gpu_half=Formulas(
            _by_form(_half_gelu_tanh, _half_gelu_erf),
            _by_form(_half_gelu_tanh_slope, partial(_gelu_erf_slope, gaussian=_half_gaussian)),
        ),
        options=("approximate",),
        keeps_zero=True,
        native=True,
        replaces="gelu",
    )
)


@_GELU.public
def gelu(x: Operand, approximate: bool = True) -> Array:
    """`x * Phi(x)`, where `Phi` is the standard normal distribution function.

    Args:
      x: a real array.
      approximate: whether to replace `Phi(x)` by
        `(1 + tanh(sqrt(2/pi) * (x + 0.044715 * x**3))) / 2`. That is the default, as in `jax.nn`;
        PyTorch's default is the exact form.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers, or `approximate` is a string or traced.

    Examples:
      >>> print(f"{jaxact.gelu(-7.0):.4e} {jaxact.gelu(-7.0, approximate=False):.4e}")
      -2.3154e-15 -8.9587e-12
    """
    if type(approximate) is not bool:
        approximate = _as_flag(approximate)
    return _GELU(x, approximate=approximate)


def _as_flag(approximate: object) -> bool:
    # PyTorch spells the exact form approximate="none", which is true as a bool.
    if isinstance(approximate, str | jax.core.Tracer):
        raise TypeError(
            f"gelu: approximate must be True (the tanh form) or False (the erf form), known while "
            f"tracing, got {approximate!r}."
        )
    return bool(approximate)
