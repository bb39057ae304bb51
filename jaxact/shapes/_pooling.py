"""Shape rules of pooling."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxact.shapes._core.arguments import checked_shape, flag
from jaxact.shapes._core.axes import Abstract, Axis, alike, rows, shared_axes, windowed_axes
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.layouts import Layout, is_channels_first, split_layout
from jaxact.shapes._core.operands import Shaped, expect, expect_kind
from jaxact.shapes._core.placement import Padding, PerAxis, per_axis, place_windows, spatial_rank
from jaxact.shapes._core.sizes import INT32_MAX, Dim, Shape, is_static, known_less


def pool_geometry(
    name: str,
    x: Shape,
    window: Sequence[int],
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    *,
    channels_first: bool,
) -> Geometry:
    """The geometry of a call to one of the pools."""
    sizes = per_axis(name, "window", window, spatial_rank(name, "window", window))
    spatial = split_layout(name, checked_shape(name, x), len(sizes), channels_first).spatial
    ceil_mode = flag(name, "ceil_mode", ceil_mode)
    stride = sizes if stride is None else stride
    return place_windows(name, spatial, sizes, stride, padding, dilation, ceil_mode=ceil_mode)


def pool_shape(
    x: Sequence[Dim],
    window: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
) -> Shape:
    """The shape of the result of `max_pool`, `avg_pool`, `sum_pool` or `lp_pool`.

    Args:
      x: the data's shape.
      window: as in `max_pool`.
      stride: as in `max_pool`.
      padding: as in `max_pool`.
      dilation: as in `max_pool`.
      ceil_mode: as in `max_pool`.
      layout: as in `max_pool`.

    Returns:
      The result's shape, as a tuple.

    Raises:
      ShapeError: if the sizes do not fit `x`.
      ValueError: if the padding's or the layout's name is unknown.
      TypeError: if `window` is a bare int.

    Examples:
      >>> jaxact.shapes.pool_shape((8, 112, 112, 64), (3, 3), stride=2, padding=1)
      (8, 56, 56, 64)
    """
    x, channels_first = tuple(x), is_channels_first("pool", layout)
    geometry = pool_geometry(
        "pool", x, window, stride, padding, dilation, ceil_mode, channels_first=channels_first
    )
    result = split_layout("pool", x, geometry.rank, channels_first)._replace(
        spatial=geometry.outputs
    )
    return checked_shape("pool", result.joined(channels_first))


def adaptive_geometry(
    name: str, x: Shape, output_size: Sequence[int | None], channels_first: bool
) -> Geometry:
    """The geometry that pools adaptively once every bin is as wide as the widest."""
    rank = spatial_rank(name, "output_size", output_size)
    spatial = split_layout(name, x, rank, channels_first).spatial
    wanted = [n if size is None else size for n, size in zip(spatial, output_size, strict=True)]
    outputs = per_axis(name, "output_size", wanted, rank, least=0)
    widths = tuple(_bin_width(name, n, bins) for n, bins in zip(spatial, outputs, strict=True))
    inputs = tuple(width * bins for width, bins in zip(widths, outputs, strict=True))
    return Geometry(
        inputs,
        outputs,
        window=widths,
        stride=widths,
        dilation=(1,) * rank,
        padding=((0, 0),) * rank,
    )


def _bin_width(name: str, size: Dim, bins: Dim) -> Dim:
    if size == 0 or bins == 0:
        return 1
    if size % bins == 0:
        return size // bins
    if not is_static(size, bins):
        raise ShapeError(f"{name}: output_size {bins} must divide the symbolic size {size}.")
    # A bin that starts `r / bins` into an entry spans `ceil((r + size) / bins)` of them.
    width = -(-(bins - math.gcd(size, bins) + size) // bins)
    if width * bins > INT32_MAX:
        raise ShapeError(
            f"{name}: int32 cannot index {bins} unequal bins over {size} entries. Choose an "
            "output_size that divides the size."
        )
    return width


def bin_edges(size: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each adaptive bin starts and stops."""
    edges = np.arange(bins + 1, dtype=np.int64) * size
    return edges[:-1] // bins, -(-edges[1:] // bins)


def index_type(name: str, spatial: Shape) -> np.dtype:
    """The type of a flat index into `spatial`: int32 wherever it is wide enough."""
    if not known_less(INT32_MAX, math.prod(spatial)):
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ShapeError(
            f"{name}: int32 cannot index the spatial shape {spatial}. Turn on jax_enable_x64."
        )
    return np.dtype(np.int64)


