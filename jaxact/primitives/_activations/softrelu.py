"""softrelu, and the functions made from it: log_sigmoid, its inverse and its logarithm."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._activations import coefficients, half, inline, unfused
from jaxact.lowering._activations.arithmetic import (
    at_least,
    at_most,
    decay,
    log1m,
    log1p,
    log1p_shortfall,
    plain_decay,
    polynomial,
    vanishing_point,
)
from jaxact.lowering._activations.declaration import Activation, Formulas
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._activations.sigmoid import half_logistic, logistic, logistic_slope
from jaxact.primitives._core.arguments import Operand


def _softrelu(x: Array) -> Array:
    return at_least(x, 0) + log1p(plain_decay(x))


def _half_tail(x: Array) -> Array:
    return half.log1p(jnp.exp(-jnp.abs(x)))


_SOFTRELU = Elementwise(
    Activation(
        "softrelu",
        value=_softrelu,
        slope=logistic,
        curvature=logistic_slope,
        inline=inline.softrelu,
        gpu=Formulas(value=lambda x: jnp.maximum(x, 0) + unfused.softrelu_tail(x)),
        gpu_half=Formulas(lambda x: jnp.maximum(x, 0) + _half_tail(x), half_logistic),
        native=True,
        aliases=("softplus",),
        replaces="softplus",
    )
)


@_SOFTRELU.public
def softrelu(x: Operand) -> Array:
    """`log(1 + exp(x))`, also named `softplus`. It neither overflows nor loses its left tail.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.softrelu(100.0), f"{jaxact.softrelu(-30.0):.4e}")
      100.0 9.3576e-14
    """
    return _SOFTRELU(x)


softplus = softrelu

_LOG_SIGMOID = Elementwise(
    Activation(
        "log_sigmoid",
        value=lambda x: -_softrelu(-x),
        slope=lambda x: logistic(-x),
        curvature=lambda x: -logistic_slope(x),
        inline=lambda x: -inline.softrelu(-x),
        gpu=Formulas(value=lambda x: jnp.minimum(x, 0) - unfused.softrelu_tail(x)),
        gpu_half=Formulas(lambda x: jnp.minimum(x, 0) - _half_tail(x), lambda x: half_logistic(-x)),
        native=True,
        replaces="log_sigmoid",
    )
)


@_LOG_SIGMOID.public
def log_sigmoid(x: Operand) -> Array:
    """`log(sigmoid(x))`, which is `-softrelu(-x)`.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.log_sigmoid(-1000.0), f"{jaxact.log_sigmoid(30.0):.4e}")
      -1000.0 -9.3576e-14
    """
    return _LOG_SIGMOID(x)


def _inverse(y: Array) -> Array:
    # log(expm1(y)) would magnify expm1's rounding around its zero at log 2.
    small = at_most(y, 1)
    z = small * small
    near = jnp.log(small) + (z * polynomial(coefficients.LOG_SINHC, z) + small / 2)
    far = y + log1m(plain_decay(y))
    return jnp.where(y > 1, far, near)


def _inverse_slope(y: Array) -> Array:
    # abs, because expm1(-0) comes out as +0 and the pole must be +inf.
    return jnp.where(y < 0, jnp.nan, 1 / jnp.abs(decay(y).minus_one))


def _inverse_curvature(y: Array) -> Array:
    e = decay(y)
    # Squaring before dividing would underflow while the result is still finite.
    q = lax.integer_pow(jnp.where(y < 0, jnp.nan, 0 - e.minus_one), -1)
    return -e.value * q * q


_SOFTRELU_INVERSE = Elementwise(
    Activation(
        "softrelu_inverse",
        value=_inverse,
        slope=_inverse_slope,
        curvature=_inverse_curvature,
        inline=lambda y: y + jnp.log(-jnp.expm1(-y)),
    )
)


@_SOFTRELU_INVERSE.public
def softrelu_inverse(y: Operand) -> Array:
    """`log(exp(y) - 1)`, the `x` with `softrelu(x) = y`. It is -inf at 0, and NaN below.

    Args:
      y: a real array.

    Returns:
      An array of `y`'s shape.

    Raises:
      TypeError: if `y` is not an array of real numbers.

    Examples:
      >>> print(jaxact.softrelu_inverse(jnp.array([0.0, 100.0])))
      [-inf 100.]
    """
    return _SOFTRELU_INVERSE(y)


@jax.custom_jvp
def _shortfall(a: Array) -> Array:
    """1 - softrelu(-a) / exp(-a) for a >= 0: how far the left tail lies below the exponential."""
    return log1p_shortfall(plain_decay(a))


@_shortfall.defjvp
def _shortfall_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (a,), (tangent,) = primals, tangents
    shortfall, e = _shortfall(a), plain_decay(a)
    return shortfall, tangent * (shortfall - e / (1 + e))


def _log_softrelu(x: Array) -> Array:
    e = plain_decay(x)
    left = x + log1m(_shortfall(jnp.abs(x)))
    # Around its zero at 0.54 the logarithm would magnify softrelu's rounding.
    middle = polynomial(coefficients.LOG_SOFTRELU, at_least(at_most(x, 2), -1))
    right = jnp.log(at_least(x, 2) + log1p(e))
    return jnp.where(x < -1, left, jnp.where(x > 2, right, middle))


def _log_softrelu_parts(x: Array) -> tuple[Array, Array]:
    """(d, c) such that f' = 1 / d and f'' = c / d**2."""
    a = at_most(jnp.abs(x), vanishing_point(x))
    e = plain_decay(a)
    shortfall = _shortfall(a)
    left = 1 + (e - shortfall * (1 + e))
    # x stays out of the products with e, which would be 0 * inf at inf.
    right = x + e * (a + left)
    curvature = jnp.where(x < 0, -shortfall, e * (a + (e - e * shortfall)) - 1)
    return jnp.where(x < 0, left, right), curvature


def _log_softrelu_slope(x: Array) -> Array:
    return 1 / _log_softrelu_parts(x)[0]


def _log_softrelu_curvature(x: Array) -> Array:
    d, curvature = _log_softrelu_parts(x)
    return curvature * lax.integer_pow(d, -2)


_LOG_SOFTRELU = Elementwise(
    Activation(
        "log_softrelu",
        value=_log_softrelu,
        slope=_log_softrelu_slope,
        curvature=_log_softrelu_curvature,
        inline=inline.log_softrelu,
    )
)


@_LOG_SOFTRELU.public
def log_softrelu(x: Operand) -> Array:
    """`log(softrelu(x))`, which is finite for every finite `x`.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.log_softrelu(-1000.0))
      -1000.0
    """
    return _LOG_SOFTRELU(x)
