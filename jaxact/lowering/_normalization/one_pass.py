"""Moments in one pass over x, where the portable formula takes three.

The spread is not known before the end of the pass, so the squares are summed at three scales, one
of which neither overflows nor underflows. Nor is the mean, so summaries of ever larger parts of the
sample are merged by the rule of Chan, Golub and LeVeque, in which nothing cancels.

XLA's GPU compiler fuses nothing into a column reduction of more than two float32 arrays. It does
fuse into a `reduce_window`, so windows take x, and reductions only what the windows give.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import GPU, Candidate, Target
from jaxact.lowering._normalization.operands import Moments
from jaxact.lowering._normalization.portable import count_entries, prescale_for
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape, is_static

# A window is one thread's work. Long ones leave few summaries to write, but must not leave a GPU
# short of threads.
_SHORTEST_WINDOW, _LONGEST_WINDOW = 8, 256
_LEAST_THREADS = 2**16


class _Summary(NamedTuple):
    """Of some entries of x / 2, whose differences are finite. Their mean is `center + offset`."""

    entries: Array
    center: Array
    offset: Array
    squares: list[Array]  # The sum of the squared deviations, at each of `_scales`.


def _scales(dtype: np.dtype) -> list[float]:
    """In rising order. Where a sum of squares overflows at one, it is ample at the one before."""
    # A step of 2**90 in float32 takes the least number and the largest into range, with room for
    # 2**40 terms.
    step = 2.0 ** round(0.7 * jnp.finfo(dtype).maxexp)
    return [1 / step, 1, step]


def _best(squares: Sequence[Array]) -> tuple[Array, Array]:
    """The sum at the largest scale where it is finite, and the inverse of that scale."""
    first, *others = _scales(squares[0].dtype)
    total, unit = squares[0], jnp.full_like(squares[0], 1 / first)
    for larger, scale in zip(squares[1:], others, strict=True):
        fits = jnp.isfinite(larger)
        total, unit = jnp.where(fits, larger, total), jnp.where(fits, 1 / scale, unit)
    return total, unit


def _in_coordinates(
    center: Array, offset: Array, var: Array, unit: Array, least_spread: Array
) -> Moments:
    """The moments of a sample with the mean `center + offset` and the variance `var * unit**2`."""
    prescale = prescale_for(jnp.sqrt(var) * unit, center, least_spread)
    ratio = unit * prescale
    return Moments(prescale, center, offset * prescale, var * ratio * ratio)


def _absorb(a: _Summary, b: _Summary) -> _Summary:
    """The summary of both. The mean keeps its offset's digits if b is the smaller, or one entry.

    XLA's windows add one entry at a time. In any other order only those digits would be lost.
    """
    entries = a.entries + b.entries
    share = b.entries / jnp.maximum(entries, 1)
    gap = (b.center - a.center) + (b.offset - a.offset)
    step = a.offset + gap * share
    center, weight = a.center + step, a.entries * share
    parts = zip(a.squares, b.squares, (gap * scale for scale in _scales(gap.dtype)), strict=True)
    squares = [of_a + of_b + between * (between * weight) for of_a, of_b, between in parts]
    return _Summary(entries, center, step - (center - a.center), squares)


def _merge(a: _Summary, b: _Summary) -> _Summary:
    choose = partial(lax.select, a.entries >= b.entries)
    return _absorb(jax.tree.map(choose, a, b), jax.tree.map(choose, b, a))


def _wanted_window(shape: Shape) -> int:
    return min(max(math.prod(shape) // _LEAST_THREADS, _SHORTEST_WINDOW), _LONGEST_WINDOW)


def _window(shape: Shape, axes: Sequence[int]) -> list[int]:
    """It leaves out the last axis, so that neighbouring threads read neighbouring entries."""
    window, room = [1] * len(shape), _wanted_window(shape)
    for axis in sorted(set(axes) - {-1}, reverse=True):
        parts = -(-shape[axis] // room)
        window[axis] = -(-shape[axis] // parts)
        room //= window[axis]
    return window


def _runs(shape: Shape, axes: Sequence[int]) -> list[list[int]]:
    """`axes` in runs of adjacent ones, the longest first.

    To reduce several arrays along axes that are apart, XLA would give each result one thread.
    """
    by_kind = itertools.groupby(range(-len(shape), 0), key=lambda axis: axis in axes)
    runs = [list(run) for is_reduced, run in by_kind if is_reduced]
    return sorted(runs, key=lambda run: -math.prod(shape[axis] for axis in run))


def _summarize(x: Array, mask: Array | None, axes: Sequence[int]) -> _Summary:
    half = widen(x) / 2
    zeros = jnp.full_like(half, -0.0)  # Unlike 0, adding -0 takes no instruction.
    entries = jnp.ones_like(half)
    if mask is not None:
        entries, half = jnp.where(mask, entries, 0), jnp.where(mask, half, 0)
    parts = _Summary(entries, half, zeros, [zeros for _ in _scales(half.dtype)])
    nothing = jax.tree.map(lambda a: np.zeros((), a.dtype), parts)

    window = _window(x.shape, axes)
    padding = [(0, -size % length) for size, length in zip(x.shape, window, strict=True)]
    parts = lax.reduce_window(parts, nothing, _absorb, window, window, padding)
    for run in _runs(parts.center.shape, axes):
        parts = lax.reduce(parts, nothing, _merge, [x.ndim + axis for axis in run])
        parts = jax.tree.map(partial(jnp.expand_dims, axis=run), parts)
    return parts


def _moments(
    x: Array,
    least_spread: Array,
    mask: Array | None = None,
    *,
    axes: Sequence[int],
    centered: bool,
    **_: object,
) -> Moments:
    if centered:
        entries, center, offset, squares = _summarize(x, mask, axes)
        total, unit = _best(squares)
        total = jnp.where(jnp.isnan(offset), np.nan, total)  # An infinite entry may leave it inf.
        center, offset, unit = 2 * center, 2 * offset, 2 * unit
    else:
        x = widen(x)
        terms = (jnp.square(x * scale) for scale in _scales(x.dtype))
        total, unit = _best([term.sum(axes, keepdims=True, where=mask) for term in terms])
        entries = count_entries(x.shape, mask, axes, x.dtype)
        center = offset = jnp.zeros_like(total)
    return _in_coordinates(center, offset, total / jnp.maximum(entries, 1), unit, least_spread)


def _declines(target: Target, x: Shaped, *_: Shaped, centered: bool, **__: object) -> str | None:
    return "the windows need known sizes" if centered and not is_static(*x.shape) else None


def _loses(
    target: Target, x: Shaped, *_: Shaped, axes: Sequence[int], centered: bool, **__: object
) -> str | None:
    if centered and 4 * math.prod(_window(x.shape, axes)) <= _wanted_window(x.shape):
        return "the summaries of such short windows cost as much as a second pass"
    return None


MOMENTS = Candidate("one_pass", _moments, GPU, _declines, _loses)
