"""The transpose of `taps.sum_taps`, from which the windowed gradients are built."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxact.lowering._core import loops
from jaxact.lowering._core.arrays import add_spatial, pad_spatial, slice_spatial, to_rank
from jaxact.lowering._core.loops import Index, Unroll
from jaxact.lowering._core.taps import Padded, has_few_windows, window_operands
from jaxact.shapes._core.geometry import Geometry, WindowAxis
from jaxact.shapes._core.sizes import Dim, is_static

# A step for each window is slower by about this factor, for each entry that it touches.
_WINDOW_STEP_COST = 16


def sum_windows(
    term: Callable[..., Array],
    inputs: Sequence[Array],
    outputs: Sequence[Padded],
    geometry: Geometry,
    dtype: DTypeLike,
    unroll: Unroll,
) -> Array:
    """For each input, the sum of `term(tap, *entries, *values)` over the windows that contain it.

    The entries are the input's own of `inputs`, the values are such a window's of `outputs`, and
    `tap` is where in that window the input lies. It needs no scatter.
    """
    tables = [_shifts(axis) for axis in geometry.axes]
    counts = [len(table.shifts) for table in tables]
    if has_few_windows(geometry, counts, unroll) or _shifts_mostly_miss(geometry, counts):
        return _add_each_window(term, inputs, [y.array for y in outputs], geometry, dtype)
    return _add_each_shift(term, inputs, outputs, geometry, tables, dtype, unroll)


def _shifts_mostly_miss(geometry: Geometry, counts: Sequence[int]) -> bool:
    """Each shift touches every input, although a window as long as an axis leaves few on it."""
    if not is_static(*geometry.inputs) or math.prod(counts) <= loops.MOST_UNROLLED:
        return False
    by_windows = math.prod(geometry.outputs) * math.prod(geometry.extent)
    return _WINDOW_STEP_COST * by_windows < math.prod(counts) * math.prod(geometry.inputs)


def _add_each_window(
    term: Callable[..., Array],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    geometry: Geometry,
    dtype: DTypeLike,
) -> Array:
    padding, rank = geometry.exact_padding, geometry.rank
    padded = [pad_spatial(x, padding) for x in inputs]
    batch, channels = geometry.batch(outputs[0].shape), outputs[0].shape[-1]

    def add_window(total: Array, index: list[Index]) -> Array:
        terms = term(*window_operands(index, padded, outputs, geometry))
        terms = jnp.broadcast_to(terms, (*batch, *geometry.window, channels))
        terms = pad_spatial(terms, [(0, 0)] * rank, gaps=[d - 1 for d in geometry.dilation])
        starts = [o * s for o, s in zip(index, geometry.stride, strict=True)]
        return add_spatial(total, terms, starts)

    zeros = jnp.zeros((*batch, *geometry.covered, channels), dtype)
    total = loops.accumulate(add_window, zeros, geometry.outputs, loops.rolled)
    return pad_spatial(total, [(-low, -high) for low, high in padding])


class _Shifts(NamedTuple):
    """Along one axis, how the windows lie on the blocks of the input."""

    lead: Dim  # The padding before the first block.
    blocks: Dim
    shifts: np.ndarray  # Those that occur, in rising order.
    taps: np.ndarray  # For each of those and each phase, the tap, or -1.


def _shifts(axis: WindowAxis) -> _Shifts:
    # Blocks that start with the input also line up with its shards, but need a known padding.
    lead = 0 if is_static(axis.low) else axis.low
    offsets = np.arange(axis.window) * axis.dilation + (lead - axis.low)
    shift, phase = np.divmod(offsets, axis.stride)
    shifts, row = np.unique(shift, return_inverse=True)
    taps = np.full((len(shifts), axis.stride), -1, np.int32)
    taps[row, phase] = np.arange(axis.window)
    return _Shifts(lead, -(-(lead + axis.inputs) // axis.stride), shifts.astype(np.int32), taps)


def _add_each_shift(
    term: Callable[..., Array],
    inputs: Sequence[Array],
    outputs: Sequence[Padded],
    geometry: Geometry,
    tables: Sequence[_Shifts],
    dtype: DTypeLike,
    unroll: Unroll,
) -> Array:
    """Tap `k` of window `o` reads the position `o * stride + k * dilation - low`. With

        position = block * stride + phase    and    k * dilation - low = shift * stride + phase,

    that is `o = block - shift`. So each spatial axis is split into (block, phase), and one step of
    the loop moves `outputs` by one shift, under which each phase meets at most one tap. No zeros
    are inserted.
    """
    rank, blocks = geometry.rank, tuple(table.blocks for table in tables)
    pairs = list(zip(blocks, geometry.stride, strict=True))
    batch, channels = geometry.batch(outputs[0].array.shape), outputs[0].array.shape[-1]
    shape = (*batch, *(size for pair in pairs for size in pair), channels)
    whole_blocks = [
        (table.lead, -(table.lead + axis.inputs) % axis.stride)
        for table, axis in zip(tables, geometry.axes, strict=True)
    ]
    entries = [pad_spatial(x, whole_blocks).reshape(shape) for x in inputs]
    padding = [
        (int(table.shifts[-1]), table.blocks - int(table.shifts[0]) - count)
        for table, count in zip(tables, geometry.outputs, strict=True)
    ]
    padded = [pad_spatial(y.array, padding, y.fill) for y in outputs]
    phase_axes = tuple(range(-2 * rank, -1, 2))

    def add_shift(total: Array, index: list[Index]) -> Array:
        tap: Array | np.ndarray = np.zeros((), np.int32)
        exists: Array | np.ndarray = np.ones((), bool)
        starts: list[Index] = []
        for axis, (i, table) in enumerate(zip(index, tables, strict=True)):
            along_phases = [-1 if a == 2 * axis + 1 else 1 for a in range(2 * rank)]
            k = _look_up(table.taps, i).reshape(along_phases)
            tap, exists = tap * geometry.window[axis] + k, exists & (k >= 0)
            start = _look_up(table.shifts[-1] - table.shifts, i)
            starts.append(start if isinstance(start, Array) else int(start))
        values = [
            jnp.expand_dims(slice_spatial(y, starts, blocks, (1,) * rank), phase_axes)
            for y in padded
        ]
        terms = term(jnp.maximum(tap, 0), *entries, *values)
        return total + jnp.where(to_rank(exists[..., None], total.ndim), terms, 0)

    counts = [len(table.shifts) for table in tables]
    total = loops.accumulate(add_shift, jnp.zeros(shape, dtype), counts, unroll)
    total = total.reshape(*batch, *map(math.prod, pairs), channels)
    return slice_spatial(total, [table.lead for table in tables], geometry.inputs, (1,) * rank)


def _look_up(table: np.ndarray, index: Index) -> Array | np.ndarray:
    return jnp.asarray(table)[index] if isinstance(index, Array) else table[index]
