"""elu, selu and celu. At 0 their derivatives are those of the left side."""

import operator
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact._sparse import is_sparse
from jaxact.lowering._activations import half, inline
from jaxact.lowering._activations.arithmetic import (
    Exp,
    at_most,
    clamp,
    exp,
    overflow_point,
    vanishing_point,
)
from jaxact.lowering._activations.declaration import Activation, Formulas, Length, Parameter
from jaxact.lowering._core.arrays import divide_by_parameter
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def _left_exp(x: Array) -> Exp:
    """exp(min(x, 0)), with the slope of the left side at 0."""
    return exp(clamp(x, -vanishing_point(x), 0))


def _elu(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, x, alpha * _left_exp(x).minus_one)


def _elu_slope(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, 1, alpha * _left_exp(x).value)


def _elu_curvature(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, 0, alpha * _left_exp(x).value)


def _half_elu(x: Array, alpha: float | Array, scale: float = 1) -> Array:
    return jnp.where(x > 0, scale * x, alpha * half.expm1(x))


def _half_elu_slope(x: Array, alpha: float | Array, scale: float = 1) -> Array:
    return jnp.where(x > 0, scale, alpha * jnp.exp(x))


_ELU = Elementwise(
    Activation(
        "elu",
        value=_elu,
        slope=_elu_slope,
        curvature=_elu_curvature,
        inline=inline.elu,
        gpu_half=Formulas(_half_elu, _half_elu_slope),
        parameter=Parameter("alpha", 1.0),
        keeps_zero=True,
        native=True,
        length=Length.MEDIUM,
        replaces="elu",
    )
)


@_ELU.public
def elu(x: Operand, alpha: Operand = 1.0) -> Array:
    """`x` where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere. Its slope at 0 is `alpha`.

    Args:
      x: a real array.
      alpha: the scale of the negative side. An array broadcasts against `x` and has a gradient.

    Returns:
      An array of the broadcast shape.

    Raises:
      ShapeError: if `alpha` does not broadcast against `x`.
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(f"{jax.grad(jaxact.elu)(-20.0):.4e}")
      2.0612e-09
    """
    return _ELU.with_parameter(x, alpha)


_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_LEFT_SCALE = 1.7580993408473768599402175208123


def _selu(x: Array) -> Array:
    # The scale rounds up in float32, so scale * x would overflow one input too soon.
    right = x + (_SELU_SCALE - 1) * x
    return jnp.where(x > 0, right, _SELU_LEFT_SCALE * _left_exp(x).minus_one)


_SELU = Elementwise(
    Activation(
        "selu",
        value=_selu,
        slope=lambda x: jnp.where(x > 0, _SELU_SCALE, _SELU_LEFT_SCALE * _left_exp(x).value),
        curvature=lambda x: _elu_curvature(x, _SELU_LEFT_SCALE),
        inline=lambda x: _SELU_SCALE * inline.elu(x, _SELU_LEFT_SCALE / _SELU_SCALE),
        gpu_half=Formulas(
            lambda x: _half_elu(x, _SELU_LEFT_SCALE, _SELU_SCALE),
            lambda x: _half_elu_slope(x, _SELU_LEFT_SCALE, _SELU_SCALE),
        ),
        keeps_zero=True,
        native=True,
        length=Length.MEDIUM,
        replaces="selu",
    )
)


@_SELU.public
def selu(x: Operand) -> Array:
    """The self-normalising elu, `1.0507 * elu(x, alpha=1.6733)`. Its slope at 0 is 1.7581.

    The code has the constants at full precision.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(f"{jaxact.selu(-jnp.inf):.4f}")
      -1.7581
    """
    return _SELU(x)


def _quotient(x: Array, alpha: float | Array) -> tuple[Array, float | Array]:
    """The two sides of `x / alpha`. For an alpha of 0, a pair with the same limit of its exp."""
    if not isinstance(alpha, Array):
        return x, alpha
    return jnp.where((alpha == 0) & (x < 0), -vanishing_point(x), x), jnp.where(
        alpha == 0, 1.0, alpha
    )


def _celu_exp(x: Array, alpha: float | Array) -> Exp:
    """exp(min(x, 0) / alpha), which grows instead if alpha is negative."""
    x, alpha = _quotient(x, alpha)
    # Clamping before the division keeps inf out of the derivative along alpha.
    left = clamp(x, -vanishing_point(x) * jnp.abs(alpha), 0)
    return exp(at_most(divide_by_parameter(left, alpha), overflow_point(x)))


def _celu(x: Array, alpha: float | Array) -> Array:
    e = _celu_exp(x, alpha)
    # `minus_one` would be inf - inf where a negative alpha overflows.
    bounded = e._replace(power=at_most(e.power, 2))
    return jnp.where(x > 0, x, alpha * jnp.where(e.power > 2, e.value - 1, bounded.minus_one))


def _celu_curvature(x: Array, alpha: float | Array) -> Array:
    width = jnp.where((alpha == 0) & (x != 0), 1.0, alpha) if isinstance(alpha, Array) else alpha
    return jnp.where(x > 0, 0, _celu_exp(x, alpha).value / width)


def _inline_celu(x: Array, alpha: float | Array) -> Array:
    x, width = _quotient(x, alpha)
    return inline.elu(x, alpha, width)


def _half_celu(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, x, alpha * half.expm1(operator.truediv(*_quotient(x, alpha))))


def _half_celu_slope(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, 1, jnp.exp(operator.truediv(*_quotient(x, alpha))))


def _or_identity(celu: Callable[..., Array], x: Array, alpha: float | Array) -> Array:
    """With its limit for an infinite alpha, where the formula has inf * 0."""
    if not isinstance(alpha, Array):
        return celu(x, alpha)
    is_infinite = jnp.abs(alpha) == np.inf
    return jnp.where(is_infinite, x, celu(x, jnp.where(is_infinite, 1.0, alpha)))


_CELU = Elementwise(
    Activation(
        "celu",
        value=partial(_or_identity, _celu),
        slope=lambda x, alpha: jnp.where(x > 0, 1, _celu_exp(x, alpha).value),
        curvature=_celu_curvature,
        inline=partial(_or_identity, _inline_celu),
        gpu_half=Formulas(partial(_or_identity, _half_celu), _half_celu_slope),
        parameter=Parameter("alpha", 1.0),
        keeps_zero=True,
        native=True,
        length=Length.MEDIUM,
        replaces="celu",
    )
)


def _is_known_to_hold_zero(alpha: Operand) -> bool:
    if is_sparse(alpha) or any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(alpha)
    ):
        return False
    return bool(np.any(np.asarray(alpha) == 0))


@_CELU.public
def celu(x: Operand, alpha: Operand = 1.0) -> Array:
    """`x` where `x > 0`, and `alpha * (exp(x / alpha) - 1)` elsewhere. Its slope at 0 is 1.

    Args:
      x: a real array.
      alpha: the scale of the negative side. An array broadcasts against `x` and has a gradient. A
        traced 0 gives the limit from above, which is `max(x, 0)`.

    Returns:
      An array of the broadcast shape.

    Raises:
      ShapeError: if `alpha` does not broadcast against `x`.
      TypeError: if `x` is not an array of real numbers.
      ValueError: if `alpha` is known to hold a 0.

    Examples:
      >>> print(jaxact.celu(jnp.array([-jnp.inf, 3.0]), alpha=2.0))
      [-2.  3.]
    """
    if _is_known_to_hold_zero(alpha):
        raise ValueError("celu: alpha must not be 0, since x is divided by it. Did you mean relu?")
    return _CELU.with_parameter(x, alpha)
