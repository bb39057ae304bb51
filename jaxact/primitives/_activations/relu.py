"""relu and its piecewise linear variants. Each takes `jax.nn`'s slope at a kink."""

import math

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._activations import inline
from jaxact.lowering._activations.arithmetic import at_most, step
from jaxact.lowering._activations.declaration import Activation, Length, Parameter
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def _relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


_RELU = Elementwise(
    Activation(
        "relu",
        value=_relu,
        slope=lambda x: step(x > 0, x),
        curvature=None,
        inline=lambda x: jnp.where(x <= 0, jnp.zeros_like(x), x),
        keeps_zero=True,
        keeps_integers=True,
        slope_from_output=True,
        limits=(0, math.inf),
        native=True,
        length=Length.SHORT,
        replaces="relu",
    )
)


@_RELU.public
def relu(x: Operand) -> Array:
    """The rectifier, `max(x, 0)`. Its slope at 0 is 0.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape. Integers stay integers.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.relu(jnp.array([-2.0, 0.0, 3.0])))
      [0. 0. 3.]
    """
    return _RELU(x)


_RELU6 = Elementwise(
    Activation(
        "relu6",
        value=lambda x: at_most(_relu(x), 6),
        slope=lambda x: step((x > 0) & (x < 6), x),
        curvature=None,
        inline=lambda x: inline.between(x, 0, 6),
        keeps_zero=True,
        keeps_integers=True,
        limits=(0, 6),
        native=True,
        length=Length.SHORT,
        replaces="relu6",
    )
)


@_RELU6.public
def relu6(x: Operand) -> Array:
    """`min(max(x, 0), 6)`. Its slope at 0 and at 6 is 0.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape. Integers stay integers.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.relu6(jnp.array([-2, 3, 9])))
      [0 3 6]
    """
    return _RELU6(x)


def _leaky_relu(x: Array, alpha: float | Array) -> Array:
    if isinstance(alpha, float):  # The default, which is neither 0 nor infinite.
        return jnp.where(x > 0, x, alpha * x)
    # A slope of 0 must give 0 at -inf.
    x = jnp.where((alpha == 0) & (x == -jnp.inf), 0, x)
    # AVX-512 skips a multiplication by a selected 1. A subnormal x compares equal to 0, so it is
    # multiplied by 0: with 1, a negative one would come back as it is.
    return x * jnp.where(x > 0, 1, jnp.where(x == 0, jnp.zeros_like(x), alpha))


_LEAKY_RELU = Elementwise(
    Activation(
        "leaky_relu",
        value=_leaky_relu,
        slope=lambda x, alpha: jnp.where(x >= 0, jnp.ones_like(x), alpha),
        curvature=None,
        inline=lambda x, alpha: jnp.where(x >= 0, x, alpha * x),
        parameter=Parameter("negative_slope", 0.01),
        keeps_zero=True,
        native=True,
        length=Length.SHORT,
        replaces="leaky_relu",
    )
)


@_LEAKY_RELU.public
def leaky_relu(x: Operand, negative_slope: Operand = 0.01) -> Array:
    """`x` where `x >= 0`, and `negative_slope * x` elsewhere. Its slope at 0 is 1.

    Args:
      x: a real array.
      negative_slope: an array broadcasts against `x` and has a gradient, which makes this PReLU.
        That gradient is summed in float32 or wider.

    Returns:
      An array of the broadcast shape.

    Raises:
      ShapeError: if `negative_slope` does not broadcast against `x`.
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.leaky_relu(jnp.array([-2.0, -2.0, 3.0]), jnp.array([0.5, 0.25, 0.5])))
      [-1.  -0.5  3. ]
    """
    return _LEAKY_RELU.with_parameter(x, negative_slope)
