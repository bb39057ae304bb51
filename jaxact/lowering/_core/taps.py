"""Two loops over a window's taps, from which the windowed formulas are built.

Both take `unroll`, which gives the number of taps per iteration. Unrolled taps fuse into one pass,
but compile slowly and let XLA recompute the operand's producer for every tap; a loop is a fence.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxact.lowering._core.arrays import pad_spatial
from jaxact.shapes._core.geometry import Geometry, WindowAxis
from jaxact.shapes._core.sizes import Shape

# Beyond these, compiling the unrolled taps takes longer than a second or so.
_LONGEST_UNROLLED_ROW = 31
_MOST_UNROLLED_TAPS = 64

Carry = TypeVar("Carry")
# An int along an unrolled axis, and traced along one that the loop counts.
Index: TypeAlias = int | Array
# From the number of steps along each axis.
Unroll: TypeAlias = Callable[[Sequence[int]], int]


class Padded(NamedTuple):
    """An array, and the value that stands for it outside its bounds."""

    array: Array
    fill: ArrayLike


def inside(spatial: Shape, rank: int) -> Padded:
    """An operand of the given rank that is true within `spatial` and false in the padding."""
    return Padded(jnp.ones((*[1] * (rank - len(spatial) - 1), *spatial, 1), bool), False)


def rolled(counts: Sequence[int]) -> int:
    return 1


def by_rows(counts: Sequence[int]) -> int:
    """Unrolls one row of the window, and keeps the loop over the rows as a fence."""
    row = counts[-1]
    return row if row < math.prod(counts) and row <= _LONGEST_UNROLLED_ROW else 1


def unrolled(
    counts: Sequence[int], most: int = _MOST_UNROLLED_TAPS, otherwise: Unroll = by_rows
) -> int:
    """Unrolls a small window entirely."""
    return math.prod(counts) if math.prod(counts) <= most else otherwise(counts)


def _loop(
    step: Callable[[Carry, list[Index]], Carry], init: Carry, counts: Sequence[int], unroll: Unroll
) -> Carry:
    """Folds `step` over the multi-indices below `counts`."""
    taps = unroll(counts)
    looped = next(axis for axis in range(len(counts) + 1) if math.prod(counts[axis:]) <= taps)

    def iteration(outer: list[Index], carry: Carry) -> Carry:
        for inner in np.ndindex(*counts[looped:]):
            carry = step(carry, [*outer, *inner])
        return carry

    # Otherwise JAX's derivative of the loop would keep a copy of the data for each tap.
    @partial(jax.checkpoint, prevent_cse=False)
    def body(index: Array, carry: Carry) -> Carry:
        outer: list[Index] = []
        for count in reversed(counts[:looped]):
            outer.insert(0, lax.rem(index, jnp.asarray(count, index.dtype)))
            index = lax.div(index, jnp.asarray(count, index.dtype))
        return iteration(outer, carry)

    if not looped:
        return iteration([], init)
    return lax.fori_loop(0, math.prod(counts[:looped]), body, init)


def _slice(x: Array, starts: Sequence[Index], sizes: Shape, strides: Shape) -> Array:
    axes = range(x.ndim - len(starts) - 1, x.ndim - 1)
    for axis, start, size, stride in zip(axes, starts, sizes, strides, strict=True):
        span = (size - 1) * stride + 1
        if isinstance(start, Array):
            x = lax.dynamic_slice_in_dim(x, start, span, axis, allow_negative_indices=False)
            start = 0
        x = lax.slice_in_dim(x, start, start + span, stride, axis)
    return x


def fold_taps(
    step: Callable[..., Carry],
    init: Carry,
    inputs: Sequence[Padded],
    geometry: Geometry,
    unroll: Unroll,
) -> Carry:
    """Folds `step(carry, tap, *patches)` over the taps, numbered in row-major order.

    A patch holds, for each output, the entry of an input that this tap of its window reads.
    """
    padded = [pad_spatial(x.array, geometry.exact_padding, x.fill) for x in inputs]

    def one_tap(carry: Carry, index: list[Index]) -> Carry:
        tap: Index = 0
        for k, size in zip(index, geometry.window, strict=True):
            tap = tap * size + k
        starts = [k * d for k, d in zip(index, geometry.dilation, strict=True)]
        patches = (_slice(x, starts, geometry.outputs, geometry.stride) for x in padded)
        return step(carry, tap, *patches)

    return _loop(one_tap, init, geometry.window, unroll)


class _Shifts(NamedTuple):
    """Along one axis, how the windows lie on the blocks of the input."""

    blocks: int
    shifts: np.ndarray  # Those that occur, in rising order.
    taps: np.ndarray  # For each of those and each phase, the tap, or -1.


def _shifts(axis: WindowAxis) -> _Shifts:
    shift, phase = np.divmod(np.arange(axis.window) * axis.dilation, axis.stride)
    shifts, row = np.unique(shift, return_inverse=True)
    taps = np.full((len(shifts), axis.stride), -1, np.int32)
    taps[row, phase] = np.arange(axis.window)
    return _Shifts(-(-(axis.low + axis.inputs) // axis.stride), shifts.astype(np.int32), taps)


def gather_windows(
    term: Callable[..., Array],
    outputs: Sequence[Padded],
    geometry: Geometry,
    dtype: DTypeLike,
    unroll: Unroll,
) -> Array:
    """For each input, the sum of `term(tap, *values)` over the windows that contain it.

    `values` are such a window's entries of `outputs`, and `tap` is where in it the input lies. This
    transposes `fold_taps` without a scatter and without inserting zeros. Tap `k` of window `o`
    reads the padded position `o * stride + k * dilation`. With

        position = block * stride + phase    and    k * dilation = shift * stride + phase,

    that is `o = block - shift`. So each spatial axis is split into (block, phase), and one step of
    the loop moves `outputs` by one shift, under which each phase meets at most one tap.
    """
    rank, tables = geometry.rank, [_shifts(axis) for axis in geometry.axes]
    blocks = tuple(table.blocks for table in tables)
    padding = [
        (int(table.shifts[-1]), table.blocks - count)
        for table, count in zip(tables, geometry.outputs, strict=True)
    ]
    padded = [pad_spatial(y.array, padding, y.fill) for y in outputs]
    batch, channels = geometry.batch(padded[0].shape), padded[0].shape[-1]
    phase_axes = tuple(range(-2 * rank, -1, 2))

    def one_shift(total: Array, index: list[Index]) -> Array:
        tap: Array | np.ndarray = np.zeros((), np.int32)
        exists: Array | np.ndarray = np.ones((), bool)
        starts: list[Index] = []
        for axis, (i, table) in enumerate(zip(index, tables, strict=True)):
            along_phases = [-1 if a == 2 * axis + 1 else 1 for a in range(2 * rank + 1)]
            k = _look_up(table.taps, i).reshape(along_phases)
            tap, exists = tap * geometry.window[axis] + k, exists & (k >= 0)
            start = _look_up(table.shifts[-1] - table.shifts, i)
            starts.append(start if isinstance(start, Array) else int(start))
        values = [
            jnp.expand_dims(_slice(y, starts, blocks, (1,) * rank), phase_axes) for y in padded
        ]
        tap, exists = (jnp.expand_dims(a, range(len(batch))) for a in (jnp.maximum(tap, 0), exists))
        return total + jnp.where(exists, term(tap, *values), 0)

    pairs = list(zip(blocks, geometry.stride, strict=True))
    zeros = jnp.zeros((*batch, *(size for pair in pairs for size in pair), channels), dtype)
    total = _loop(one_shift, zeros, [len(table.shifts) for table in tables], unroll)
    total = total.reshape(*batch, *map(math.prod, pairs), channels)
    return _slice(total, geometry.low, geometry.inputs, (1,) * rank)


def _look_up(table: np.ndarray, index: Index) -> Array | np.ndarray:
    return jnp.asarray(table)[index] if isinstance(index, Array) else table[index]
