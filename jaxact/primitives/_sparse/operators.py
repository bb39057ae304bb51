"""The primitives of a sparse product, whose matrix is a list of edges.

`edge_sum` adds `weights[e] * x[sources[e]]` to row `targets[e]` of its result. Its gradient by x is
itself on the reversed edges. That by the weights is `edge_dots`: `x[sources[e]] @ y[targets[e]]`.

If the edges are sorted, `edge_sum` may also get the place where each target's edges start. A form
that reads those leaves the targets unread, so that XLA need not compute them.
"""

from collections.abc import Sequence
from functools import partial

from jax import Array
from jax.interpreters import ad

from jaxact import _compat
from jaxact.lowering._sparse import candidates
from jaxact.primitives._core.derivatives import total
from jaxact.primitives._core.operator import Operator, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes import _sparse as shapes
from jaxact.shapes._core.sizes import Dim, is_empty
from jaxact.shapes._sparse import Fills


def _sum_jvp(
    primals: Sequence[Array], tangents: Tangents, *, rows: Dim, fills: Fills
) -> tuple[Array, Array | None]:
    x, sources, targets, *others = primals
    dx, dweights = tangents[0], tangents[3] if others else None
    bind = partial(edge_sum.bind, rows=rows)
    return edge_sum(*primals, rows=rows, fills=fills), total(
        None if dx is None else bind(dx, *primals[1:], fills=fills.of_tangent()),
        None if dweights is None else bind(x, sources, targets, dweights, *others[1:], fills=fills),
    )


def _sum_transpose(
    dy: Array, x: Linear, sources: Array, targets: Array, *others: Array, rows: Dim, fills: Fills
) -> Tangents:
    fills, weights = fills.reversed().of_tangent(), others[:1]
    if isinstance(x, ad.UndefinedPrimal):
        return [edge_sum.bind(dy, targets, sources, *weights, rows=x.aval.shape[0], fills=fills)]
    return [None, None, None, edge_dots.bind(dy, x, targets, sources, fills=fills)]


def _dots_jvp(
    primals: Sequence[Array], tangents: Tangents, *, fills: Fills
) -> tuple[Array, Array | None]:
    (x, y, sources, targets), (dx, dy, *_) = primals, tangents
    by_x, by_y = fills.of_tangent(), fills.reversed().of_tangent()
    return edge_dots(*primals, fills=fills), total(
        None if dx is None else edge_dots.bind(dx, y, sources, targets, fills=by_x),
        None if dy is None else edge_dots.bind(dy, x, targets, sources, fills=by_y),
    )


def _dots_transpose(
    weights: Array, x: Linear, y: Linear, sources: Array, targets: Array, *, fills: Fills
) -> Tangents:
    if isinstance(y, ad.UndefinedPrimal):
        assert not isinstance(x, ad.UndefinedPrimal), "A product is linear in only one factor."
        return [
            None,
            edge_sum.bind(x, sources, targets, weights, rows=y.aval.shape[0], fills=fills),
        ]
    return _dots_transpose(weights, y, x, targets, sources, fills=fills.reversed())[::-1]


def _extreme_indices(
    x: Array, sources: Array, targets: Array, *_: Array, rows: Dim, **__: object
) -> list[tuple[Array, Dim]]:
    """For `checkify`, which finds any that JAX's own gather or scatter would have out of range."""
    ends = [] if is_empty(sources.shape) else [(sources, x.shape[-2]), (targets, rows)]
    return [
        (extreme, count) for indices, count in ends for extreme in (indices.min(), indices.max())
    ]


edge_sum: Operator = define(
    "edge_sum",
    shape_rule=shapes.edge_sum,
    candidates=candidates.EDGE_SUM,
    jvp=_sum_jvp,
    transpose=_sum_transpose,
    batched=(),
    splits=shapes.features,
)
_compat.add_checks(edge_sum.primitive, _extreme_indices)
edge_dots: Operator = define(
    "edge_dots",
    shape_rule=shapes.edge_dots,
    candidates=candidates.EDGE_DOTS,
    jvp=_dots_jvp,
    transpose=_dots_transpose,
    batched=(),
    splits=shapes.features,
)
# From where each row of a BCSR starts to the row of each entry. Its padding is in a further one.
entry_rows: Operator = define(
    "entry_rows",
    shape_rule=shapes.entry_rows,
    candidates=candidates.ENTRY_ROWS,
    batched=(),
    splits=lambda *_, **__: (),
    only_selects=True,
)
