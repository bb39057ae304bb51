"""A depthwise convolution and the pointwise ones around it, as one primitive on float32 data.

Only its value gains, since a backward pass needs the arrays in between. So it is differentiated as
the layers in turn.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import Array

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._linear import candidates
from jaxact.primitives._core.derivatives import jvp_through, transpose_through
from jaxact.primitives._core.operator import define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.primitives._linear import operators
from jaxact.shapes import _linear as shapes
from jaxact.shapes._linear import Link, operands_by_link


def _in_turn(
    product: Any, x: Array, *weights: Array, links: Sequence[Link], sums: bool
) -> list[Array]:
    for (layer, activation, _), own in operands_by_link(weights, links):
        options = {} if activation is None else {"activation": activation}
        x = product(x, *own, layer=layer, dtype=x.dtype, **options)
    return [x, x.sum(range(-layer.geometry.rank - 1, -1))] if sums else [x]


_bound = partial(_in_turn, operators.conv.forward.bind)


def _jvp(primals: Sequence[Array], tangents: Tangents, **params: Any) -> tuple[Any, Any]:
    return jvp_through(partial(_in_turn, operators.conv.forward, **params), primals, tangents)


def _transpose(cotangents: list[Array], *operands: Linear, **params: Any) -> Tangents:
    return transpose_through(partial(_bound, **params), cotangents, operands)


def _images(count: int, *, links: Sequence[Link], **_: object) -> tuple[int, ...]:
    return (0, count - 1) if links[-1].has_residual else (0,)


conv = define(
    "separable_conv",
    shape_rule=shapes.linked,
    candidates=[*candidates.SEPARABLE, Candidate("decomposition", _bound, composite=True)],
    jvp=_jvp,
    transpose=_transpose,
    batched=_images,
    multiple_results=True,
)
