"""Shape rules of dense and convolution. A dense layer is a convolution with no spatial axes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jax import lax

from jaxact.shapes._core.arguments import checked_shape, integer
from jaxact.shapes._core.axes import Abstract, Axis, shared_axes, windowed_axes
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.layouts import ImageShape, Layout, is_channels_first, split_layout
from jaxact.shapes._core.operands import Arity, expect, expect_kind
from jaxact.shapes._core.placement import (
    PADDINGS,
    Padding,
    PerAxis,
    place_transposed,
    place_windows,
)
from jaxact.shapes._core.precision import Precision
from jaxact.shapes._core.sizes import Dim, Shape, is_empty

ConvPadding: TypeAlias = Padding | Literal["CAUSAL"]
# A product itself, or its gradient by the data or by the kernel.
Role: TypeAlias = Literal["forward", "data", "kernel"]


class Layer(NamedTuple):
    """What a product and its two gradients have in common. In and out are the product's."""

    geometry: Geometry
    in_channels: Dim
    out_channels: Dim
    groups: int = 1
    precision: Precision = lax.Precision.DEFAULT
    channels_first: bool = False  # Of the data.
    outputs_first: bool = False  # Of the kernel, which then has its window last.
    # The half-precision type that the caller both gives and gets. A GPU's products take and give
    # this type, even where a primitive has wider operands or results so that a CPU rounds once.
    half_type: np.dtype | None = None

    @property
    def channel_axis(self) -> int:
        return -self.geometry.rank - 1 if self.channels_first else -1

    @property
    def kernel_shape(self) -> Shape:
        window, inputs = self.geometry.window, self.in_channels // self.groups
        if self.outputs_first:
            return (self.out_channels, inputs, *window)
        return (*window, inputs, self.out_channels)

    @property
    def kernel_channels(self) -> tuple[int, int]:
        """The kernel's axes for the inputs and for the outputs."""
        return (1, 0) if self.outputs_first else (-2, -1)

    @property
    def is_matrix(self) -> bool:
        """Whether it multiplies each pixel by one matrix, as a dense layer does."""
        return self.groups == 1 and self.geometry.is_pointwise

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.in_channels == self.groups


class Link(NamedTuple):
    """One of several convolutions, of which each takes the result of the one before."""

    layer: Layer
    activation: Any
    operands: int  # So many of a kernel, a bias, a scale, a shift and a residual.

    @property
    def has_residual(self) -> bool:
        return self.operands == 5


def operands_by_link(
    operands: Sequence[Any], links: Sequence[Link]
) -> Iterator[tuple[Link, Sequence[Any]]]:
    for link in links:
        yield link, operands[: link.operands]
        operands = operands[link.operands :]


class NarrowOperands(NamedTuple):
    """Those of `x @ ((kernel - zero_point) * scale) + bias`, or anything that stands for them.

    A primitive gets the ones that are there, and the optional ones' names as its parameter `given`.
    """

    x: Any
    kernel: Any
    # These two are laid out like the kernel, and have a number for each of its equal blocks.
    scale: Any = None
    zero_point: Any = None
    bias: Any = None
    # The kernel is `stack[layer]`. If a form reads it there, XLA need not copy it out.
    stack: Any = None
    layer: Any = None

    @classmethod
    def of(cls, operands: Sequence[Any], given: Sequence[str]) -> "NarrowOperands":
        return cls(**dict(zip(("x", "kernel", *given), operands, strict=True)))

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None or self.zero_point is not None

    def given(self) -> tuple[str, ...]:
        return tuple(name for name in self._fields[2:] if getattr(self, name) is not None)

    def arrays(self) -> list[Any]:
        return [operand for operand in self if operand is not None]


class _KernelShape(NamedTuple):
    """A kernel's parts, whatever its layout. `conv` reads the inputs and writes the outputs."""

    window: Shape
    inputs_per_group: Dim
    outputs: Dim


def dense_shape(
    x: Sequence[Dim], kernel: Sequence[Dim], bias: Sequence[Dim] | None = None
) -> Shape:
    """The shape of `dense`'s result, from the shapes of its operands.

    Args:
      x: the data's shape.
      kernel: the kernel's shape.
      bias: the bias's shape, if there is one.

    Returns:
      The result's shape, as a tuple.

    Raises:
      ShapeError: if the shapes do not fit together.

    Examples:
      >>> jaxact.shapes.dense_shape((2**32, 1), (1, 8))
      (4294967296, 8)
    """
    x, kernel = checked_shape("dense", x), checked_shape("dense", kernel)
    if len(kernel) != 2:
        raise ShapeError(f"dense: kernel must have rank 2, as (in, out), got shape {kernel}.")
    if not x:
        raise ShapeError("dense: x must have rank 1 or more, as (..., in), got a scalar.")
    if x[-1] != kernel[0]:
        cure = " Is the kernel (out, in)? Pass kernel.T." if x[-1] == kernel[1] else ""
        raise ShapeError(
            f"dense: x has {x[-1]} features (last axis of {x}) but kernel {kernel} takes "
            f"{kernel[0]}.{cure}"
        )
    check_bias("dense", bias, kernel[1])
    return checked_shape("dense", (*x[:-1], kernel[1]))


