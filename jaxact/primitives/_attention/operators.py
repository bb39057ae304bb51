"""The primitives of attention."""

from functools import partial

from jaxact.lowering._attention import candidates, inline
from jaxact.primitives._core.fused import FusedOperator
from jaxact.primitives._softmax.operators import softmax
from jaxact.shapes import _attention as shapes

_softmax = partial(softmax, axes=(-1,))

attention = FusedOperator(
    "dot_product_attention",
    decomposition=candidates.decomposition(_softmax),
    shape_rule=shapes.attention,
    saved=candidates.SAVED,
    value=candidates.value(_softmax),
    tangent=candidates.tangent(_softmax),
    gradient=candidates.gradient(_softmax),
    batched=(0, 1, 2),
    linear=(2,),
    inline=inline.attention,
    splits=shapes.examples_and_heads,
    decomposes_to_share=True,
)
