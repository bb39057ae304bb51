"""The public function of local response normalisation."""

import jax.numpy as jnp
from jax import Array

from jaxact.primitives._core.arguments import Operand, as_array, as_float
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced
from jaxact.primitives._lrn import operators
from jaxact.shapes._core.arguments import axis_from_end, integer, real


def lrn(
    x: Operand,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    axis: int = -1,
) -> Array:
    """Local response normalisation: `x / (k + alpha/size * sum(x**2)) ** beta`.

    Args:
      x: a real array.
      size: the sum runs from `size // 2` entries before each one to `(size - 1) // 2` after.
      alpha: the weight of the mean square.
      beta: the exponent.
      k: the offset.
      axis: the axis that the sum runs along.

    Returns:
      An array of `x`'s shape.

    Raises:
      ShapeError: if `size` is under 1 or `axis` is out of range.
      TypeError: if `x` is complex or a constant is traced.

    Examples:
      >>> print(jaxact.lrn([3e19, -4.0], 1, alpha=1, beta=0.5, k=0).round(4))
      [ 1. -1.]
    """
    x = as_array("lrn", x)
    return _lrn(
        x,
        alpha=real("lrn", "alpha", alpha),
        beta=real("lrn", "beta", beta),
        k=real("lrn", "k", k),
        size=integer("lrn", "size", size, least=1),
        axis=axis_from_end("lrn", axis, x.shape),
    )


@jitted("axis", "size", "alpha", "beta", "k")
@accepts_reduced("lrn")
def _lrn(x: Array, *, axis: int, size: int, alpha: float, beta: float, k: float) -> Array:
    x = jnp.moveaxis(as_float("lrn", x), axis, -1)
    return jnp.moveaxis(operators.lrn(x, size=size, alpha=alpha, beta=beta, k=k), -1, axis)
