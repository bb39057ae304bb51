"""The primitives of dense and convolution: a product and its two gradients.

The scalar `<dy, forward(x, kernel)>` is linear in each of x, the kernel and dy, and each primitive
is its derivative by one of them. So the three are closed under transposition and serve derivatives
of every order, and a transposed convolution is the data gradient itself.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jaxact import _compat
from jaxact.lowering._activations.epilogue import Following, along_axis
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import Candidate, Formula
from jaxact.lowering._linear import candidates, inline
from jaxact.primitives._core import reduced
from jaxact.primitives._core.derivatives import jvp_through, total, transpose_through
from jaxact.primitives._core.operator import Batched, Operator, TransposeRule, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes import _linear as shapes
from jaxact.shapes._core.axes import ShapeRule, all_axes
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.sizes import other_axes, reduced_shape
from jaxact.shapes._linear import Layer


def _bias_grad_transpose(
    cotangent: Array, dy: ad.UndefinedPrimal, *, axis: int = -1, **_: object
) -> Tangents:
    return [jnp.broadcast_to(along_axis(cotangent, dy.aval, axis), dy.aval.shape)]


_bias_grad = define(
    "bias_grad",
    shape_rule=shapes.bias_gradient,
    candidates=candidates.BIAS_GRADIENT,
    transpose=_bias_grad_transpose,
    batched=(),
    splits=all_axes,
)


def bias_cotangent(bias: Linear, dy: Array, axis: int) -> Array | None:
    if not isinstance(bias, ad.UndefinedPrimal):
        return None
    if _compat.unreduced_axes(bias.aval):
        dy = jnp.moveaxis(widen(dy), axis, -1)
        return reduced.sum_leading_axes(dy, dy.ndim - 1, bias.aval).astype(bias.aval.dtype)
    return _bias_grad.bind(dy, dtype=bias.aval.dtype, axis=axis)


def _spread(vector: Array, y: Array, axis: int) -> Array:
    """`vector` at y's rank, along the negative `axis`."""
    return reduced.spread(widen(vector), y, reduced_shape(y.shape, other_axes(y.ndim, [axis])))


def _bilinear_jvp(
    operator: Operator, primals: Sequence[Array], tangents: Tangents, **params: Any
) -> tuple[Array, Array | None]:
    result = operator(*primals, **params)
    (a, b), (da, db) = primals[:2], tangents[:2]
    dbias = [tangent for tangent in tangents[2:] if tangent is not None]
    if da is None and db is None:
        along_bias = _spread(dbias[0], result, params["layer"].channel_axis)
        return result, jnp.broadcast_to(along_bias, result.shape).astype(result.dtype)
    # The bias's tangent joins one of the products before that is rounded.
    along_a = None if da is None else operator.bind(da, b, *dbias, **params)
    along_b = None if db is None else operator.bind(a, db, *(dbias if da is None else []), **params)
    return result, total(along_a, along_b)


def _in_turn(
    product: Callable[..., Array],
    *operands: Array,
    layer: Layer,
    dtype: np.dtype,
    activation: Following | None = None,
) -> Array:
    """A product and then its epilogue, as primitives of their own. It is still rounded once."""
    axis, affine = layer.channel_axis, operands[3:5]
    exact = not affine and activation is not None and activation.is_clamp
    y = product(*operands[:3], layer=layer, dtype=dtype if exact else accumulator_type(dtype))
    if affine:
        scale, shift = (_spread(vector, y, axis) for vector in affine)
        y = y * scale.astype(y.dtype) + shift.astype(y.dtype)
    for residual in operands[5:]:
        y = y + residual.astype(y.dtype)
    return (y if activation is None else activation(y)).astype(dtype)


class _Member(NamedTuple):
    name: str
    candidates: Sequence[Candidate]
    inline: Formula | None = None


