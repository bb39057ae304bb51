"""The public functions of pooling."""

import math
from collections.abc import Sequence

from jax import Array

from jaxact.primitives._core.arguments import Operand, as_array
from jaxact.primitives._pooling import operators, programs
from jaxact.primitives._pooling.programs import Pool
from jaxact.shapes import _pooling as shapes
from jaxact.shapes._core import limits
from jaxact.shapes._core.arguments import checked_shape, flag, real
from jaxact.shapes._core.layouts import Layout, is_channels_first, split_layout
from jaxact.shapes._core.placement import Padding, PerAxis


def max_pool(
    x: Operand,
    window: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
) -> Array:
    """The largest entry of each window.

    Padding never wins. The derivative goes to the first NaN if there is one, else to the first
    largest entry.

    Args:
      x: `(*batch, *spatial, C)`, or channels-first `(*batch, C, *spatial)`.
      window: a size for each of 1 to 3 spatial axes.
      stride: the step between windows: an int, or one for each spatial axis. It defaults to
        `window`.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an int, or for each axis an int or a
        `(low, high)` pair.
      dilation: the step between a window's entries: an int, or one for each spatial axis.
      ceil_mode: whether to add a last window for what is left over, which may be the only one.
      layout: `"channels_last"` or `"channels_first"`.

    Returns:
      An array in `x`'s layout, with one entry for each window and channel. Integers keep their
      type.

    Raises:
      ShapeError: if the sizes do not fit `x`.
      ValueError: if the padding's or the layout's name is unknown.
      TypeError: if `window` is a bare int, or `x` is complex.

    Examples:
      >>> print(jaxact.max_pool([[1], [5], [3], [2], [4]], (2,), ceil_mode=True)[:, 0])
      [5 3 4]
    """
    name = "max_pool"
    x = as_array(name, x)
    pool = _place(name, x, window, stride, padding, dilation, ceil_mode, layout)
    return programs.max_pool(x, pool)


