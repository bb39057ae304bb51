"""Pooling and its derivatives. Gradients are gathers, so they repeat bit for bit."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import pad_spatial, widen
from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._core.loops import LONGEST_RUN, Index, Unroll, rolled
from jaxact.lowering._core.taps import (
    Padded,
    as_data,
    fold_taps,
    has_few_windows,
    inside,
    map_windows,
    sum_taps,
)
from jaxact.lowering._core.transposed import sum_windows
from jaxact.lowering._pooling.divisors import divide
from jaxact.shapes._core.dtypes import accumulator_type, is_float8
from jaxact.shapes._core.geometry import Geometry, WindowAxis
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape, is_empty, is_static

# Scaled down by this, the sum of any window is finite.
SHRINK = 2.0**-64

# A whole power up to this is computed by multiplying.
_LARGEST_PRODUCT = 2**10

_Entry = TypeVar("_Entry")


def _lowest(dtype: np.dtype) -> float:
    return jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf


def reduce_windows(
    x: Array, identity: float, combine: Callable[[Array, Array], Array], geometry: Geometry
) -> Array:
    def full(values: tuple[_Entry, ...], neutral: _Entry) -> tuple[_Entry, ...]:
        return (*[neutral] * len(geometry.batch(x.shape)), *values, neutral)

    if all(size == 1 for size in geometry.outputs) and max(geometry.dilation) > 1:
        # If x is one entry with padding, XLA takes it for the result even where the taps miss it.
        padded = pad_spatial(x, geometry.exact_padding, identity)
        taps = lax.slice(padded, (0,) * x.ndim, padded.shape, full(geometry.dilation, 1))
        spatial = [x.ndim + dimension for dimension in geometry.dimensions]
        y = lax.reduce(taps, np.array(identity, x.dtype), combine, spatial)
        return y.reshape(geometry.output_shape(x.shape))
    return lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        combine,
        full(geometry.window, 1),
        full(geometry.stride, 1),
        full(geometry.lax_padding, (0, 0)),
        window_dilation=full(geometry.dilation, 1),
    )


def _tiles(shape: Shape, geometry: Geometry) -> tuple[Shape, tuple[int, ...]]:
    """A shape with each spatial axis split into (window, tap), and its tap axes."""
    split = [size for pair in zip(geometry.outputs, geometry.window, strict=True) for size in pair]
    return (*geometry.batch(shape), *split, shape[-1]), tuple(range(-2 * geometry.rank, -1, 2))


def window_sums(x: Array, geometry: Geometry) -> Array:
    if geometry.is_tiling:
        # A plain reduction is summed as a tree, so that large windows stay accurate.
        shape, axes = _tiles(x.shape, geometry)
        return x.reshape(shape).sum(axes)
    if geometry.taps <= LONGEST_RUN:
        return reduce_windows(x, 0, lax.add, geometry)
    for axis in geometry.axes:
        x = _sums_along(x, axis, geometry.spatial(x.shape))
    return x


def _sums_along(x: Array, axis: WindowAxis, sizes: Shape) -> Array:
    """One axis's share of a large window's sum. XLA would add all of its taps in one run."""
    axes = [WindowAxis(i, n, n, 1, 1, 1, 0, 0) for i, n in enumerate(sizes, -len(sizes) - 1)]
    axes[axis.dimension + 1] = axis
    geometry = Geometry.of_axes(axes)
    if axis.window <= LONGEST_RUN:
        return reduce_windows(x, 0, lax.add, geometry)
    zeros = jnp.zeros(geometry.output_shape(x.shape), x.dtype)
    return sum_taps(lambda _, value: value, zeros, [Padded(x, 0)], [], geometry, rolled)


def plain_sum(x: Array, geometry: Geometry, counted: Geometry | None) -> Array:
    return divide(window_sums(widen(x), geometry), counted)


def is_rescued(x: Shaped) -> bool:
    """Whether a sum that overflows is taken again. One of float16 cannot, in float32."""
    return x.dtype != np.float16 and not jnp.issubdtype(x.dtype, jnp.complexfloating)


def declines_unrescued(target: Target, x: Shaped, **_: object) -> str | None:
    return None if is_rescued(x) else f"a sum of {x.dtype} is taken only once"


def rescue_overflow(x: Array, y: Array, geometry: Geometry, counted: Geometry | None) -> Array:
    """`y`, the `plain_sum` of x, with each entry that is not finite taken again, scaled down."""
    return jnp.where(
        jnp.isfinite(y), y, plain_sum(widen(x) * SHRINK, geometry, counted) * (1 / SHRINK)
    )


def sum_pool(x: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    y = plain_sum(x, geometry, counted)
    return (rescue_overflow(x, y, geometry, counted) if is_rescued(x) else y).astype(x.dtype)


def sum_pool_gradient(
    dy: Array, *, geometry: Geometry, counted: Geometry | None, unroll: Unroll = rolled
) -> Array:
    shape = geometry.input_shape(dy.shape)
    if is_empty(dy.shape):
        return jnp.zeros(shape, dy.dtype)
    share = divide(widen(dy), counted)
    if geometry.is_tiling:
        tiles, axes = _tiles(shape, geometry)
        return jnp.broadcast_to(jnp.expand_dims(share.astype(dy.dtype), axes), tiles).reshape(shape)
    dx = sum_windows(lambda _, v: v, [], [Padded(share, 0)], geometry, share.dtype, unroll)
    return dx.astype(dy.dtype)


def max_pool(x: Array, *, geometry: Geometry) -> Array:
    if geometry.is_global and not is_static(*geometry.window):
        return argmax(x, geometry=geometry)[0]
    if is_float8(x.dtype):  # It may have no -inf to start from.
        return max_pool(widen(x), geometry=geometry).astype(x.dtype)
    return reduce_windows(x, _lowest(x.dtype), lax.max, geometry)


def flatten_space(x: Array, rank: int) -> Array:
    *batch, channels = *x.shape[: -rank - 1], x.shape[-1]
    return x.reshape(*batch, math.prod(x.shape[-rank - 1 : -1]), channels)


def argmax(x: Array, *, geometry: Geometry, unroll: Unroll = rolled) -> tuple[Array, Array]:
    """Each window's maximum and its tap: the first NaN, else the first largest, or -1 if empty."""
    if is_float8(x.dtype):
        y, taps = argmax(widen(x), geometry=geometry, unroll=unroll)
        return y.astype(x.dtype), taps
    shape = geometry.output_shape(x.shape)
    if geometry.is_global:
        flat = flatten_space(x, geometry.rank)
        taps = lax.argmax(flat, flat.ndim - 2, np.int32).reshape(shape)
        return max_pool_tangent(x, taps, geometry=geometry), taps
    operands = [Padded(x, 0), inside(geometry.inputs, x.ndim)]
    nowhere = jnp.full(shape, -1, np.int32)

    def first_largest(tap: Array, value: Array, is_inside: Array, largest: Array) -> Array:
        wins = is_inside & ((value == largest) | (value != value))
        first = jnp.where(wins, as_data(tap, x.ndim), geometry.taps)
        first = first.min(geometry.dimensions, keepdims=True)
        return jnp.where(first < geometry.taps, first, -1)

    if has_few_windows(geometry, geometry.window, unroll):
        y = max_pool(x, geometry=geometry)
        return y, map_windows(first_largest, nowhere, operands, [y], geometry)

    def compare(
        best: tuple[Array, Array], tap: Index, value: Array, is_inside: Array
    ) -> tuple[Array, Array]:
        largest, winner = best
        wins = is_inside & ((winner < 0) | (~(value <= largest) & (largest == largest)))
        return jnp.where(wins, value, largest), jnp.where(wins, jnp.int32(tap), winner)

    init = jnp.full(shape, _lowest(x.dtype), x.dtype), nowhere
    return fold_taps(compare, init, operands, geometry, unroll)


