"""The primitives of attention."""

from functools import partial

from jaxact.lowering._attention import candidates, inline
from jaxact.lowering._attention.portable import Parts
from jaxact.primitives._activations.tanh import tanh
from jaxact.primitives._core.named import NamedOperator
from jaxact.primitives._softmax.operators import softmax
from jaxact.shapes import _attention as shapes

_PARTS = Parts(partial(softmax, axes=(-1,)), tanh)

attention = NamedOperator(
    "dot_product_attention",
    shapes.Operands,
    decomposition=candidates.decomposition(_PARTS),
    shape_rule=shapes.attention,
    saved=shapes.SAVED,
    value=candidates.value(_PARTS),
    tangent=candidates.tangent(_PARTS),
    gradient=candidates.gradient(_PARTS),
    batched=(0, 1, 2),
    linear=(2,),
    inline=inline.attention,
    splits=shapes.examples_and_heads,
    decomposes_to_share=True,
)
