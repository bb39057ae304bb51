"""Places sliding windows on an input, from padding, stride and dilation as a user gave them."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import jax

from jaxact.shapes._core.arguments import integer, is_sequence, one_of
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.geometry import Geometry, Pairs, window_extent
from jaxact.shapes._core.sizes import Dim, Shape, known_less

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["VALID", "SAME", "SAME_LOWER"] | int | Sequence[int | Sequence[int]]

PADDINGS = ("VALID", "SAME", "SAME_LOWER")


def spatial_rank(name: str, argument: str, sizes: object) -> int:
    """The number of spatial axes, from an argument whose length has to tell it."""
    if not is_sequence(sizes):
        raise TypeError(
            f"{name}: {argument} must have one entry per spatial axis, got {sizes!r}. A bare int "
            "does not say how many axes are spatial: for a 2×2 square, pass (2, 2)."
        )
    if not 1 <= len(sizes) <= 3:
        raise ShapeError(
            f"{name}: {argument} must have 1, 2 or 3 entries, got {sizes}. Give the spatial axes "
            "only, without batch or channels."
        )
    return len(sizes)


def per_axis(name: str, argument: str, value: object, rank: int, *, least: int = 1) -> Shape:
    """An int, or one int per spatial axis, as a tuple."""
    values = value if is_sequence(value) else [value] * rank
    if len(values) != rank:
        raise ShapeError(
            f"{name}: {argument} must be an int or have {rank} entries, one per spatial axis, "
            f"got {value}."
        )
    return tuple(integer(name, argument, entry, least=least) for entry in values)


def explicit_padding(name: str, padding: object, rank: int) -> Pairs:
    entries = padding if is_sequence(padding) else [padding] * rank
    pairs = [entry if is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ShapeError(
            f"{name}: padding must have an int or a (low, high) pair for each of {rank} spatial "
            f"axes, such as {[(1, 2)] * rank}, got {padding}."
        )
    sizes = [tuple(integer(name, "padding", size) for size in pair) for pair in pairs]
    if any(known_less(size, 0) for pair in sizes for size in pair):
        raise ShapeError(f"{name}: padding must not be negative, got {padding}. Slice x instead.")
    return tuple((low, high) for low, high in sizes)


def _named_padding(kind: str, size: Dim, extent: Dim, stride: Dim) -> tuple[Dim, Dim]:
    if kind == "VALID":
        return 0, 0
    if kind == "CAUSAL":
        return extent - 1, 0
    total = (-(-size // stride) - 1) * stride + extent - size
    total = jax.core.max_dim(total, 0)
    half = total // 2
    return (half, total - half) if kind == "SAME" else (total - half, half)


def place_windows(
    name: str,
    inputs: Shape,
    window: Shape,
    stride: PerAxis,
    padding: Padding | str,
    dilation: PerAxis,
    *,
    ceil_mode: bool = False,
    paddings: Sequence[str] = PADDINGS,
) -> Geometry:
    """The geometry of `window` sliding over `inputs`, from arguments as a user gave them."""
    rank = len(window)
    strides = per_axis(name, "stride", stride, rank)
    dilations = per_axis(name, "dilation", dilation, rank)
    extent = window_extent(window, dilations)
    if isinstance(padding, str):
        kind = one_of(name, "padding", padding, paddings)
        pairs = tuple(
            _named_padding(kind, *axis) for axis in zip(inputs, extent, strides, strict=True)
        )
    else:
        pairs = explicit_padding(name, padding, rank)

    outputs, taps = [], list(window)
    for axis, (size, step, (low, high)) in enumerate(zip(inputs, strides, pairs, strict=True)):
        room = size + low + high - extent[axis]
        # As any last window may in ceil mode, the only one may overhang by less than a stride.
        if known_less(room, 1 - step if ceil_mode else 0) and size != 0:
            raise ShapeError(
                f"{name}: the window {window} spans {extent} with dilation {dilations}, which is "
                f"larger than the input's spatial shape {inputs} with padding {pairs}. Pad more, "
                "or check the layout."
            )
        if known_less(room, 0):
            outputs.append(0 if size == 0 else 1)
            if size != 0:  # The taps in the overhang read nothing and are not counted.
                taps[axis] = (size + low + high - 1) // dilations[axis] + 1
            continue
        count = room // step + 1
        if ceil_mode:
            # One more window for what is left over, unless it would start past the input.
            within = jax.core.min_dim(-(-room // step), (size + low - 1) // step) + 1
            count = jax.core.max_dim(count, within)
        outputs.append(count)
    return Geometry(tuple(inputs), tuple(outputs), tuple(taps), strides, dilations, pairs)


def place_transposed(
    name: str,
    outputs: Shape,
    window: Shape,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    output_padding: PerAxis,
    output_size: PerAxis | None,
) -> Geometry:
    """The geometry of a convolution that makes `outputs`, which a transposed one starts from."""
    rank = len(window)
    strides = per_axis(name, "stride", stride, rank)
    dilations = per_axis(name, "dilation", dilation, rank)
    extra = per_axis(name, "output_padding", output_padding, rank, least=0)
    kind = one_of(name, "padding", padding, PADDINGS) if isinstance(padding, str) else None
    same = kind in ("SAME", "SAME_LOWER")
    if any(extra) and (same or output_size is not None):
        raise ShapeError(
            f"{name}: output_padding {extra} cannot be combined with "
            f"{'SAME padding' if same else 'output_size'}, which already fixes the size."
        )
    if any(e >= max(s, d) for e, s, d in zip(extra, strides, dilations, strict=True)):
        raise ShapeError(
            f"{name}: output_padding {extra} must be smaller than the stride {strides} or the "
            f"dilation {dilations}."
        )

    pairs = explicit_padding(name, 0 if kind else padding, rank)
    axes = zip(outputs, strides, window_extent(window, dilations), pairs, strict=True)
    least = tuple((n - 1) * s + (1 if same else k - sum(pair)) for n, s, k, pair in axes)
    most = tuple(size + s - 1 for size, s in zip(least, strides, strict=True))
    if output_size is not None:
        inputs = per_axis(name, "output_size", output_size, rank, least=0)
        if any(map(known_less, (*inputs, *most), (*least, *inputs))):
            raise ShapeError(
                f"{name}: output_size must lie between {least} and {most}, the sizes that conv "
                f"maps to {outputs}, got {inputs}."
            )
    else:
        sizes = most if same else (size + e for size, e in zip(least, extra, strict=True))
        inputs = tuple(0 if n == 0 else size for n, size in zip(outputs, sizes, strict=True))
    if any(n != 0 and known_less(size, 1) for n, size in zip(outputs, inputs, strict=True)):
        raise ShapeError(
            f"{name}: padding {pairs} leaves an output of spatial shape {inputs}. Padding is cut "
            "off a transposed convolution's output, so use less."
        )
    if same:
        pairs = place_windows(name, inputs, window, strides, padding, dilations).padding
    return Geometry(inputs, tuple(outputs), window, strides, dilations, pairs)
