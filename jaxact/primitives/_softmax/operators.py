"""The primitives of softmax and log-softmax. Their derivatives read the output, and not x.

Each takes an optional scalar last, the inverse of a known temperature. It has no derivative, and is
an operand only so that one compiled program serves every value.
"""

from collections.abc import Sequence

from jax import Array

from jaxact.lowering._core.dispatch import Candidate, Formula
from jaxact.lowering._softmax import candidates, inline
from jaxact.primitives._core.derivatives import LinearMap, define_transposes
from jaxact.primitives._core.operator import Operator, define
from jaxact.shapes import _softmax as shapes
from jaxact.shapes._core.axes import rows


def _define(
    name: str,
    value: Sequence[Candidate],
    tangent: Sequence[Candidate],
    gradient: Sequence[Candidate],
    plain: Formula,
) -> Operator:
    derivative, _ = define_transposes(
        LinearMap(f"{name}_tangent", shapes.tangent, tangent),
        LinearMap(f"{name}_grad", shapes.gradient, gradient),
        batched=(0, 1),
        splits=rows,
    )

    def jvp(
        primals: Sequence[Array], tangents: Sequence[Array], **params: object
    ) -> tuple[Array, Array]:
        y = operator(*primals, **params)
        return y, derivative.bind(tangents[0], y, *primals[1:], **params)

    operator = define(
        name,
        shape_rule=shapes.value,
        candidates=value,
        jvp=jvp,
        batched=(0,),
        inline=plain,
        splits=rows,
    )
    return operator


softmax = _define(
    "softmax",
    candidates.SOFTMAX,
    candidates.SOFTMAX_TANGENT,
    candidates.SOFTMAX_GRADIENT,
    inline.softmax,
)
log_softmax = _define(
    "log_softmax",
    candidates.LOG_SOFTMAX,
    candidates.LOG_SOFTMAX_TANGENT,
    candidates.LOG_SOFTMAX_GRADIENT,
    inline.log_softmax,
)
