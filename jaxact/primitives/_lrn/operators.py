"""The primitives of local response normalisation, along the last axis."""

from jaxact.lowering._lrn import candidates, inline, portable
from jaxact.primitives._core.fused import FusedOperator
from jaxact.shapes import _lrn as shapes

lrn = FusedOperator(
    "lrn",
    decomposition=lambda x, **params: [portable.lrn(x, **params)],
    shape_rule=shapes.value,
    value=candidates.VALUE,
    gradient=candidates.GRADIENT,
    inline=inline.lrn,
    splits=lambda x, **_: x.axes[:-1],
)
