"""Small array helpers for the formulas."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.sizes import Dim, Shape


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`astype`, except that a weak type that is already right stays weak."""
    return x if x.dtype == dtype else x.astype(dtype)


def widen(x: Array) -> Array:
    """`x` in float32 if it is in half precision."""
    return x.astype(accumulator_type(x.dtype))


def to_rank(x: ArrayLike, rank: int) -> Array:
    """`x` with leading axes of size 1: formulas must hold under strict rank promotion."""
    return lax.broadcast_to_rank(jnp.asarray(x), rank)


def divide_by_parameter(x: Array, divisor: Array | float) -> Array:
    """`x / divisor`, whose slope by a tiny divisor does not overflow by squaring it."""
    if not isinstance(divisor, Array):
        return x / divisor
    fixed, finite = lax.stop_gradient(divisor), jnp.where(jnp.isfinite(divisor), divisor, 0)
    # A factor of 1 that moves with the divisor.
    return x / fixed / (1 + (finite - lax.stop_gradient(finite)) / fixed)


def sum_to_shape(x: Array, shape: Shape) -> Array:
    """The transpose of broadcasting from `shape` to x's shape."""
    full = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([i for i, size in enumerate(full) if size != x.shape[i]]).reshape(shape)


def pad_spatial(
    x: Array,
    padding: Sequence[tuple[Dim, Dim]],
    fill: ArrayLike = 0,
    gaps: Sequence[Dim] | None = None,
) -> Array:
    """Pads channels-last data at the ends of its spatial axes, and by `gaps` between entries."""
    gaps = [0] * len(padding) if gaps is None else gaps
    spatial = [(low, high, gap) for (low, high), gap in zip(padding, gaps, strict=True)]
    none = [(0, 0, 0)]
    return lax.pad(
        x, jnp.asarray(fill, x.dtype), none * (x.ndim - len(padding) - 1) + spatial + none
    )


def slice_spatial(x: Array, starts: Sequence[int | Array], sizes: Shape, strides: Shape) -> Array:
    """`sizes` entries of each spatial axis, `strides` apart, from a start that may be traced."""
    offsets: list[int | Array] = [0] * x.ndim
    spans, firsts, stops, steps = list(x.shape), [0] * x.ndim, list(x.shape), [1] * x.ndim
    axes = range(x.ndim - len(starts) - 1, x.ndim - 1)
    for axis, start, size, stride in zip(axes, starts, sizes, strides, strict=True):
        span = (size - 1) * stride + 1
        if isinstance(start, Array):
            offsets[axis], spans[axis], start = start, span, 0
        firsts[axis], stops[axis], steps[axis] = start, start + span, stride
    if any(isinstance(offset, Array) for offset in offsets):
        x = lax.dynamic_slice(x, _of_one_type(offsets), spans, allow_negative_indices=False)
    return lax.slice(x, firsts, stops, steps)


def update_spatial(x: Array, part: Array, starts: Sequence[int | Array]) -> Array:
    """`x`, with `part` written at `starts` along the spatial axes."""
    indices = [*[0] * (x.ndim - len(starts) - 1), *starts, 0]
    return lax.dynamic_update_slice(x, part, _of_one_type(indices), allow_negative_indices=False)


def _of_one_type(indices: Sequence[int | Array]) -> list[Array]:
    dtype = jnp.result_type(*indices)
    return [jnp.asarray(index, dtype) for index in indices]


def add_spatial(x: Array, part: Array, starts: Sequence[int | Array]) -> Array:
    """`x`, with `part` added at `starts` along the spatial axes."""
    sizes, full = (a.shape[-len(starts) - 1 : -1] for a in (part, x))
    if any(isinstance(start, Array) for start in starts):
        return update_spatial(x, slice_spatial(x, starts, sizes, (1,) * len(sizes)) + part, starts)
    sides = zip(starts, sizes, full, strict=True)
    return x + pad_spatial(part, [(start, n - size - start) for start, size, n in sides])


def power_of_two_above(x: Array) -> Array:
    """The least power of two above `x >= 0`, clamped so that it and its inverse are normal."""
    info = jnp.finfo(x.dtype)
    bits = jnp.dtype(f"int{info.bits}")
    exponent = lax.bitcast_convert_type(jnp.abs(x), bits) >> info.nmant
    exponent = jnp.clip(exponent + 1, 1, 2 * info.maxexp - 3)
    return lax.bitcast_convert_type(exponent << info.nmant, x.dtype)