def max_pool_tangent(
    dx: Array, taps: Array, *, geometry: Geometry, unroll: Unroll = rolled
) -> Array:
    if geometry.is_global:
        flat, winners = (flatten_space(a, geometry.rank) for a in (dx, taps))
        return jnp.take_along_axis(flat, winners, -2, mode="promise_in_bounds").reshape(taps.shape)

    def term(tap: Index, value: Array, winner: Array) -> Array:
        return jnp.where(winner == as_data(tap, dx.ndim), value, 0)

    zeros = jnp.zeros(taps.shape, dx.dtype)
    return sum_taps(term, zeros, [Padded(dx, 0)], [taps], geometry, unroll)


def max_pool_gradient(
    dy: Array, taps: Array, *, geometry: Geometry, unroll: Unroll = rolled
) -> Array:
    if is_empty(dy.shape):
        return jnp.zeros(geometry.input_shape(dy.shape), dy.dtype)
    if geometry.is_global:
        tap = lax.iota(np.int32, geometry.taps).reshape(geometry.window)
        return jnp.where(taps == as_data(tap, dy.ndim), dy, 0)

    def term(tap: Array, value: Array, winner: Array) -> Array:
        return jnp.where(winner == as_data(tap, winner.ndim), widen(value), 0)

    operands = [Padded(dy, 0), Padded(taps, -1)]
    dx = sum_windows(term, [], operands, geometry, accumulator_type(dy.dtype), unroll)
    return dx.astype(dy.dtype)


