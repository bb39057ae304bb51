"""Each layer as a jitted arrangement of the primitives, for checked arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact import _compat
from jaxact._sparse import SparseArray, is_sparse
from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._core.setting import is_inline
from jaxact.primitives._activations import registry
from jaxact.primitives._core import reduced
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.operator import Operator
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced, replicated
from jaxact.primitives._linear import (
    narrow,
    operators,
    padding as padding_modes,
    separable as separable_operator,
)
from jaxact.primitives._linear.options import Types, is_narrow
from jaxact.primitives._sparse import programs as sparse
from jaxact.shapes._core import limits
from jaxact.shapes._core.dtypes import accumulator_type, widest_accumulator
from jaxact.shapes._core.precision import Precision
from jaxact.shapes._linear import Layer, Link, NarrowOperands


class Vectors(NamedTuple):
    """Those of `(product + bias) * scale + shift + residual`: none, one, three or all four."""

    bias: Array | None = None
    scale: Array | None = None
    shift: Array | None = None
    residual: Array | None = None  # Unlike the others, it has the result's shape.


class ProductOptions(NamedTuple):
    """What is known of a call while tracing."""

    layer: Layer
    types: Types
    activation: Following | None = None

    def noting_half_type(self) -> "ProductOptions":
        operands, result = self.types
        if operands != result or result not in (jnp.bfloat16, jnp.float16):
            return self
        return self._replace(layer=self.layer._replace(half_type=result))


class Convolution(NamedTuple):
    """One of the layers that `separable` takes."""

    kernel: Array
    vectors: Vectors
    layer: Layer
    activation: Following | None = None


def _program(name: str, *static: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    # The products' transposition rules give unreduced cotangents themselves.
    reducible = accepts_reduced(name, as_they_are=["x", "kernel", "vectors"], like_data=False)
    return lambda program: jitted("options", *static)(reducible(program))


def _apply(
    product: Operator, x: Array, kernel: Array, vectors: Vectors, options: ProductOptions
) -> Array:
    layer, types, activation = options.noting_half_type()
    operands = [operand for operand in (x, kernel, *vectors) if operand is not None]
    promoted = [operand.astype(types.operands) for operand in operands]
    call = partial(product, *promoted, layer=layer, dtype=types.result)
    if activation is None:
        y = call()
    elif jnp.issubdtype(types.result, jnp.floating):
        y = call(activation=activation)
    else:
        y = registry.activation(call(), activation.declaration.name)
    return weak_like(y, *operands) if y.dtype == types.operands else y


@_program("dense")
def dense(x: Array, kernel: Array, vectors: Vectors, options: ProductOptions) -> Array:
    return _apply(operators.dense.forward, x, kernel, vectors, options)


@_program("dense")
def transposed_dense(x: Array, kernel: Array, vectors: Vectors, options: ProductOptions) -> Array:
    """`x @ kernel.T`, without a copy of the kernel. `options.layer` describes `y @ kernel`."""
    return _apply(operators.dense.data_gradient, x, kernel, vectors, options)


@jitted("options")
def dense_kernel_gradient(x: Array, dy: Array, options: ProductOptions) -> Array:
    """`x.T @ dy`, without a copy of x."""
    layer = options.noting_half_type().layer
    return operators.dense.kernel_gradient(x, dy, layer=layer, dtype=options.types.result)


@jitted("options", "transposed")
@accepts_reduced("dense", like_data=False)
def narrow_dense(
    operands: NarrowOperands, options: ProductOptions, transposed: bool = False
) -> Array:
    """Either of those, for a kernel that is not promoted."""
    layer, types, activation = options if operands.is_scaled else options.noting_half_type()
    y = narrow.dense(
        *operands._replace(x=operands.x.astype(types.operands)).arrays(),
        given=operands.given(),
        transposed=transposed,
        wide=accumulator_type(types.operands) if operands.is_scaled else types.operands,
        layer=layer,
        dtype=types.result,
        **({} if activation is None else {"activation": activation}),
    )
    is_promoted = y.dtype == types.operands
    return weak_like(y, operands.x, operands.kernel, operands.bias) if is_promoted else y


def any_dense(operands: NarrowOperands, options: ProductOptions) -> Array:
    """Whichever of those reads the kernel where it is."""
    x, kernel, scale, zero_point, bias, *_ = operands
    # Only the plain product leaves a reduced kernel's gradient unreduced.
    is_reduced = reduced.is_reduced(jax.typeof(kernel))
    # XLA would copy `w.T` for a kernel's call, but cancels two transpositions.
    transposed = _compat.is_transposition(kernel) and not (is_reduced or is_inline())
    if transposed:
        kernel, scale, zero_point = jax.tree.map(jnp.transpose, (kernel, scale, zero_point))
        layer = options.layer._replace(in_channels=kernel.shape[0], out_channels=kernel.shape[1])
        options = options._replace(layer=layer)
    if operands.is_scaled or (is_narrow(kernel.dtype, options.types.operands) and not is_reduced):
        return narrow_dense(NarrowOperands(x, kernel, scale, zero_point, bias), options, transposed)
    return (transposed_dense if transposed else dense)(x, kernel, Vectors(bias), options)


@accepts_reduced("dense", like_data=False)
def sparse_dense(
    x: Array | SparseArray,
    kernel: Array | SparseArray,
    bias: Array | None,
    types: Types,
    precision: Precision,
    activation: Following | None,
) -> Array:
    wide = widest_accumulator(*types)
    y = sparse.matmul(x, kernel, wide, precision)
    y = y if bias is None else y + to_rank(bias.astype(wide), y.ndim)
    y = y if activation is None else registry.activation(y, activation.declaration.name)
    y = y.astype(types.result) if y.dtype == wide else y
    values: list[Any] = [operand.data if is_sparse(operand) else operand for operand in (x, kernel)]
    return weak_like(y, *values, bias) if y.dtype == types.operands else y


def _convolve(
    product: Operator, x: Array, kernel: Array, vectors: Vectors, options: ProductOptions
) -> Array:
    layer = options.layer
    # Drops the taps that only ever meet padding.
    geometry = layer.geometry.trimmed()
    if geometry.window != layer.geometry.window:
        taps = [axis.useful_taps for axis in layer.geometry.axes]
        kernel = replicated(kernel)[(..., *taps) if layer.outputs_first else (*taps, ...)]
    options = options._replace(layer=layer._replace(geometry=geometry))
    return _apply(product, x, kernel, vectors, options)


@_program("conv", "mode")
def conv(
    x: Array, kernel: Array, vectors: Vectors, options: ProductOptions, mode: str = "constant"
) -> Array:
    options = options.noting_half_type()  # Before a padding mode widens the operands.
    layer, types, geometry = options.layer, options.types, options.layer.geometry
    # Zeros need not be made where no tap needs them, but copies are.
    made = geometry.trimmed() if mode == "constant" else geometry
    limits.check_growth(
        "conv", made, math.prod(made.inputs) + geometry.taps, "padding and dilation"
    )
    if mode != "constant" and 0 not in geometry.inputs:
        # The copies of a border entry have their gradients summed in float32.
        wide = widen(replicated(x))
        if layer.channels_first:
            x = weak_like(padding_modes.pad(wide[..., None], geometry, mode)[..., 0], x)
        else:
            x = weak_like(padding_modes.pad(wide, geometry, mode), x)
        options = options._replace(
            layer=layer._replace(geometry=geometry.without_padding(geometry.padded)),
            types=types._replace(operands=accumulator_type(types.operands)),
        )
    return _convolve(operators.conv.forward, x, kernel, vectors, options)


def separable(x: Array, layers: Sequence[Convolution], *, sums: bool = False) -> list[Array]:
    """A depthwise layer on float32 data, with any pointwise one before it and after it.

    If none follows, it can also give the `sums` of each image's channels.
    """
    weights = [jax.tree.leaves((kernel, vectors)) for kernel, vectors, *_ in layers]
    links = tuple(
        Link(one.layer, one.activation, len(own)) for one, own in zip(layers, weights, strict=True)
    )
    return separable_operator.conv(x, *jax.tree.leaves(weights), links=links, sums=sums)


@jitted("options")
def conv_kernel_gradient(x: Array, dy: Array, options: ProductOptions) -> Array:
    """That of `conv`, for a kernel of the shape `layer.kernel_shape`."""
    layer, types, _ = options.noting_half_type()
    gradient = operators.conv.kernel_gradient(
        x.astype(types.operands),
        dy.astype(types.operands),
        layer=layer._replace(geometry=layer.geometry.trimmed()),
        dtype=types.result,
    )
    unused = [(a.useful_taps.start, a.window - a.useful_taps.stop) for a in layer.geometry.axes]
    channels = [(0, 0), (0, 0)]
    return jnp.pad(gradient, channels + unused if layer.outputs_first else unused + channels)


@_program("conv_transpose")
def conv_transpose(x: Array, kernel: Array, vectors: Vectors, options: ProductOptions) -> Array:
    geometry = options.layer.geometry
    given = math.prod(geometry.outputs) + geometry.taps
    limits.check_growth("conv_transpose", geometry.trimmed(), given, "stride, dilation and padding")
    return _convolve(operators.conv.data_gradient, x, kernel, vectors, options)
