"""The public functions of dense, convolution and transposed convolution."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxact import _sparse
from jaxact._sparse import SparseArray
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.primitives._core.arguments import Operand, as_array, as_arrays
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.operator import Operator
from jaxact.primitives._core.reduced import accepts_reduced, replicated
from jaxact.primitives._layout.functions import from_channels_last, to_channels_last
from jaxact.primitives._linear import operators, padding as padding_modes
from jaxact.primitives._linear.options import (
    PrecisionLike,
    Types,
    read_conv_precision,
    read_precision,
    read_types,
)
from jaxact.shapes import _linear as shapes
from jaxact.shapes._core import limits
from jaxact.shapes._core.arguments import integer, one_of
from jaxact.shapes._core.dtypes import accumulator_type, widest_accumulator
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.layouts import Layout, is_channels_first
from jaxact.shapes._core.placement import Padding, PerAxis
from jaxact.shapes._linear import ConvPadding, Layer, Precision

PaddingMode: TypeAlias = Literal["zeros", "circular", "reflect", "replicate"]

# The products' transposition rules give unreduced cotangents themselves.
_product = partial(accepts_reduced, as_they_are=["x", "kernel", "bias"], like_data=False)


def dense(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """A fully connected layer: `x @ kernel + bias`.

    `x` is `(..., in)`, `kernel` is `(in, out)` and `bias` is `(out,)`. `precision` and
    `preferred_element_type` are those of `jax.lax.dot_general`. If one of `x` and `kernel` is
    sparse, only its stored entries are multiplied.

    >>> print(jaxact.dense([1.0, 2.0], [[1.0, 0.0, 2.0], [0.0, 1.0, 3.0]], [0.5, 0.5, 0.5]))
    [1.5 2.5 8.5]
    """
    name = "dense"
    left = x if _sparse.is_sparse(x) else as_array(name, x)
    right = (
        kernel if _sparse.is_sparse(kernel) and not _sparse.is_sparse(x) else as_array(name, kernel)
    )
    (bias,) = as_arrays(name, bias)
    shapes.dense_shape(left.shape, right.shape, None if bias is None else bias.shape)
    values = [a if isinstance(a, Array) else a.data for a in (left, right)]
    types = read_types(name, [*values, bias], preferred_element_type)
    precision = read_precision(name, precision)
    if _sparse.is_sparse(left) or _sparse.is_sparse(right):
        return _sparse_dense(left, right, bias, types, precision)
    layer = Layer(Geometry(), right.shape[0], right.shape[1], precision=precision)
    return _dense(left, right, bias, layer, types)


def conv(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: ConvPadding = "VALID",
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    layout: Layout = "channels_last",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Convolution (cross-correlation) over 1, 2 or 3 spatial axes.

    `y[o] = bias + sum(x[o*stride + k*dilation - low] @ kernel[k] for k in window)`, where each of
    the `groups` blocks of output channels reads its own block of input channels. `groups` equal to
    the number of input channels makes it depthwise.

    With `layout="channels_last"`, `x` is `(*batch, *spatial, in)` and `kernel` is
    `(*window, in/groups, out)`. With `"channels_first"` they are `(*batch, in, *spatial)` and
    `(out, in/groups, *window)`.

    `padding` is `"VALID"`, `"SAME"`, `"SAME_LOWER"`, `"CAUSAL"`, an int, or per axis an int or a
    `(low, high)` pair. `padding_mode` is `"zeros"`, `"circular"`, `"reflect"` or `"replicate"`.

    >>> x, kernel = jnp.arange(1.0, 5.0).reshape(4, 1), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
    >>> print(jaxact.conv(x, kernel, padding="CAUSAL")[:, 0])
    [10. 21. 32. 43.]
    """
    x, kernel = as_array("conv", x), as_array("conv", kernel)
    (bias,) = as_arrays("conv", bias)
    channels_first = is_channels_first("conv", layout)
    mode = padding_modes.MODES[one_of("conv", "padding_mode", padding_mode, padding_modes.MODES)]
    layer = shapes.plan_conv(
        x.shape,
        kernel.shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=integer("conv", "groups", groups),
        channels_first=channels_first,
    )
    shapes.check_bias("conv", None if bias is None else bias.shape, layer.out_channels)
    if mode != "constant" and 0 in layer.geometry.inputs and 0 not in layer.geometry.outputs:
        raise ShapeError(f"conv: padding_mode {padding_mode!r} has nothing to copy in x {x.shape}.")
    # Zeros need not be made where no tap needs them, but copies are.
    geometry = layer.geometry.trimmed() if mode == "constant" else layer.geometry
    given = math.prod(geometry.inputs) + layer.geometry.taps
    limits.check_growth("conv", geometry, given, "padding and dilation")
    types = read_types("conv", [x, kernel, bias], preferred_element_type)
    layer = layer._replace(precision=read_conv_precision("conv", precision))
    return _conv(x, kernel, bias, layer, types, channels_first, mode)