def check_bias(name: str, bias: Sequence[Dim] | None, channels: Dim) -> None:
    if bias is not None and tuple(bias) != (channels,):
        raise ShapeError(
            f"{name}: bias must have shape {(channels,)}, one entry per output channel, got "
            f"{tuple(bias)}."
        )


def block_counts(name: str, argument: str, shape: Shape, kernel: Shape) -> Shape:
    """A scale's or a zero point's shape as `(blocks, out)`, where either may be 1."""
    blocks, out = (1, 1, *shape)[-2:]
    inputs, outputs = kernel
    if len(shape) > 2 or out not in (1, outputs):
        raise ShapeError(
            f"{name}: {argument} must be a number, ({outputs},) or (blocks, {outputs}) for kernel "
            f"{kernel}, got shape {shape}."
        )
    if blocks != inputs and (blocks == 0 or inputs % blocks != 0):
        raise ShapeError(
            f"{name}: the {blocks} blocks of {argument} {shape} do not divide the {inputs} inputs "
            f"of kernel {kernel}."
        )
    return blocks, out


def _split_kernel(kernel: Shape, channels_first: bool) -> _KernelShape:
    if channels_first:
        return _KernelShape(window=kernel[2:], inputs_per_group=kernel[1], outputs=kernel[0])
    return _KernelShape(window=kernel[:-2], inputs_per_group=kernel[-2], outputs=kernel[-1])


def _read_operands(
    name: str, x: Shape, kernel: Shape, *, groups: int, channels_first: bool, transposed: bool
) -> tuple[ImageShape, _KernelShape]:
    """Checks x against the kernel, and splits both."""
    x, kernel = checked_shape(name, x), checked_shape(name, kernel)
    groups = integer(name, "groups", groups, least=1)
    if not 3 <= len(kernel) <= 5:
        raise ShapeError(
            f"{name}: kernel must have rank 3, 4 or 5 (two channel axes and 1 to 3 spatial axes), "
            f"got shape {kernel}."
        )

    def channels_taken(channels_first: bool) -> Dim:
        parts = _split_kernel(kernel, channels_first)
        return parts.outputs if transposed else parts.inputs_per_group * groups

    parts, taken = _split_kernel(kernel, channels_first), channels_taken(channels_first)
    rank, per_group = len(parts.window), parts.inputs_per_group
    image = split_layout(name, x, rank, channels_first)
    if is_empty(parts.window):
        raise ShapeError(f"{name}: kernel {kernel} has an empty window {parts.window}.")

    cure = ""
    in_other_layout = split_layout(name, x, rank, not channels_first).channels
    if image.channels != taken and in_other_layout in (taken, channels_taken(not channels_first)):
        other = "last" if channels_first else "first"
        cure = f" Is x channels-{other}? Pass layout='channels_{other}'."
    for count, owner in ((image.channels, f"x {x}"), (parts.outputs, f"kernel {kernel}")):
        if count % groups != 0:
            raise ShapeError(
                f"{name}: groups={groups} does not divide the {count} channels of {owner}.{cure}"
            )
    if image.channels == taken:
        return image, parts

    if not cure and transposed and image.channels == per_group * groups:
        cure = " Swap the kernel's two channel axes."
    elif not cure and not transposed and per_group != 0 and image.channels % per_group == 0:
        cure = f" For a grouped convolution, pass groups={image.channels // per_group}."
    axis = f"axis {len(image.batch)}" if channels_first else "last axis"
    within = f" with groups={groups}" if groups > 1 else ""
    raise ShapeError(
        f"{name}: x has {image.channels} channels ({axis} of {x}) but kernel {kernel} takes "
        f"{taken}{within}.{cure}"
    )


