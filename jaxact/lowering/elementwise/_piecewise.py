"""The activations with kinks. Each takes `jax.nn`'s slope there."""

import jax.numpy as jnp
from jax import Array

from jaxact.lowering.elementwise import _math
from jaxact.lowering.elementwise._declaration import Activation


def _clamp(x: Array, low: float | Array, high: float) -> Array:
    return _math.at_most(_math.at_least(x, low), high)


def _step(condition: Array, x: Array, height: float = 1.0) -> Array:
    return jnp.where(condition, height, jnp.zeros_like(x))


def _relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


# relu's slope reads the same from its output as from its input.
RELU = Activation(
    "relu", _relu, lambda x: _step(x > 0, x), None, keeps_zero=True, keeps_integers=True
)

RELU6 = Activation(
    "relu6",
    value=lambda x: _math.at_most(_relu(x), 6),
    first=lambda x: _step((x > 0) & (x < 6), x),
    second=None,
    keeps_zero=True,
    keeps_integers=True,
)

HARD_TANH = Activation(
    "hard_tanh",
    value=lambda x: _clamp(x, -1, 1),
    first=lambda x: _step(~(jnp.abs(x) > 1), x),
    second=None,
    keeps_zero=True,
)


def _hard_sigmoid(x: Array) -> Array:
    return (_clamp(x, -3, 3) + 3) / 6


HARD_SIGMOID = Activation(
    "hard_sigmoid", _hard_sigmoid, lambda x: _step(jnp.abs(x) < 3, x, 1 / 6), None
)

HARD_SWISH = Activation(
    "hard_swish",
    value=lambda x: _math.at_least(x, -3) * _hard_sigmoid(x),
    first=lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 1.5) / 3)),
    second=lambda x: jnp.where(jnp.isnan(x), x, _step(jnp.abs(x) < 3, x, 1 / 3)),
    keeps_zero=True,
)


def _leaky_relu_first(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x >= 0, jnp.ones_like(x), alpha)


def _leaky_relu(x: Array, alpha: float | Array) -> Array:
    # A slope of 0 must give 0 at -inf.
    x = jnp.where((alpha == 0) & (x == -jnp.inf), 0, x)
    # AVX-512 skips a multiplication by a selected 1. A subnormal x compares equal to 0, so it is
    # multiplied by 0: with 1, a negative one would come back as it is.
    return x * jnp.where(x > 0, 1, jnp.where(x < 0, alpha, jnp.zeros_like(x)))


LEAKY_RELU = Activation(
    "leaky_relu",
    _leaky_relu,
    _leaky_relu_first,
    second=None,
    default=0.01,
    keeps_zero=True,
)


def _left_exp(x: Array) -> _math.Exp:
    """exp(min(x, 0)), with the slope of the left side at 0."""
    return _math.exp(_clamp(x, -_math.vanishing_point(x), 0))


def _elu(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, x, alpha * _left_exp(x).minus_one)


def _elu_first(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, 1, alpha * _left_exp(x).value)


def _elu_second(x: Array, alpha: float | Array) -> Array:
    return jnp.where(x > 0, 0, alpha * _left_exp(x).value)


ELU = Activation("elu", _elu, _elu_first, _elu_second, default=1.0, keeps_zero=True)

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_LEFT_SCALE = 1.7580993408473768599402175208123


def _selu(x: Array) -> Array:
    # The scale rounds up in float32, so scale * x would overflow one input too soon.
    right = x + (_SELU_SCALE - 1) * x
    return jnp.where(x > 0, right, _SELU_LEFT_SCALE * _left_exp(x).minus_one)


SELU = Activation(
    "selu",
    _selu,
    first=lambda x: jnp.where(x > 0, _SELU_SCALE, _SELU_LEFT_SCALE * _left_exp(x).value),
    second=lambda x: _elu_second(x, _SELU_LEFT_SCALE),
    keeps_zero=True,
)


def _celu_exp(x: Array, alpha: float | Array) -> _math.Exp:
    """exp(min(x, 0) / alpha), which grows instead if alpha is negative."""
    # Clamping before the division keeps inf out of the derivative along alpha.
    left = _clamp(x, -_math.vanishing_point(x) * jnp.abs(alpha), 0)
    return _math.exp(_math.at_most(left / alpha, _math.overflow_point(x)))


def _celu(x: Array, alpha: float | Array) -> Array:
    e = _celu_exp(x, alpha)
    # `minus_one` would be inf - inf where a negative alpha overflows.
    bounded = e._replace(power=_math.at_most(e.power, 2))
    return jnp.where(x > 0, x, alpha * jnp.where(e.power > 2, e.value - 1, bounded.minus_one))


CELU = Activation(
    "celu",
    _celu,
    first=lambda x, alpha: jnp.where(x > 0, 1, _celu_exp(x, alpha).value),
    second=lambda x, alpha: jnp.where(x > 0, 0, _celu_exp(x, alpha).value / alpha),
    default=1.0,
    keeps_zero=True,
)