def unpooled_size(
    y: Shaped, indices: Shaped, output_size: Sequence[int], channels_first: bool
) -> Shape:
    """The spatial shape that `max_unpool` produces."""
    name = "max_unpool"
    rank = spatial_rank(name, "output_size", output_size)
    sizes = per_axis(name, "output_size", output_size, rank, least=0)
    index_type(name, split_layout(name, y.shape, rank, channels_first).spatial)
    index_type(name, sizes)
    expect(name, "indices", indices, y.shape)
    if not np.issubdtype(indices.dtype, np.integer):
        raise TypeError(f"{name}: indices must be integers, got {indices.dtype}.")
    return sizes


# The rules of the primitives, whose operands are channels-last.


def _resized(name: str, argument: str, x: Abstract, before: Shape, after: Shape) -> Abstract:
    batch = x.shape[: len(x.shape) - len(before) - 1]
    expect(name, argument, x, (*batch, *before, x.shape[-1]))
    return Abstract(windowed_axes(x.axes, after), x.dtype)


def _with_positions(name: str, argument: str, y: Abstract, positions: Abstract) -> Abstract:
    """`y`, which has an integer of `positions` for each of its entries."""
    expect_kind(name, np.integer, **{argument: positions})
    expect(name, argument, positions, y.shape)
    return Abstract(shared_axes(y.axes, positions.axes), y.dtype)


def images(*operands: Abstract, geometry: Geometry, **_: object) -> Sequence[Axis]:
    """The axes along which a pool may be split: all but the spatial ones."""
    return rows(*operands, axes=geometry.dimensions)


def pool(name: str, x: Abstract, *, geometry: Geometry, **_: object) -> Abstract:
    return _resized(name, "x", x, geometry.inputs, geometry.outputs)


def sum_gradient(name: str, dy: Abstract, *, geometry: Geometry, **_: object) -> Abstract:
    expect_kind(name, np.inexact, dy=dy)
    return _resized(name, "dy", dy, geometry.outputs, geometry.inputs)


def argmax(name: str, x: Abstract, *, geometry: Geometry) -> list[Abstract]:
    if known_less(INT32_MAX, geometry.taps):
        raise ShapeError(
            f"max_pool: int32 cannot number the entries of the window {geometry.window}, which "
            "derivatives and indices need. Pool in two steps."
        )
    y = pool(name, x, geometry=geometry)
    return [y, Abstract(y.axes, np.dtype(np.int32))]


def max_tangent(name: str, dx: Abstract, taps: Abstract, *, geometry: Geometry) -> Abstract:
    expect_kind(name, np.inexact, dx=dx)
    return _with_positions(name, "taps", pool(name, dx, geometry=geometry), taps)


def max_gradient(name: str, dy: Abstract, taps: Abstract, *, geometry: Geometry) -> Abstract:
    return sum_gradient(name, _with_positions(name, "taps", dy, taps), geometry=geometry)


def lp_tangent(
    name: str, dx: Abstract, x: Abstract, y: Abstract, *, geometry: Geometry, p: float
) -> Abstract:
    return alike(name, dx=pool(name, alike(name, dx=dx, x=x), geometry=geometry), y=y)


def lp_gradient(
    name: str, dy: Abstract, x: Abstract, y: Abstract, *, geometry: Geometry, p: float
) -> Abstract:
    return alike(name, dy=sum_gradient(name, alike(name, dy=dy, y=y), geometry=geometry), x=x)


def unpool(
    name: str, y: Abstract, indices: Abstract, *, pooled: Shape, unpooled: Shape
) -> Abstract:
    return _resized(name, "y", _with_positions(name, "indices", y, indices), pooled, unpooled)


def unpool_gradient(
    name: str, dy: Abstract, indices: Abstract, *, pooled: Shape, unpooled: Shape
) -> Abstract:
    expect_kind(name, np.inexact, dy=dy)
    return _with_positions(name, "indices", _resized(name, "dy", dy, unpooled, pooled), indices)


def bins(name: str, x: Abstract, *, sizes: Shape, geometry: Geometry) -> Abstract:
    return _resized(name, "x", x, sizes, geometry.inputs)


def bins_gradient(name: str, dy: Abstract, *, sizes: Shape, geometry: Geometry) -> Abstract:
    expect_kind(name, np.inexact, dy=dy)
    return _resized(name, "dy", dy, geometry.inputs, sizes)