def _define_product(
    member: _Member, shape_rule: ShapeRule, transpose: TransposeRule, batched: Batched
) -> Operator:
    def has_epilogue(operands: Sequence[object], params: Mapping[str, object]) -> bool:
        return len(operands) > 3 or "activation" in params

    def jvp(
        primals: Sequence[Array], tangents: Tangents, **params: Any
    ) -> tuple[Array, Array | None]:
        if has_epilogue(primals, params):
            return jvp_through(partial(_in_turn, operator, **params), primals, tangents)
        return _bilinear_jvp(operator, primals, tangents, **params)

    def any_transpose(cotangent: Array, *operands: Linear, **params: Any) -> Tangents:
        if has_epilogue(operands, params):
            composition = partial(_in_turn, operator.bind, **params)
            return transpose_through(composition, cotangent, operands)
        return transpose(cotangent, *operands, **params)

    operator: Operator = define(
        member.name,
        shape_rule=shape_rule,
        candidates=member.candidates,
        jvp=jvp,
        transpose=any_transpose,
        batched=batched,
        inline=member.inline,
        splits=shapes.examples if batched else shapes.summed_examples,
    )
    return operator


class Products:
    """The three primitives of one operator.

    The first two may add a bias. After that they may take a scale and a shift per channel and the
    parameter `activation`, an epilogue that is differentiated apart from the product. That of
    a convolution itself may add a residual too.
    """

    def __init__(self, forward: _Member, data_gradient: _Member, kernel_gradient: _Member) -> None:
        self.forward = _define_product(
            forward, shapes.forward, self._forward_transpose, batched=shapes.images
        )
        self.data_gradient = _define_product(
            data_gradient, shapes.data_gradient, self._data_gradient_transpose, batched=(0,)
        )
        self.kernel_gradient = _define_product(
            kernel_gradient, shapes.kernel_gradient, self._kernel_gradient_transpose, batched=()
        )

    def _cotangent(
        self, operand: Linear, product: Operator, a: Any, b: Any, *, layer: Layer
    ) -> Array | None:
        """The cotangent of `operand`, which `product` gives from a and b, if one is asked for."""
        if not isinstance(operand, ad.UndefinedPrimal):
            return None
        aval = operand.aval
        if product is self.kernel_gradient:
            summed = [(axis, axis) for axis in range(len(layer.geometry.batch(a.shape)))]
        elif layer.geometry.rank == 0:
            summed = [(-1, -2 if product is self.forward else -1)]
        else:  # XLA would gather the operands of a convolution for each shard of the channels.
            summed = []

        def of_shard(a: Array, b: Array) -> Array:
            part = layer
            if product is not self.kernel_gradient:
                part = layer._replace(in_channels=b.shape[-2], out_channels=b.shape[-1])
            return product.bind(a, b, layer=part, dtype=accumulator_type(aval.dtype))

        if (terms := reduced.sum_over_shards(of_shard, (a, b), summed, aval)) is not None:
            return terms.astype(aval.dtype)
        return product.bind(a, b, layer=layer, dtype=aval.dtype)

    def _forward_transpose(
        self, dy: Array, x: Linear, kernel: Linear, *bias: Linear, layer: Layer, **_: object
    ) -> Tangents:
        return [
            self._cotangent(x, self.data_gradient, dy, kernel, layer=layer),
            self._cotangent(kernel, self.kernel_gradient, x, dy, layer=layer),
            *(bias_cotangent(operand, dy, layer.channel_axis) for operand in bias),
        ]

    def _data_gradient_transpose(
        self, x: Array, dy: Linear, kernel: Linear, *bias: Linear, layer: Layer, **_: object
    ) -> Tangents:
        return [
            self._cotangent(dy, self.forward, x, kernel, layer=layer),
            self._cotangent(kernel, self.kernel_gradient, x, dy, layer=layer),
            *(bias_cotangent(operand, x, layer.channel_axis) for operand in bias),
        ]

    def _kernel_gradient_transpose(
        self, kernel: Array, x: Linear, dy: Linear, *, layer: Layer, **_: object
    ) -> Tangents:
        return [
            self._cotangent(x, self.data_gradient, dy, kernel, layer=layer),
            self._cotangent(dy, self.forward, x, kernel, layer=layer),
        ]


dense = Products(
    _Member("dense", candidates.DENSE, inline.dense),
    _Member("dense_data_grad", candidates.DENSE_DATA_GRADIENT),
    _Member("dense_kernel_grad", candidates.DENSE_KERNEL_GRADIENT),
)
conv = Products(
    _Member("conv", candidates.CONV, inline.conv),
    _Member("conv_transpose", candidates.CONV_DATA_GRADIENT, inline.conv_transpose),
    _Member("conv_kernel_grad", candidates.CONV_KERNEL_GRADIENT),
)
