"""The traversals of sliding windows from which the windowed formulas are built.

Most take a step for each tap, on all windows at once. Where the windows are large and few, they
take a step for each window instead. A callback's `tap` is a row-major place in the window: a
number, or an array of them that broadcasts against the data's spatial axes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxact.lowering._core import loops
from jaxact.lowering._core.arrays import pad_spatial, slice_spatial, to_rank, update_spatial
from jaxact.lowering._core.loops import Carry, Index, Unroll
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.sizes import Shape, is_static


class Padded(NamedTuple):
    """An array, and the value that stands for it outside its bounds."""

    array: Array
    fill: ArrayLike


def inside(spatial: Shape, rank: int) -> Padded:
    """An operand of the given rank that is true within `spatial` and false in the padding."""
    return Padded(jnp.ones((*[1] * (rank - len(spatial) - 1), *spatial, 1), bool), False)


def as_data(tap: ArrayLike, rank: int) -> Array:
    """`tap` as int32 data of the given rank, with one channel."""
    return to_rank(jnp.asarray(tap, np.int32)[..., None], rank)


def tap_number(index: Sequence[Index], window: Shape) -> Index:
    tap: Index = 0
    for k, size in zip(index, window, strict=True):
        tap = tap * size + k
    return tap


def has_few_windows(geometry: Geometry, steps: Sequence[int], unroll: Unroll) -> bool:
    """Whether a loop over the windows is shorter than a long one over `steps`."""
    if not is_static(*geometry.outputs) or math.prod(steps) <= loops.MOST_UNROLLED:
        return False
    return math.prod(geometry.outputs) * unroll(steps) < math.prod(steps)


def fold_taps(
    step: Callable[..., Carry],
    init: Carry,
    inputs: Sequence[Padded],
    geometry: Geometry,
    unroll: Unroll,
    loop: Callable[..., Carry] = loops.fold,
) -> Carry:
    """Folds `step(carry, tap, *patches)` over the taps, one at a time.

    A patch holds, for each output, the entry of an input that this tap of its window reads.
    """
    padded = [pad_spatial(x.array, geometry.exact_padding, x.fill) for x in inputs]

    def one_tap(carry: Carry, index: list[Index]) -> Carry:
        starts = [k * d for k, d in zip(index, geometry.dilation, strict=True)]
        patches = (slice_spatial(x, starts, geometry.outputs, geometry.stride) for x in padded)
        return step(carry, tap_number(index, geometry.window), *patches)

    return loop(one_tap, init, geometry.window, unroll)


def map_windows(
    fn: Callable[..., Array],
    init: Array,
    inputs: Sequence[Padded],
    outputs: Sequence[Array],
    geometry: Geometry,
) -> Array:
    """`init`, with each window's pixel replaced by `fn(tap, *patches, *values)`.

    The patches are the window's entries of `inputs`, and the values its pixel of `outputs`.
    """
    padded = [pad_spatial(x.array, geometry.exact_padding, x.fill) for x in inputs]

    def one_window(result: Array, index: list[Index]) -> Array:
        return update_spatial(result, fn(*window_operands(index, padded, outputs, geometry)), index)

    return loops.fold(one_window, init, geometry.outputs, loops.rolled)


def sum_taps(
    term: Callable[..., Array],
    zeros: Array,
    inputs: Sequence[Padded],
    outputs: Sequence[Array],
    geometry: Geometry,
    unroll: Unroll,
) -> Array:
    """For each window, the sum of the elementwise `term(tap, *patches, *values)` over its taps.

    The patches are entries of `inputs`, and the values are the window's own of `outputs`.
    """

    def sum_window(*operands: Array) -> Array:
        return term(*operands).sum(geometry.dimensions, keepdims=True, promote_integers=False)

    def add_tap(total: Array, tap: Index, *patches: Array) -> Array:
        return total + term(tap, *patches, *outputs)

    if has_few_windows(geometry, geometry.window, unroll):
        return map_windows(sum_window, zeros, inputs, outputs, geometry)
    return fold_taps(add_tap, zeros, inputs, geometry, unroll, loops.accumulate)


def window_operands(
    index: Sequence[Index], padded: Sequence[Array], outputs: Sequence[Array], geometry: Geometry
) -> list[Array]:
    """One window's taps, its entries of the padded inputs, and its pixel of the outputs."""
    starts = [o * s for o, s in zip(index, geometry.stride, strict=True)]
    ones = (1,) * geometry.rank
    return [
        lax.iota(np.int32, geometry.taps).reshape(geometry.window),
        *(slice_spatial(x, starts, geometry.window, geometry.dilation) for x in padded),
        *(slice_spatial(y, index, ones, ones) for y in outputs),
    ]
