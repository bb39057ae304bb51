"""The portable formulas that only move entries: adaptive bins, and unpooling."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._pooling.portable import flatten_space
from jaxact.shapes._core.geometry import Geometry, WindowAxis
from jaxact.shapes._core.sizes import Shape, is_empty
from jaxact.shapes._pooling import bin_edges


def _bin_positions(size: int, axis: WindowAxis) -> np.ndarray:
    """The inputs of each bin in turn; a narrow bin repeats its last one."""
    starts, stops = bin_edges(size, axis.outputs)
    return np.minimum(starts[:, None] + np.arange(axis.window), stops[:, None] - 1).ravel()


def _take_positions(x: Array, positions: np.ndarray, axis: int) -> Array:
    """`jnp.take`, with zeros past the end, that needs no int64 when another axis is long."""
    axis += x.ndim
    others = (*range(axis), *range(axis + positions.ndim, x.ndim + positions.ndim - 1))
    numbers = lax.GatherDimensionNumbers(others, (axis,), (axis,))
    sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    indices = np.minimum(positions, x.shape[axis] - 1).astype(np.int32)[..., None]
    taken = lax.gather(x, indices, numbers, sizes, mode="promise_in_bounds")
    if positions.max() < x.shape[axis]:
        return taken
    return jnp.where(np.expand_dims(positions < x.shape[axis], others), taken, 0)


def adaptive_bins(x: Array, *, sizes: Shape, geometry: Geometry) -> Array:
    """`x` rearranged so that the adaptive bins are equally wide and do not overlap."""
    for axis, size in zip(geometry.axes, sizes, strict=True):
        if size != axis.inputs:
            x = _take_positions(x, _bin_positions(size, axis), axis.dimension)
    return x


def adaptive_bins_gradient(dy: Array, *, sizes: Shape, geometry: Geometry) -> Array:
    dx = widen(dy)
    for axis, size in zip(geometry.axes, sizes, strict=True):
        if size != axis.inputs:
            positions = _bin_positions(size, axis)
            order = np.argsort(positions, kind="stable")
            copy = np.arange(order.size) - np.searchsorted(positions[order], positions[order])
            copies = np.full((size, copy.max() + 1), order.size)
            copies[positions[order], copy] = order
            dx = _take_positions(dx, copies, axis.dimension).sum(axis.dimension)
    return dx.astype(dy.dtype)


def _last_writers(indices: Array, size: int) -> Array:
    """For each of `size` places along axis -2, the last entry whose index names it, or -1."""
    axis = indices.ndim - 2
    entries = lax.broadcasted_iota(jnp.result_type(int), indices.shape, axis)
    others = tuple(a for a in range(indices.ndim) if a != axis)
    numbers = lax.ScatterDimensionNumbers((), (axis,), (axis,), others, others)
    nobody = jnp.full((*indices.shape[:-2], size, indices.shape[-1]), -1, entries.dtype)
    return lax.scatter_max(nobody, indices[..., None], entries, numbers, mode="drop")


def _take(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, axis=-2, mode="clip")


def unpool(y: Array, indices: Array, *, pooled: Shape, unpooled: Shape) -> Array:
    shape = (*y.shape[: -len(pooled) - 1], *unpooled, y.shape[-1])
    if is_empty(y.shape):
        return jnp.zeros(shape, y.dtype)
    writers = _last_writers(flatten_space(indices, len(pooled)), math.prod(unpooled))
    return jnp.where(writers >= 0, _take(flatten_space(y, len(pooled)), writers), 0).reshape(shape)


def unpool_gradient(dx: Array, indices: Array, *, pooled: Shape, unpooled: Shape) -> Array:
    if is_empty(dx.shape):
        return jnp.zeros(indices.shape, dx.dtype)
    flat = flatten_space(indices, len(pooled))
    writers = _take(_last_writers(flat, math.prod(unpooled)), flat)
    wrote = writers == lax.broadcasted_iota(writers.dtype, flat.shape, flat.ndim - 2)
    return jnp.where(wrote, _take(flatten_space(dx, len(pooled)), flat), 0).reshape(indices.shape)