def conv_transpose(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "VALID",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_size: PerAxis | None = None,
    layout: Layout = "channels_last",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The transpose of `conv` with the same kernel and arguments, plus `bias`.

    `kernel` is `(*window, out/groups, in)` for `"channels_last"` and `(in, out/groups, *window)`
    for `"channels_first"`. Each spatial axis gets the size
    `(n-1)*stride + dilation*(k-1) + 1 - low - high + output_padding`, or `n*stride` for `"SAME"`.
    `output_size` picks instead among the sizes that `conv` maps to `n`.

    >>> x, kernel = jnp.array([[1.0], [2.0]]), jnp.array([1.0, 10.0, 100.0]).reshape(3, 1, 1)
    >>> print(jaxact.conv_transpose(x, kernel, stride=2)[:, 0])
    [  1.  10. 102.  20. 200.]

    A kernel of Flax's default `ConvTranspose`, `(*window, in, out)`, needs a spatial flip and an
    in/out swap, and so does Equinox's, `(out, in, *window)`:

    >>> from_flax = jnp.flip(jnp.ones((3, 3, 8, 4)), (0, 1)).swapaxes(-1, -2)
    >>> from_equinox = jnp.flip(jnp.ones((4, 8, 3, 3)), (2, 3)).swapaxes(0, 1)
    >>> jaxact.conv_transpose(jnp.ones((5, 5, 8)), from_flax, stride=2).shape
    (11, 11, 4)
    """
    name = "conv_transpose"
    x, kernel = as_array(name, x), as_array(name, kernel)
    (bias,) = as_arrays(name, bias)
    channels_first = is_channels_first(name, layout)
    layer = shapes.plan_conv_transpose(
        x.shape,
        kernel.shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        output_padding=output_padding,
        output_size=output_size,
        groups=integer(name, "groups", groups),
        channels_first=channels_first,
    )
    shapes.check_bias(name, None if bias is None else bias.shape, layer.in_channels)
    given = math.prod(layer.geometry.outputs) + layer.geometry.taps
    limits.check_growth(name, layer.geometry.trimmed(), given, "stride, dilation and padding")
    types = read_types(name, [x, kernel, bias], preferred_element_type)
    layer = layer._replace(precision=read_conv_precision(name, precision))
    return _conv_transpose(x, kernel, bias, layer, types, channels_first)


def _apply(
    operator: Operator, operands: Sequence[Array | None], layer: Layer, types: Types
) -> Array:
    promoted = [x.astype(types.operands) for x in operands if x is not None]
    y = operator(*promoted, layer=layer, dtype=types.result)
    return weak_like(y, *operands) if types.result == types.operands else y


@partial(jax.jit, static_argnames=("layer", "types"))
@_product("dense")
def _dense(x: Array, kernel: Array, bias: Array | None, layer: Layer, types: Types) -> Array:
    return _apply(operators.dense.forward, (x, kernel, bias), layer, types)


@accepts_reduced("dense", like_data=False)
def _sparse_dense(
    x: Array | SparseArray,
    kernel: Array | SparseArray,
    bias: Array | None,
    types: Types,
    precision: Precision,
) -> Array:
    wide = widest_accumulator(*types)
    y = _sparse.matmul(x, kernel, wide, precision)
    return (y if bias is None else y + to_rank(bias.astype(wide), y.ndim)).astype(types.result)


def _channels_last(x: Array, kernel: Array, rank: int, channels_first: bool) -> tuple[Array, Array]:
    kernel = kernel.transpose(*range(2, rank + 2), 1, 0) if channels_first else kernel
    return to_channels_last(x, rank, channels_first), kernel


def _trimmed(kernel: Array, layer: Layer) -> tuple[Array, Layer]:
    """Drops the taps that only ever meet padding."""
    geometry = layer.geometry.trimmed()
    if geometry.window != layer.geometry.window:
        kernel = replicated(kernel)[tuple(axis.useful_taps for axis in layer.geometry.axes)]
    return kernel, layer._replace(geometry=geometry)


@partial(jax.jit, static_argnames=("layer", "types", "channels_first", "mode"))
@_product("conv")
def _conv(
    x: Array,
    kernel: Array,
    bias: Array | None,
    layer: Layer,
    types: Types,
    channels_first: bool,
    mode: str,
) -> Array:
    geometry = layer.geometry
    x, kernel = _channels_last(x, kernel, geometry.rank, channels_first)
    if mode != "constant" and 0 not in geometry.inputs:
        # The copies of a border entry have their gradients summed, which has to be in float32.
        x = weak_like(padding_modes.pad(widen(replicated(x)), geometry, mode), x)
        types = types._replace(operands=accumulator_type(types.operands))
        layer = layer._replace(geometry=geometry.without_padding(geometry.padded))
    kernel, layer = _trimmed(kernel, layer)
    y = _apply(operators.conv.forward, (x, kernel, bias), layer, types)
    return from_channels_last(y, geometry.rank, channels_first)


@partial(jax.jit, static_argnames=("layer", "types", "channels_first"))
@_product("conv_transpose")
def _conv_transpose(
    x: Array, kernel: Array, bias: Array | None, layer: Layer, types: Types, channels_first: bool
) -> Array:
    rank = layer.geometry.rank
    x, kernel = _channels_last(x, kernel, rank, channels_first)
    kernel, layer = _trimmed(kernel, layer)
    y = _apply(operators.conv.data_gradient, (x, kernel, bias), layer, types)
    return from_channels_last(y, rank, channels_first)
