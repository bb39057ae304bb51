"""The gated linear unit, which is no primitive of its own: XLA fuses its product with sigmoid."""

import jax.numpy as jnp
from jax import Array

from jaxact.primitives._activations.registry import register
from jaxact.primitives._activations.sigmoid import sigmoid
from jaxact.primitives._core.arguments import Operand, as_array, as_float, is_ready
from jaxact.primitives._core.derivatives import recomputed
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced
from jaxact.shapes._core.arguments import axis_from_end, integer
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.errors import ShapeError


def glu(x: Operand, axis: int = -1) -> Array:
    """The gated linear unit `a * sigmoid(b)`, where `a` and `b` are the halves of `x`.

    Args:
      x: a real array.
      axis: the axis to split.

    Returns:
      An array of `x`'s shape, with `axis` halved.

    Raises:
      ShapeError: if `axis` is out of range or has an odd size.
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.glu(jnp.array([4.0, 6.0, 0.0, jnp.inf])))
      [2. 6.]
    """
    x = x if is_ready(x) else as_array("glu", x)
    return _glu(x, axis if type(axis) is int else integer("glu", "axis", axis))


@jitted("axis")
@accepts_reduced("glu")
def _glu(x: Array, axis: int) -> Array:
    x = as_float("glu", x)
    if x.shape[axis_from_end("glu", axis, x.shape)] % 2:
        raise ShapeError(
            f"glu: x is split in two along axis {axis}, so that axis must have an even size, got "
            f"{x.shape[axis]} (x has shape {x.shape})."
        )

    # The backward pass keeps x, instead of both halves and the gate.
    @recomputed
    def gated(x: Array) -> Array:
        wide = accumulator_type(x.dtype)
        if wide != x.dtype:
            return gated(x.astype(wide)).astype(x.dtype)
        a, b = jnp.split(x, 2, axis)
        return a * sigmoid(b)

    return gated(x)


register("glu", glu)