def conv_layer(
    x: Shape,
    kernel: Shape,
    *,
    stride: PerAxis,
    padding: ConvPadding,
    dilation: PerAxis,
    groups: int,
    channels_first: bool,
) -> Layer:
    name, paddings = "conv", (*PADDINGS, "CAUSAL")
    image, parts = _read_operands(
        name, x, kernel, groups=groups, channels_first=channels_first, transposed=False
    )
    geometry = place_windows(
        name, image.spatial, parts.window, stride, padding, dilation, paddings=paddings
    )
    layer = Layer(geometry, parts.inputs_per_group * groups, parts.outputs, groups)
    return layer._replace(channels_first=channels_first, outputs_first=channels_first)


def conv_transpose_layer(
    x: Shape,
    kernel: Shape,
    *,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    output_padding: PerAxis,
    output_size: PerAxis | None,
    groups: int,
    channels_first: bool,
) -> Layer:
    name = "conv_transpose"
    image, parts = _read_operands(
        name, x, kernel, groups=groups, channels_first=channels_first, transposed=True
    )
    geometry = place_transposed(
        name, image.spatial, parts.window, stride, padding, dilation, output_padding, output_size
    )
    layer = Layer(geometry, parts.inputs_per_group * groups, parts.outputs, groups)
    return layer._replace(channels_first=channels_first, outputs_first=channels_first)


def conv_shape(
    x: Sequence[Dim],
    kernel: Sequence[Dim],
    *,
    stride: PerAxis = 1,
    padding: ConvPadding = "VALID",
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout = "channels_last",
) -> Shape:
    """The shape of `conv`'s result, from the shapes of its operands.

    Args:
      x: the data's shape.
      kernel: the kernel's shape.
      stride: as in `conv`.
      padding: as in `conv`.
      dilation: as in `conv`.
      groups: as in `conv`.
      layout: as in `conv`.

    Returns:
      The result's shape, as a tuple.

    Raises:
      ShapeError: if the shapes and sizes do not fit together.
      ValueError: if a name, such as the padding's or the layout's, is unknown.

    Examples:
      >>> jaxact.shapes.conv_shape((8, 224, 224, 3), (7, 7, 3, 64), stride=2, padding=3)
      (8, 112, 112, 64)
    """
    x, channels_first = tuple(x), is_channels_first("conv", layout)
    layer = conv_layer(
        x,
        tuple(kernel),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=integer("conv", "groups", groups),
        channels_first=channels_first,
    )
    result = ImageShape(layer.geometry.batch(x), layer.geometry.outputs, layer.out_channels)
    return checked_shape("conv", result.joined(channels_first))


# The rules of the primitives.


def _channels_last(x: Abstract, layer: Layer) -> Abstract:
    if not layer.channels_first or len(x.axes) <= layer.geometry.rank:
        return x
    axis = layer.channel_axis
    return x._replace(axes=(*x.axes[:axis], *x.axes[axis + 1 :], x.axes[axis]))


def _result(
    name: str,
    data: Abstract,
    spatial: Shape,
    written: Axis,
    vectors: Mapping[str, Abstract | None],
    layer: Layer,
) -> tuple[Axis, ...]:
    """A product's axes. With groups, its channels follow the data's: no group reads another."""
    if (vectors["scale"] is None) != (vectors["shift"] is None):
        raise ShapeError(f"{name}: a scale needs a shift.")
    given = {argument: vector for argument, vector in vectors.items() if vector is not None}
    for argument, vector in given.items():
        expect(name, argument, vector, (written.size,))
    *pixels, read = windowed_axes(data.axes, spatial)
    followed = [(read.resized(written.size),)] if layer.groups > 1 else []
    (channels,) = shared_axes(*followed, (written,), *(vector.axes for vector in given.values()))
    place = len(data.axes) + layer.channel_axis
    return (*pixels[:place], channels, *pixels[place:])


def _expect_x(name: str, x: Abstract, layer: Layer) -> None:
    geometry = layer.geometry
    expect(name, "x", x, (*geometry.batch(x.shape), *geometry.inputs, layer.in_channels))


def _expect_dy(name: str, dy: Abstract, batch: Shape, layer: Layer) -> None:
    expect(name, "dy", dy, (*batch, *layer.geometry.outputs, layer.out_channels))


def forward(
    name: str,
    x: Abstract,
    kernel: Abstract,
    bias: Abstract | None = None,
    scale: Abstract | None = None,
    shift: Abstract | None = None,
    residual: Abstract | None = None,
    *,
    layer: Layer,
    dtype: np.dtype,
    **_: object,
) -> Abstract:
    x, vectors = _channels_last(x, layer), {"bias": bias, "scale": scale, "shift": shift}
    _expect_x(name, x, layer)
    expect(name, "kernel", kernel, layer.kernel_shape)
    axes = _result(
        name, x, layer.geometry.outputs, kernel.axes[layer.kernel_channels[1]], vectors, layer
    )
    if residual is not None:
        expect(name, "residual", residual, Abstract(axes, dtype).shape)
        axes = shared_axes(axes, residual.axes)
    return Abstract(axes, dtype)


