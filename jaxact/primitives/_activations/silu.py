"""silu and mish: x times a gate that is made from exp(-x)."""

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._activations import half, inline, unfused
from jaxact.lowering._activations.arithmetic import (
    Exp,
    at_least,
    at_most,
    decay,
    exp,
    mirrored_slope,
    one_plus_cubed,
    one_plus_squared,
    saturation_point,
    vanishing_point,
)
from jaxact.lowering._activations.declaration import Activation, Formulas
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def _magnitude(x: Array) -> Array:
    return at_most(jnp.abs(x), vanishing_point(x))


def _logistic_argument(x: Array) -> tuple[Array, Exp]:
    """x with a finite lower limit, and exp(-x)."""
    x = at_least(x, -vanishing_point(x))
    return x, exp(-at_most(x, saturation_point(x)))


def _silu(x: Array) -> Array:
    x, e = _logistic_argument(x)
    capped, scale = e.capped()
    return x * scale / (1 + capped)


def _silu_slope(x: Array) -> Array:
    return _silu_slope_from(x, _magnitude(x), decay(x))


def _silu_slope_from(x: Array, a: Array, e: Exp | half.LiftedExp) -> Array:
    """From |x|, clamped, and exp(-|x|)."""
    return mirrored_slope(x, e.times(1 - a + e.value) / one_plus_squared(e.value))


def _silu_curvature(x: Array) -> Array:
    a, e = _magnitude(x), decay(x)
    return e.times(2 - a + e.value * (2 + a)) / one_plus_cubed(e.value)


def _half_silu(x: Array) -> Array:
    a = half.magnitude(x)
    e = half.exp(-a)
    return jnp.where(x < 0, e.times(-a), x) / (1 + e.value)


def _half_silu_slope(x: Array) -> Array:
    a = half.magnitude(x)
    return _silu_slope_from(x, a, half.exp(-a))


_SILU = Elementwise(
    Activation(
        "silu",
        value=_silu,
        slope=_silu_slope,
        curvature=_silu_curvature,
        inline=lambda x: x * lax.logistic(x),
        gpu=Formulas(value=lambda x: unfused.Gate.of(exp(-x)).apply(x)),
        gpu_half=Formulas(_half_silu, _half_silu_slope),
        keeps_zero=True,
        native=True,
        aliases=("swish",),
        replaces="silu",
    )
)


@_SILU.public
def silu(x: Operand) -> Array:
    """`x * sigmoid(x)`, also named `swish`.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(f"{jaxact.silu(-90.0):.4e}")
      -7.3746e-38
    """
    return _SILU(x)


swish = silu


def _mish(x: Array) -> Array:
    # With e = exp(-x), 1 / tanh(softrelu(x)) = e + 1/2 + 1 / (2 + 4 e): nothing cancels.
    x, e = _logistic_argument(x)
    capped, scale = e.capped()
    return x * scale / (capped + (0.5 + 1 / (2 + 4 * capped)))


def _mish_slope(x: Array) -> Array:
    x = at_least(at_most(x, saturation_point(x)), -vanishing_point(x))
    return _mish_slope_from(x, exp(x))


def _mish_slope_from(x: Array, e: Exp | half.LiftedExp) -> Array:
    # Both derivatives are rational in w = exp(x), over powers of w**2 + 2 w + 2. The powers are
    # expanded, so that the rounding of that sum is not multiplied.
    w = e.value
    denominator = 4 + w * (8 + w * (8 + w * (4 + w)))
    left = 4 * (1 + x) + w * (6 + 4 * x + w * (4 + w))
    right = w * (4 * (x - 1) + w * (4 * x - 2)) - 4
    return jnp.where(x < 0, 0, 1) + jnp.where(x < 0, e.times(left), right) / denominator


def _mish_curvature(x: Array) -> Array:
    a, e = _magnitude(x), decay(x)
    w = e.value  # On the right this is 1 / exp(x), which reverses the coefficients.
    left = 4 - 2 * a + w * (8 - 2 * a + w * (6 + 3 * a + w * (2 + 2 * a)))
    right = 2 - 2 * a + w * (6 - 3 * a + w * (8 + 2 * a + w * (4 + 2 * a)))
    left_cube = 8 + w * (24 + w * (36 + w * (32 + w * (18 + w * (6 + w)))))
    right_cube = 1 + w * (6 + w * (18 + w * (32 + w * (36 + w * (24 + w * 8)))))
    return e.times(4 * jnp.where(x < 0, left, right * w)) / jnp.where(x < 0, left_cube, right_cube)


def _gpu_mish(x: Array) -> Array:
    gate = unfused.Gate.of(exp(-x))
    return gate.apply(x, 0.5 + 1 / (2 + 4 / unfused.UNIT * gate.lowered))


def _half_mish_argument(x: Array) -> tuple[Array, half.LiftedExp]:
    """x, clamped, and its exponential."""
    x = jnp.clip(x, -vanishing_point(x), saturation_point(x))
    return x, half.exp(x)


def _half_mish(x: Array) -> Array:
    clamped, e = _half_mish_argument(x)
    w = e.value
    ratio = (w + 2) / (w * (w + 2) + 2)  # tanh(softrelu(x)) / w
    return jnp.where(x < 0, e.times(clamped * ratio), x * (w * ratio))


_MISH = Elementwise(
    Activation(
        "mish",
        value=_mish,
        slope=_mish_slope,
        curvature=_mish_curvature,
        inline=lambda x: x * jnp.tanh(inline.softrelu(x)),
        gpu=Formulas(value=_gpu_mish),
        gpu_half=Formulas(_half_mish, lambda x: _mish_slope_from(*_half_mish_argument(x))),
        keeps_zero=True,
        native=True,
        replaces="mish",
    )
)


@_MISH.public
def mish(x: Operand) -> Array:
    """`x * tanh(softrelu(x))`.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(f"{jaxact.mish(1.0):.4f}")
      0.8651
    """
    return _MISH(x)
