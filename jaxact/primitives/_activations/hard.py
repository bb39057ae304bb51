"""The hard versions of sigmoid, swish and tanh. Each takes `jax.nn`'s slope at a kink."""

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._activations import inline
from jaxact.lowering._activations.arithmetic import at_least, clamp, step
from jaxact.lowering._activations.declaration import Activation, Length
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def _hard_sigmoid(x: Array) -> Array:
    return (clamp(x, -3, 3) + 3) * (1 / 6)


_HARD_SIGMOID = Elementwise(
    Activation(
        "hard_sigmoid",
        value=_hard_sigmoid,
        slope=lambda x: step(jnp.abs(x) < 3, x, 1 / 6),
        curvature=None,
        inline=inline.hard_sigmoid,
        native=True,
        length=Length.SHORT,
        replaces="hard_sigmoid",
    )
)


@_HARD_SIGMOID.public
def hard_sigmoid(x: Operand) -> Array:
    """`relu6(x + 3) / 6`. Its slope at -3 and at 3 is 0.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.hard_sigmoid(jnp.array([-4.0, 0.0, 4.0])))
      [0.  0.5 1. ]
    """
    return _HARD_SIGMOID(x)


_HARD_SWISH = Elementwise(
    Activation(
        "hard_swish",
        value=lambda x: at_least(x, -3) * _hard_sigmoid(x),
        slope=lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 1.5) * (1 / 3))),
        curvature=lambda x: jnp.where(jnp.isnan(x), x, step(jnp.abs(x) < 3, x, 1 / 3)),
        inline=lambda x: x * inline.hard_sigmoid(x),
        keeps_zero=True,
        aliases=("hard_silu",),
        native=True,
        length=Length.SHORT,
        replaces="hard_silu",
    )
)


@_HARD_SWISH.public
def hard_swish(x: Operand) -> Array:
    """`x * hard_sigmoid(x)`, also named `hard_silu`. Its slope is 0 at -3 and 1 at 3.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.hard_swish(jnp.array([-1.5, 4.0])))
      [-0.375  4.   ]
    """
    return _HARD_SWISH(x)


hard_silu = hard_swish

_HARD_TANH = Elementwise(
    Activation(
        "hard_tanh",
        value=lambda x: clamp(x, -1, 1),
        slope=lambda x: step(~(jnp.abs(x) > 1), x),
        curvature=None,
        inline=lambda x: jnp.where(x < -1, -1.0, jnp.where(x > 1, 1.0, x)),
        keeps_zero=True,
        limits=(-1, 1),
        native=True,
        length=Length.SHORT,
        replaces="hard_tanh",
    )
)


@_HARD_TANH.public
def hard_tanh(x: Operand) -> Array:
    """`x` clipped to the range from -1 to 1. Its slope at -1 and at 1 is 1.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.hard_tanh(jnp.array([-2.0, 0.5, 2.0])))
      [-1.   0.5  1. ]
    """
    return _HARD_TANH(x)