def lp_pool(x: Array, *, geometry: Geometry, p: float, unroll: Unroll = rolled) -> Array:
    wide = widen(x)
    # Relative to the window's largest entry, no power overflows or underflows before its root.
    scale = max_pool(jnp.abs(wide), geometry=geometry)
    scale = jnp.where((scale > 0) & (scale < np.inf), scale, 1)

    def term(_: Index, value: Array, scale: Array) -> Array:
        return abs_power(value / scale, p)

    total = sum_taps(term, jnp.zeros_like(scale), [Padded(wide, 0)], [scale], geometry, unroll)
    return (scale * abs_power(total, 1 / p)).astype(x.dtype)


def _lp_slope(x: Array, y: Array, p: float) -> Array:
    """The derivative of a norm `y` by its entry `x`; 0 at a zero entry."""
    ratio = x / jnp.where(y == 0, 1, y)
    # The gradient also pairs entries with windows that they are not in, and drops those terms.
    ratio = jnp.where(jnp.abs(ratio) > 1, jnp.sign(ratio), ratio)
    if _is_multiplied_out(p) and p % 2 == 0:
        return lax.integer_pow(ratio, int(p) - 1)
    return jnp.sign(ratio) * abs_power(ratio, p - 1)


def lp_pool_tangent(
    dx: Array, x: Array, y: Array, *, geometry: Geometry, p: float, unroll: Unroll = rolled
) -> Array:
    def term(_: Index, change: Array, value: Array, norm: Array) -> Array:
        return widen(change) * _lp_slope(widen(value), widen(norm), p)

    zeros, inputs = jnp.zeros_like(widen(y)), [Padded(dx, 0), Padded(x, 0)]
    return sum_taps(term, zeros, inputs, [y], geometry, unroll).astype(y.dtype)


def lp_pool_gradient(
    dy: Array, x: Array, y: Array, *, geometry: Geometry, p: float, unroll: Unroll = rolled
) -> Array:
    if is_empty(dy.shape):
        return jnp.zeros_like(x)

    def term(_: Array, value: Array, cotangent: Array, norm: Array, is_inside: Array) -> Array:
        return jnp.where(is_inside, widen(cotangent) * _lp_slope(value, widen(norm), p), 0)

    wide, outputs = widen(x), [Padded(dy, 0), Padded(y, 1), inside(geometry.outputs, dy.ndim)]
    return sum_windows(term, [wide], outputs, geometry, wide.dtype, unroll).astype(x.dtype)


def _is_multiplied_out(p: float) -> bool:
    return p.is_integer() and p <= _LARGEST_PRODUCT


def abs_power(x: Array, p: float) -> Array:
    if _is_multiplied_out(p) and p % 2 == 0:
        return lax.integer_pow(x, int(p))
    size = jnp.where(x == 0, 1.0, jnp.abs(x))
    power = size ** int(p) if _is_multiplied_out(p) else jnp.sqrt(size) if p == 0.5 else size**p
    return jnp.where(x == 0, 0.0, power)