def avg_pool(
    x: Operand,
    window: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window, `sum(x) / count`.

    Args:
      x: `(*batch, *spatial, C)`, or channels-first `(*batch, C, *spatial)`.
      window: a size for each of 1 to 3 spatial axes.
      stride: the step between windows: an int, or one for each spatial axis. It defaults to
        `window`.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an int, or for each axis an int or a
        `(low, high)` pair.
      dilation: the step between a window's entries: an int, or one for each spatial axis.
      ceil_mode: whether to add a last window for what is left over, which may be the only one.
      layout: `"channels_last"` or `"channels_first"`.
      count_include_pad: whether `count` includes the padding. It never includes the overhang that
        `ceil_mode` adds.

    Returns:
      An array in `x`'s layout, with one entry for each window and channel.

    Raises:
      ShapeError: if the sizes do not fit `x`.
      ValueError: if the padding's or the layout's name is unknown.
      TypeError: if `window` is a bare int.

    Examples:
      >>> print(jaxact.avg_pool([[2], [4], [6], [8], [10]], (3,), ceil_mode=True)[:, 0])
      [4. 9.]
    """
    name = "avg_pool"
    x = as_array(name, x)
    pool = _place(name, x, window, stride, padding, dilation, ceil_mode, layout)
    counted = pool.geometry
    if flag(name, "count_include_pad", count_include_pad):
        counted = pool.given.without_padding(checked_shape(name, pool.given.padded)).trimmed()
    return programs.sum_pool(x, pool, operators.avg_pool, counted)


def sum_pool(
    x: Operand,
    window: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
) -> Array:
    """The sum of each window.

    Args:
      x: `(*batch, *spatial, C)`, or channels-first `(*batch, C, *spatial)`.
      window: a size for each of 1 to 3 spatial axes.
      stride: the step between windows: an int, or one for each spatial axis. It defaults to
        `window`.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an int, or for each axis an int or a
        `(low, high)` pair.
      dilation: the step between a window's entries: an int, or one for each spatial axis.
      ceil_mode: whether to add a last window for what is left over, which may be the only one.
      layout: `"channels_last"` or `"channels_first"`.

    Returns:
      An array in `x`'s layout, with one entry for each window and channel.

    Raises:
      ShapeError: if the sizes do not fit `x`.
      ValueError: if the padding's or the layout's name is unknown.
      TypeError: if `window` is a bare int.

    Examples:
      >>> print(jaxact.sum_pool([[1], [2], [3], [4]], (2,), stride=1)[:, 0])
      [3. 5. 7.]
    """
    name = "sum_pool"
    x = as_array(name, x)
    pool = _place(name, x, window, stride, padding, dilation, ceil_mode, layout)
    return programs.sum_pool(x, pool, operators.sum_pool, None)


def lp_pool(
    x: Operand,
    window: Sequence[int],
    *,
    p: float = 2,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
) -> Array:
    """The norm of each window, `sum(|x|**p) ** (1/p)`.

    No power overflows before the root is taken, and zero entries have slope 0.

    Args:
      x: `(*batch, *spatial, C)`, or channels-first `(*batch, C, *spatial)`.
      window: a size for each of 1 to 3 spatial axes.
      p: a positive number, or infinity.
      stride: the step between windows: an int, or one for each spatial axis. It defaults to
        `window`.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an int, or for each axis an int or a
        `(low, high)` pair.
      dilation: the step between a window's entries: an int, or one for each spatial axis.
      ceil_mode: whether to add a last window for what is left over, which may be the only one.
      layout: `"channels_last"` or `"channels_first"`.

    Returns:
      An array in `x`'s layout, with one entry for each window and channel.

    Raises:
      ShapeError: if the sizes do not fit `x`.
      ValueError: if `p` is not positive, or a name is unknown.
      TypeError: if `window` is a bare int, or `x` is complex.

    Examples:
      >>> print(jaxact.lp_pool([[-3.0], [4.0]], (2,))[:, 0])
      [5.]
    """
    p = real("lp_pool", "p", p)
    if p <= 0:
        raise ValueError(f"lp_pool: p must be positive, got {p}.")
    name = "lp_pool"
    x = as_array(name, x)
    pool = _place(name, x, window, stride, padding, dilation, ceil_mode, layout)
    return programs.lp_pool(x, pool, p)


def max_pool_with_indices(
    x: Operand,
    window: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
) -> tuple[Array, Array]:
    """`max_pool`, and for each maximum its flat index into `x`'s spatial axes.

    Args:
      x: `(*batch, *spatial, C)`, or channels-first `(*batch, C, *spatial)`.
      window: a size for each of 1 to 3 spatial axes.
      stride: the step between windows: an int, or one for each spatial axis. It defaults to
        `window`.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an int, or for each axis an int or a
        `(low, high)` pair.
      dilation: the step between a window's entries: an int, or one for each spatial axis.
      ceil_mode: whether to add a last window for what is left over, which may be the only one.
      layout: `"channels_last"` or `"channels_first"`.

    Returns:
      The maxima and their indices. An index is an int32, or an int64 where that is needed and x64
      is on. A window that lies wholly in the padding has index -1.

    Raises:
      ShapeError: if the sizes do not fit `x`.
      ValueError: if the padding's or the layout's name is unknown.
      TypeError: if `window` is a bare int, or `x` is complex.

    Examples:
      >>> y, indices = jaxact.max_pool_with_indices([[1.0], [5.0], [3.0], [2.0]], (2,))
      >>> print(y[:, 0], indices[:, 0])
      [5. 3.] [1 2]
    """
    name = "max_pool_with_indices"
    x = as_array(name, x)
    pool = _place(name, x, window, stride, padding, dilation, ceil_mode, layout)
    return programs.max_pool_with_indices(x, pool)


def max_unpool(
    y: Operand, indices: Operand, output_size: Sequence[int], *, layout: Layout = "channels_last"
) -> Array:
    """Zeros of the spatial shape `output_size`, with each entry of `y` at its flat index.

    Of entries with the same index the last is kept, and an index out of range is dropped.

    Args:
      y: the maxima, as `max_pool_with_indices` returns them.
      indices: integers of `y`'s shape.
      output_size: the spatial shape before pooling.
      layout: `"channels_last"` or `"channels_first"`.

    Returns:
      An array with `y`'s batch and channels, and the spatial shape `output_size`.

    Raises:
      ShapeError: if `indices` or `output_size` does not fit `y`.
      ValueError: if the layout is unknown.
      TypeError: if `indices` are not integers.

    Examples:
      >>> print(jaxact.max_unpool([[5.0], [3.0]], [[1], [2]], (4,))[:, 0])
      [0. 5. 3. 0.]
    """
    y, indices = as_array("max_unpool", y), as_array("max_unpool", indices)
    channels_first = is_channels_first("max_unpool", layout)
    size = shapes.unpooled_size(y, indices, output_size, channels_first)
    return programs.max_unpool(y, indices, size, channels_first)


def adaptive_avg_pool(
    x: Operand, output_size: Sequence[int | None], *, layout: Layout = "channels_last"
) -> Array:
    """The means of `output_size` bins.

    Of `m` bins over `n` entries, bin `i` spans `floor(i*n/m)` to `ceil((i+1)*n/m)`.

    Args:
      x: `(*batch, *spatial, C)`, or channels-first `(*batch, C, *spatial)`.
      output_size: the number of bins along each spatial axis. An entry of None keeps that axis's
        size, and `(1, 1)` pools an image globally.
      layout: `"channels_last"` or `"channels_first"`.

    Returns:
      An array in `x`'s layout, with one entry for each bin and channel.

    Raises:
      ShapeError: if `output_size` does not fit `x`.
      ValueError: if the layout is unknown.
      TypeError: if `output_size` is a bare int.

    Examples:
      >>> print(jaxact.adaptive_avg_pool([[1.0], [3.0], [5.0]], (2,))[:, 0])
      [2. 4.]
    """
    name = "adaptive_avg_pool"
    x = as_array(name, x)
    return programs.adaptive_avg_pool(x, _place_bins(name, x, output_size, layout))


def adaptive_max_pool(
    x: Operand, output_size: Sequence[int | None], *, layout: Layout = "channels_last"
) -> Array:
    """The largest entries of the bins of `adaptive_avg_pool`, with `max_pool`'s derivative.

    Args:
      x: `(*batch, *spatial, C)`, or channels-first `(*batch, C, *spatial)`.
      output_size: the number of bins along each spatial axis. An entry of None keeps that axis's
        size, and `(1, 1)` pools an image globally.
      layout: `"channels_last"` or `"channels_first"`.

    Returns:
      An array in `x`'s layout, with one entry for each bin and channel.

    Raises:
      ShapeError: if `output_size` does not fit `x`.
      ValueError: if the layout is unknown.
      TypeError: if `output_size` is a bare int.

    Examples:
      >>> print(jaxact.adaptive_max_pool([[1.0], [3.0], [5.0]], (2,))[:, 0])
      [3. 5.]
    """
    name = "adaptive_max_pool"
    x = as_array(name, x)
    return programs.adaptive_max_pool(x, _place_bins(name, x, output_size, layout))


def _place(
    name: str,
    x: Array,
    window: Sequence[int],
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    layout: Layout,
) -> Pool:
    channels_first = is_channels_first(name, layout)
    given = shapes.pool_geometry(
        name, x.shape, window, stride, padding, dilation, ceil_mode, channels_first=channels_first
    )
    geometry = given.trimmed()
    limits.check_growth(name, geometry, math.prod(geometry.inputs), "window, padding and dilation")
    limits.check_reads(name, geometry)
    return Pool(name, geometry, given, channels_first)


def _place_bins(name: str, x: Array, output_size: Sequence[int | None], layout: Layout) -> Pool:
    channels_first = is_channels_first(name, layout)
    geometry = shapes.adaptive_geometry(name, x.shape, output_size, channels_first)
    spatial = split_layout(name, x.shape, geometry.rank, channels_first).spatial
    limits.check_growth(name, geometry, math.prod(spatial), "output_size")
    return Pool(name, geometry, geometry, channels_first)
