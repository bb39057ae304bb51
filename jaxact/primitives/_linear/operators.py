"""The primitives of dense and convolution: a product and its two gradients.

The scalar `<dy, forward(x, kernel)>` is linear in each of x, the kernel and dy, and each primitive
is its derivative by one of them. So the three are closed under transposition and serve derivatives
of every order, and a transposed convolution is the data gradient itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._linear import candidates
from jaxact.primitives._core.derivatives import total
from jaxact.primitives._core.operator import Operator, TransposeRule, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes import _linear as shapes
from jaxact.shapes._core.axes import ShapeRule
from jaxact.shapes._linear import Layer


def _bias_grad_transpose(cotangent: Array, dy: ad.UndefinedPrimal, **_: object) -> Tangents:
    return [jnp.broadcast_to(cotangent.astype(dy.aval.dtype), dy.aval.shape)]


_bias_grad = define(
    "bias_grad",
    shape_rule=shapes.bias_gradient,
    candidates=candidates.BIAS_GRADIENT,
    transpose=_bias_grad_transpose,
    batched=(),
)


def _cotangent(operand: Linear, operator: Operator, *arrays: Any, **params: object) -> Array | None:
    """The cotangent of `operand`, which `operator` gives from `arrays`, if one is asked for."""
    if not isinstance(operand, ad.UndefinedPrimal):
        return None
    return operator.bind(*arrays, dtype=operand.aval.dtype, **params)


def _bilinear_jvp(
    operator: Operator, primals: Sequence[Array], tangents: Tangents, **params: object
) -> tuple[Array, Array | None]:
    result = operator(*primals, **params)
    (a, b), (da, db) = primals[:2], tangents[:2]
    dbias = [tangent for tangent in tangents[2:] if tangent is not None]
    if da is None and db is None:
        return result, jnp.broadcast_to(widen(dbias[0]), result.shape).astype(result.dtype)
    # The bias's tangent joins one of the products before that is rounded.
    along_a = None if da is None else operator.bind(da, b, *dbias, **params)
    along_b = None if db is None else operator.bind(a, db, *(dbias if da is None else []), **params)
    return result, total(along_a, along_b)


class _Member(NamedTuple):
    name: str
    candidates: Sequence[Candidate]


def _define_product(
    member: _Member, shape_rule: ShapeRule, transpose: TransposeRule, batched: Sequence[int]
) -> Operator:
    operator: Operator = define(
        member.name,
        shape_rule=shape_rule,
        candidates=member.candidates,
        jvp=lambda primals, tangents, **params: _bilinear_jvp(
            operator, primals, tangents, **params
        ),
        transpose=transpose,
        batched=batched,
    )
    return operator


class Products:
    """The three primitives of one operator. The first two may add a bias."""

    def __init__(self, forward: _Member, data_gradient: _Member, kernel_gradient: _Member) -> None:
        self.forward = _define_product(
            forward, shapes.forward, self._forward_transpose, batched=(0,)
        )
        self.data_gradient = _define_product(
            data_gradient, shapes.data_gradient, self._data_gradient_transpose, batched=(0,)
        )
        self.kernel_gradient = _define_product(
            kernel_gradient, shapes.kernel_gradient, self._kernel_gradient_transpose, batched=()
        )

    def _forward_transpose(
        self, dy: Array, x: Linear, kernel: Linear, *bias: Linear, layer: Layer, **_: object
    ) -> Tangents:
        return [
            _cotangent(x, self.data_gradient, dy, kernel, layer=layer),
            _cotangent(kernel, self.kernel_gradient, x, dy, layer=layer),
            *(_cotangent(operand, _bias_grad, dy) for operand in bias),
        ]

    def _data_gradient_transpose(
        self, x: Array, dy: Linear, kernel: Linear, *bias: Linear, layer: Layer, **_: object
    ) -> Tangents:
        return [
            _cotangent(dy, self.forward, x, kernel, layer=layer),
            _cotangent(kernel, self.kernel_gradient, x, dy, layer=layer),
            *(_cotangent(operand, _bias_grad, x) for operand in bias),
        ]

    def _kernel_gradient_transpose(
        self, kernel: Array, x: Linear, dy: Linear, *, layer: Layer, **_: object
    ) -> Tangents:
        return [
            _cotangent(x, self.data_gradient, dy, kernel, layer=layer),
            _cotangent(dy, self.forward, x, kernel, layer=layer),
        ]


dense = Products(
    _Member("dense", candidates.DENSE),
    _Member("dense_data_grad", candidates.DENSE_DATA_GRADIENT),
    _Member("dense_kernel_grad", candidates.DENSE_KERNEL_GRADIENT),
)
conv = Products(
    _Member("conv", candidates.CONV),
    _Member("conv_transpose", candidates.CONV_DATA_GRADIENT),
    _Member("conv_kernel_grad", candidates.CONV_KERNEL_GRADIENT),
)
