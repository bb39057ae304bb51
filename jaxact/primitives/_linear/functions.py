"""The public functions of dense, convolution and transposed convolution."""

from typing import Literal, TypeAlias

from jax import Array
from jax.typing import DTypeLike

from jaxact import _sparse
from jaxact.primitives._activations.registry import read_activation
from jaxact.primitives._core.arguments import Operand, as_array, as_arrays
from jaxact.primitives._linear import narrow, padding as padding_modes, programs
from jaxact.primitives._linear.options import (
    read_conv_precision,
    read_dense_types,
    read_types,
)
from jaxact.primitives._linear.programs import ProductOptions, Vectors
from jaxact.shapes import _linear as shapes
from jaxact.shapes._core.arguments import integer, one_of
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.layouts import Layout, is_channels_first
from jaxact.shapes._core.placement import Padding, PerAxis
from jaxact.shapes._core.precision import PrecisionLike, read_precision
from jaxact.shapes._core.sizes import Shape
from jaxact.shapes._linear import ConvPadding, Layer, NarrowOperands

PaddingMode: TypeAlias = Literal["zeros", "circular", "reflect", "replicate"]


def dense(
    x: Operand,
    kernel: Operand,
    bias: Operand | None = None,
    *,
    kernel_scale: Operand | None = None,
    kernel_zero_point: Operand | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    activation: str | None = None,
) -> Array:
    """A fully connected layer: `x @ ((kernel - kernel_zero_point) * kernel_scale) + bias`.

    The kernel may be narrower than x: bfloat16, float16, float8, or an integer of 8 or 4 bits. A
    CPU then reads it as it is, with no widened copy. x is never quantised.

    If one of `x` and `kernel` is sparse, only its stored entries are multiplied.

    Args:
      x: `(..., in)`.
      kernel: `(in, out)`.
      bias: `(out,)`.
      kernel_scale: a number, `(out,)`, or `(blocks, out)` for equal runs of the input axis. With it
        or a zero point, the result has x's type.
      kernel_zero_point: in any of those shapes.
      precision: as in `jax.lax.dot_general`.
      preferred_element_type: the result's type, as in `jax.lax.dot_general`.
      activation: the name of an activation to apply to the result, other than `"glu"`. That equals
        two calls in turn, but on a CPU half precision is rounded only once.

    Returns:
      An array of shape `(..., out)`.

    Raises:
      ShapeError: if the shapes do not fit together.
      ValueError: if `precision` or `activation` is unknown.

    Examples:
      >>> print(jaxact.dense([1.0, 2.0], [[1.0, 0.0, 2.0], [0.0, 1.0, 3.0]], [0.5, 0.5, 0.5]))
      [1.5 2.5 8.5]
      >>> kernel = jnp.array([[127, -64], [1, 32]], jnp.int8)
      >>> print(jaxact.dense([1.0, 2.0], kernel, kernel_scale=[0.5, 0.25]))
      [64.5  0. ]
    """
    name = "dense"
    left = x if _sparse.is_sparse(x) else as_array(name, x)
    is_scaled = kernel_scale is not None or kernel_zero_point is not None
    may_be_sparse = not (is_scaled or _sparse.is_sparse(x))
    right = kernel if _sparse.is_sparse(kernel) and may_be_sparse else as_array(name, kernel)
    (bias,) = as_arrays(name, bias)
    shapes.dense_shape(left.shape, right.shape, None if bias is None else bias.shape)
    scale = _per_block(name, "kernel_scale", kernel_scale, right.shape)
    zero_point = _per_block(name, "kernel_zero_point", kernel_zero_point, right.shape)
    operands = NarrowOperands(left, right, scale, zero_point, bias)
    types = read_dense_types(name, operands, preferred_element_type)
    precision = read_precision(name, precision)
    following = read_activation(name, activation)
    if _sparse.is_sparse(left) or _sparse.is_sparse(right):
        right = narrow.widened(operands, accumulator_type(types.operands)) if is_scaled else right
        return programs.sparse_dense(left, right, bias, types, precision, following)
    layer = Layer(Geometry(), right.shape[0], right.shape[1], precision=precision)
    return programs.any_dense(operands, ProductOptions(layer, types, following))


