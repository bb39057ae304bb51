"""The primitives of pooling, on channels-last data."""

from collections.abc import Sequence

from jax import Array

from jaxact.lowering._pooling import candidates, inline
from jaxact.primitives._core.derivatives import LinearMap, define_transposes
from jaxact.primitives._core.operator import Operator, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes import _pooling as shapes

sum_pool, _sum_pool_grad = define_transposes(
    LinearMap("sum_pool", shapes.pool, candidates.SUM, inline.sum_pool),
    LinearMap("sum_pool_grad", shapes.sum_gradient, candidates.SUM_GRADIENT),
    splits=shapes.images,
)


def _define_mean(name: str) -> Operator:
    """`sum_pool` under the name of another operator, which is what `explain` shows."""

    def transpose(cotangent: Array, _: Linear, **params: object) -> Tangents:
        return [_sum_pool_grad.bind(cotangent, **params)]

    return define(
        name,
        shape_rule=shapes.pool,
        candidates=candidates.SUM,
        transpose=transpose,
        inline=inline.sum_pool,
        splits=shapes.images,
    )


avg_pool = _define_mean("avg_pool")
adaptive_avg_pool = _define_mean("adaptive_avg_pool")

# Under differentiation the forward pass records each window's winning tap. Both modes read that
# record, so they agree on ties, and the backward pass does not need x.
_max_pool_tangent, _ = define_transposes(
    LinearMap("max_pool_tangent", shapes.max_tangent, candidates.MAX_TANGENT),
    LinearMap("max_pool_grad", shapes.max_gradient, candidates.MAX_GRADIENT),
    splits=shapes.images,
)


def _argmax_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], **params: object
) -> tuple[list[Array], Tangents]:
    y, taps = max_pool_argmax(*primals, **params)
    return [y, taps], [_max_pool_tangent.bind(*tangents, taps, **params), None]


def _max_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], **params: object
) -> tuple[Array, Array | None]:
    (y, _), (dy, _) = _argmax_jvp(primals, tangents, **params)
    return y, dy


max_pool_argmax: Operator = define(
    "max_pool_argmax",
    shape_rule=shapes.argmax,
    candidates=candidates.ARGMAX,
    jvp=_argmax_jvp,
    multiple_results=True,
    inline=inline.argmax,
    splits=shapes.images,
    only_selects=True,
)
max_pool = define(
    "max_pool",
    shape_rule=shapes.pool,
    candidates=candidates.MAX,
    jvp=_max_jvp,
    inline=inline.max_pool,
    splits=shapes.images,
    only_selects=True,
)

_lp_pool_tangent, _ = define_transposes(
    LinearMap("lp_pool_tangent", shapes.lp_tangent, candidates.LP_TANGENT),
    LinearMap("lp_pool_grad", shapes.lp_gradient, candidates.LP_GRADIENT),
)


def _lp_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], **params: object
) -> tuple[Array, Array]:
    y = lp_pool(*primals, **params)
    return y, _lp_pool_tangent.bind(*tangents, *primals, y, **params)


lp_pool: Operator = define(
    "lp_pool", shape_rule=shapes.pool, candidates=candidates.LP, jvp=_lp_jvp, inline=inline.lp_pool
)

adaptive_bins, _ = define_transposes(
    LinearMap("adaptive_bins", shapes.bins, candidates.BINS),
    LinearMap("adaptive_bins_grad", shapes.bins_gradient, candidates.BINS_GRADIENT),
)

max_unpool, _ = define_transposes(
    LinearMap("max_unpool", shapes.unpool, candidates.UNPOOL),
    LinearMap("max_unpool_grad", shapes.unpool_gradient, candidates.UNPOOL_GRADIENT),
)
