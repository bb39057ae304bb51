"""Where sliding windows lie on an input."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from jaxact.shapes._core.sizes import Dim, Shape, is_static

Pairs: TypeAlias = tuple[tuple[Dim, Dim], ...]


def window_extent(window: Shape, dilation: Shape) -> Shape:
    """How many inputs a dilated window spans."""
    return tuple(d * (k - 1) + 1 for k, d in zip(window, dilation, strict=True))


class WindowAxis(NamedTuple):
    """One spatial axis of a `Geometry`."""

    dimension: int  # Which axis it is, from the end of channels-last data.
    inputs: Dim
    outputs: Dim
    window: Dim
    stride: Dim
    dilation: Dim
    low: Dim
    high: Dim

    @property
    def useful_taps(self) -> slice:
        """Leaves out the taps at either end that only ever read padding, but keeps at least one."""
        if not is_static(*self):
            return slice(0, self.window)
        last = max(min(self.window - 1, (self.low + self.inputs - 1) // self.dilation), 0)
        reach = (self.outputs - 1) * self.stride
        first = max(-((reach - self.low) // self.dilation), 0)
        # Any later first tap would need negative padding.
        return slice(min(first, last, self.low // self.dilation), last + 1)

    def trimmed(self) -> "WindowAxis":
        """The axis with only its `useful_taps`, and no stride or dilation that places nothing."""
        if not is_static(*self):
            return self
        taps = self.useful_taps
        window, low = taps.stop - taps.start, self.low - taps.start * self.dilation
        high = max(self.high - (self.window - taps.stop) * self.dilation, 0)
        dilation = self.dilation if window > 1 else 1
        stride = self.stride
        if self.outputs <= 1:
            high = min(high, (window - 1) * dilation + 1)
            stride = min(stride, max(low + self.inputs + high, 1))
        return self._replace(window=window, stride=stride, dilation=dilation, low=low, high=high)


class Geometry(NamedTuple):
    """Where the windows lie; each field has one entry per spatial axis.

    Tap `k` of output `o` reads input `o * stride + k * dilation - low`. An operator and its
    gradients share one geometry, so `inputs` is what a transposed operator produces.
    """

    inputs: Shape = ()
    outputs: Shape = ()
    window: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()
    padding: Pairs = ()

    @classmethod
    def of_axes(cls, axes: Sequence[WindowAxis]) -> "Geometry":
        return cls(
            inputs=tuple(axis.inputs for axis in axes),
            outputs=tuple(axis.outputs for axis in axes),
            window=tuple(axis.window for axis in axes),
            stride=tuple(axis.stride for axis in axes),
            dilation=tuple(axis.dilation for axis in axes),
            padding=tuple((axis.low, axis.high) for axis in axes),
        )

    @property
    def rank(self) -> int:
        return len(self.window)

    @property
    def axes(self) -> list[WindowAxis]:
        return [
            WindowAxis(
                dimension=i - self.rank - 1,
                inputs=self.inputs[i],
                outputs=self.outputs[i],
                window=self.window[i],
                stride=self.stride[i],
                dilation=self.dilation[i],
                low=low,
                high=high,
            )
            for i, (low, high) in enumerate(self.padding)
        ]

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The spatial axes of channels-last data, from the end."""
        return tuple(range(-self.rank - 1, -1))

    @property
    def taps(self) -> Dim:
        return math.prod(self.window)

    @property
    def low(self) -> Shape:
        return tuple(low for low, _ in self.padding)

    @property
    def extent(self) -> Shape:
        return window_extent(self.window, self.dilation)

    @property
    def exact_padding(self) -> Pairs:
        """The padding that ends just where the last window does: negative if that is early."""
        return tuple(
            (axis.low, (axis.outputs - 1) * axis.stride + extent - axis.inputs - axis.low)
            for axis, extent in zip(self.axes, self.extent, strict=True)
        )

    @property
    def padded(self) -> Shape:
        """The sizes of the input with its padding."""
        return tuple(axis.low + axis.inputs + axis.high for axis in self.axes)

    @property
    def covered(self) -> Shape:
        """The sizes of the input with its `exact_padding`."""
        return tuple(n + sum(pair) for n, pair in zip(self.inputs, self.exact_padding, strict=True))

    @property
    def lax_padding(self) -> Pairs:
        """Padding under which lax, which rounds sizes down, makes `outputs` windows."""
        return tuple(
            (low, axis.high if (axis.high - high) // axis.stride == 0 else high)
            for axis, (low, high) in zip(self.axes, self.exact_padding, strict=True)
        )

    @property
    def is_tiling(self) -> bool:
        """Whether the windows cover the input exactly once, with no padding."""
        adjacent = self.stride == self.window == self.extent
        return adjacent and all(pair == (0, 0) for pair in self.exact_padding)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads just the input at its own position."""
        return self.taps == 1 and self.is_tiling

    @property
    def is_global(self) -> bool:
        return self.is_tiling and self.window == self.inputs

    def batch(self, shape: Shape) -> Shape:
        """The batch axes of a channels-last shape."""
        return tuple(shape[: len(shape) - self.rank - 1])

    def spatial(self, shape: Shape) -> Shape:
        """The spatial axes of a channels-last shape."""
        return tuple(shape[-self.rank - 1 : -1])

    def input_shape(self, shape: Shape) -> Shape:
        """A channels-last shape, with the spatial sizes `inputs`."""
        return (*self.batch(shape), *self.inputs, shape[-1])

    def output_shape(self, shape: Shape) -> Shape:
        """A channels-last shape, with the spatial sizes `outputs`."""
        return (*self.batch(shape), *self.outputs, shape[-1])

    def without_padding(self, padded: Shape) -> "Geometry":
        """The same windows, on data to which the padding has been added, of sizes `padded`."""
        return self._replace(inputs=padded, padding=((0, 0),) * self.rank)

    def mirrored(self) -> "Geometry":
        """With stride 1: for each input, a window on the outputs whose own windows hold it."""
        sides = zip(self.exact_padding, self.extent, strict=True)
        padding = tuple((extent - 1 - low, extent - 1 - high) for (low, high), extent in sides)
        return self._replace(inputs=self.outputs, outputs=self.inputs, padding=padding)

    def trimmed(self) -> "Geometry":
        """The same reads of the input, at a cost that does not grow with what reads nothing."""
        return Geometry.of_axes([axis.trimmed() for axis in self.axes])