def _per_block(name: str, argument: str, given: Operand | None, kernel: Shape) -> Array | None:
    if given is None:
        return None
    values = as_array(name, given)
    return values.reshape(shapes.block_counts(name, argument, values.shape, kernel))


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
    activation: str | None = None,
) -> Array:
    """Convolution (cross-correlation) over 1, 2 or 3 spatial axes.

    `y[o] = bias + sum(x[o*stride + k*dilation - low] @ kernel[k] for k in window)`, where `low` is
    the padding at the start.

    Args:
      x: `(*batch, *spatial, in)`, or channels-first `(*batch, in, *spatial)`.
      kernel: `(*window, in/groups, out)`, or channels-first `(out, in/groups, *window)`.
      bias: `(out,)`.
      stride: the step between windows: an int, or one for each spatial axis.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, `"CAUSAL"`, an int, or for each axis an int or a
        `(low, high)` pair.
      dilation: the step between a window's entries: an int, or one for each spatial axis.
      groups: each of this many blocks of output channels reads its own block of input channels. As
        many as there are input channels make it depthwise.
      padding_mode: `"zeros"`, `"circular"`, `"reflect"` or `"replicate"`.
      layout: `"channels_last"` or `"channels_first"`.
      precision: as in `jax.lax.dot_general`. On a CPU, `"highest"` rules out Winograd's form for
        3×3 windows.
      preferred_element_type: the result's type, as in `jax.lax.dot_general`.
      activation: the name of an activation to apply to the result, other than `"glu"`.

    Returns:
      An array in `x`'s layout, with `out` channels.

    Raises:
      ShapeError: if the shapes and sizes do not fit together.
      ValueError: if a name, such as the padding's or the layout's, is unknown.

    Examples:
      >>> x, kernel = jnp.arange(1.0, 5.0).reshape(4, 1), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
      >>> print(jaxact.conv(x, kernel, padding="CAUSAL")[:, 0])
      [10. 21. 32. 43.]
    """
    x, kernel = as_array("conv", x), as_array("conv", kernel)
    (bias,) = as_arrays("conv", bias)
    channels_first = is_channels_first("conv", layout)
    mode = padding_modes.MODES[one_of("conv", "padding_mode", padding_mode, padding_modes.MODES)]
    layer = shapes.conv_layer(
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
    types = read_types("conv", [x, kernel, bias], preferred_element_type)
    layer = layer._replace(precision=read_conv_precision("conv", precision))
    options = ProductOptions(layer, types, read_activation("conv", activation))
    return programs.conv(x, kernel, Vectors(bias), options, mode)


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
    activation: str | None = None,
) -> Array:
    """The transpose of `conv` with the same kernel and arguments, plus `bias`.

    A spatial axis of size `n` gets the size
    `(n-1)*stride + dilation*(k-1) + 1 - low - high + output_padding`, or `n*stride` for `"SAME"`.

    Args:
      x: `(*batch, *spatial, in)`, or channels-first `(*batch, in, *spatial)`.
      kernel: `(*window, out/groups, in)`, or channels-first `(in, out/groups, *window)`.
      bias: `(out,)`.
      stride: that of the `conv` which is transposed.
      padding: that of the `conv` which is transposed, but not `"CAUSAL"`.
      output_padding: entries to add at the end of each spatial axis. It must be under the stride or
        the dilation, and does not go with `"SAME"`.
      dilation: that of the `conv` which is transposed.
      groups: that of the `conv` which is transposed.
      output_size: the result's spatial shape, in place of `output_padding`. It must be one that
        `conv` maps to `x`'s.
      layout: `"channels_last"` or `"channels_first"`.
      precision: as in `jax.lax.dot_general`.
      preferred_element_type: the result's type, as in `jax.lax.dot_general`.
      activation: the name of an activation to apply to the result, other than `"glu"`.

    Returns:
      An array in `x`'s layout, with `out` channels.

    Raises:
      ShapeError: if the shapes and sizes do not fit together.
      ValueError: if a name, such as the padding's or the layout's, is unknown.

    Examples:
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
    layer = shapes.conv_transpose_layer(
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
    types = read_types(name, [x, kernel, bias], preferred_element_type)
    layer = layer._replace(precision=read_conv_precision(name, precision))
    options = ProductOptions(layer, types, read_activation(name, activation))
    return programs.conv_transpose(x, kernel, Vectors(bias), options)