def linked(
    name: str, x: Abstract, *weights: Abstract, links: Sequence[Link], sums: bool
) -> list[Abstract]:
    """The last convolution's result and, with `sums`, the sums of each image's channels."""
    if len(weights) != (count := sum(link.operands for link in links)):
        raise ShapeError(f"{name}: expected {1 + count} operands, got {1 + len(weights)}.")
    for link, own in operands_by_link(weights, links):
        x = forward(name, x, *own, layer=link.layer, dtype=np.dtype(np.float32))
    batch = x.axes[: -links[-1].layer.geometry.rank - 1]
    return [x, x._replace(axes=(*batch, x.axes[-1]))][: 1 + sums]


def data_gradient(
    name: str,
    dy: Abstract,
    kernel: Abstract,
    bias: Abstract | None = None,
    scale: Abstract | None = None,
    shift: Abstract | None = None,
    *,
    layer: Layer,
    dtype: np.dtype,
    **_: object,
) -> Abstract:
    dy, vectors = _channels_last(dy, layer), {"bias": bias, "scale": scale, "shift": shift}
    expect_kind(name, np.number, dy=dy, kernel=kernel)  # conv_transpose may be of integers.
    _expect_dy(name, dy, layer.geometry.batch(dy.shape), layer)
    expect(name, "kernel", kernel, layer.kernel_shape)
    # With groups, the kernel's axis for the inputs spans only one of them.
    inputs, outputs = layer.kernel_channels
    written = kernel.axes[inputs if layer.groups == 1 else outputs].resized(layer.in_channels)
    return Abstract(_result(name, dy, layer.geometry.inputs, written, vectors, layer), dtype)


def kernel_gradient(
    name: str, x: Abstract, dy: Abstract, *, layer: Layer, dtype: np.dtype
) -> Abstract:
    x, dy = _channels_last(x, layer), _channels_last(dy, layer)
    expect_kind(name, np.inexact, x=x, dy=dy)
    _expect_x(name, x, layer)
    _expect_dy(name, dy, layer.geometry.batch(x.shape), layer)
    inputs = x.axes[-1].resized(layer.in_channels // layer.groups)
    window, outputs = map(Axis, layer.geometry.window), dy.axes[-1]
    axes = (outputs, inputs, *window) if layer.outputs_first else (*window, inputs, outputs)
    return Abstract(axes, dtype)


def narrow_dense(
    name: str, *arrays: Abstract, given: tuple[str, ...], transposed: bool, **params: Any
) -> Abstract:
    Arity(("x", "kernel", *given)).check(name, arrays)
    operands = NarrowOperands.of(arrays, given)
    shape = operands.kernel.shape
    for values in filter(None, (operands.scale, operands.zero_point)):
        pairs = zip(shape, values.shape, strict=False)
        if len(values.shape) != 2 or any(n != m and (m == 0 or n % m != 0) for n, m in pairs):
            raise ShapeError(f"{name}: {values.shape} is no number of blocks of kernel {shape}.")
    if operands.stack is not None:
        expect(
            name,
            "stack",
            operands.stack,
            (*operands.stack.shape[:1], *shape),
            operands.kernel.dtype,
        )
        expect(name, "layer", operands.layer, ())
    rule = data_gradient if transposed else forward
    return rule(name, operands.x, operands.kernel, operands.bias, **params)


def images(count: int, **_: object) -> tuple[int, ...]:
    """Which of a product's operands have batch axes: the data, and any residual."""
    return (0, 5) if count > 5 else (0,)


def examples(*operands: Abstract, layer: Layer, **_: object) -> Sequence[Axis]:
    """The axes along which a product or its data gradient may be split."""
    rank = len(layer.geometry.batch(operands[0].shape))
    return shared_axes(*(operands[i].axes[:rank] for i in images(len(operands))))


def summed_examples(x: Abstract, dy: Abstract, *, layer: Layer, **_: object) -> Sequence[Axis]:
    return shared_axes(examples(x, layer=layer), examples(dy, layer=layer))


def bias_gradient(name: str, dy: Abstract, *, dtype: np.dtype, axis: int = -1) -> Abstract:
    expect_kind(name, np.inexact, dy=dy)
    return Abstract((dy.axes[axis],), dtype)
