"""softsign."""

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._activations.arithmetic import at_least, at_most, side, with_sign_of
from jaxact.lowering._activations.declaration import Activation, Formulas
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def _softsign(x: Array) -> Array:
    # From here on the result is 1, and the limit keeps inf / inf out.
    limit = 4 / float(jnp.finfo(x.dtype).eps)
    x = at_least(at_most(x, limit), -limit)
    return x / (1 + jnp.abs(x))


def _gpu_softsign(x: Array) -> Array:
    a = jnp.abs(x)
    inverse = 1 / (1 + a)
    q = a * inverse
    corrected = q + (a - q - q * a) * inverse
    return with_sign_of(x, jnp.where(a < 1, corrected, 1 - inverse))


def _softsign_slope(x: Array) -> Array:
    return lax.integer_pow(1 + jnp.abs(x), -2)


def _softsign_curvature(x: Array) -> Array:
    return -2 * side(x) * lax.integer_pow(1 + jnp.abs(x), -3)


_SOFTSIGN = Elementwise(
    Activation(
        "softsign",
        value=_softsign,
        slope=_softsign_slope,
        curvature=_softsign_curvature,
        inline=lambda x: x / (1 + jnp.abs(x)),
        gpu=Formulas(value=_gpu_softsign),
        gpu_half=Formulas(value=_softsign),
        keeps_zero=True,
        aliases=("soft_sign",),
        replaces="soft_sign",
    )
)


@_SOFTSIGN.public
def softsign(x: Operand) -> Array:
    """`x / (1 + |x|)`, also named `soft_sign`.

    Its second derivative at 0 is the right-hand one, -2.

    Args:
      x: a real array.

    Returns:
      An array of `x`'s shape.

    Raises:
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.softsign(jnp.array([-1.0, 3.0, jnp.inf])))
      [-0.5   0.75  1.  ]
    """
    return _SOFTSIGN(x)


soft_sign = softsign
