"""Each pool as a jitted arrangement of the primitives, for checked arguments."""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._native.planes import fills_vectors
from jaxact.primitives._core.arguments import as_float
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.derivatives import rounded_once
from jaxact.primitives._core.operator import Operator
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced
from jaxact.primitives._layout.functions import from_channels_last, to_channels_last
from jaxact.primitives._pooling import operators
from jaxact.shapes import _pooling as shapes
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.sizes import Shape, is_empty


class Pool(NamedTuple):
    """Where a call's windows lie, and how its data is laid out."""

    name: str  # For messages.
    geometry: Geometry
    given: Geometry  # The same before it was trimmed.
    channels_first: bool

    def enter(self, x: Array, *, complex_ok: bool = False, keep_integers: bool = False) -> Array:
        """`x` as the primitives take it."""
        x = as_float(self.name, x, complex_ok=complex_ok, keep_integers=keep_integers)
        if self._is_planar:
            return x[..., None]
        return to_channels_last(x, self.geometry.rank, self.channels_first)

    def leave(self, y: Array) -> Array:
        """`y` in the caller's layout."""
        if self._is_planar:
            return y[..., 0]
        return from_channels_last(y, self.geometry.rank, self.channels_first)

    @property
    def _is_planar(self) -> bool:
        """Whether each channel is best taken as an image of its own, which moves no data."""
        return self.channels_first and self.geometry.rank < 3 and fills_vectors(self.geometry)


@jitted("pool")
@accepts_reduced("{pool.name}")
def max_pool(x: Array, pool: Pool) -> Array:
    return pool.leave(operators.max_pool(pool.enter(x, keep_integers=True), geometry=pool.geometry))


@jitted("pool", "operator", "counted")
@accepts_reduced("{pool.name}")
def sum_pool(x: Array, pool: Pool, operator: Operator, counted: Geometry | None) -> Array:
    x = pool.enter(x, complex_ok=True)
    return pool.leave(operator(x, geometry=pool.geometry, counted=counted))


@jitted("pool", "p")
@accepts_reduced("{pool.name}")
def lp_pool(x: Array, pool: Pool, p: float) -> Array:
    x = pool.enter(x)
    if p == math.inf:
        largest = operators.max_pool(jnp.sign(x) * x, geometry=pool.geometry)
        return pool.leave(jnp.where(largest < 0, 0, largest))
    return pool.leave(rounded_once(partial(operators.lp_pool, geometry=pool.geometry, p=p), x))


@jitted("pool")
@accepts_reduced("{pool.name}")
def max_pool_with_indices(x: Array, pool: Pool) -> tuple[Array, Array]:
    geometry = pool.geometry
    dtype = shapes.index_type(pool.name, geometry.inputs)
    y, taps = operators.max_pool_argmax(pool.enter(x, keep_integers=True), geometry=geometry)
    index, later_taps = jnp.zeros_like(taps, dtype), geometry.taps
    for axis in geometry.axes:
        later_taps //= axis.window
        windows = lax.iota(dtype, axis.outputs).reshape(axis.outputs, *[1] * (-axis.dimension - 1))
        start = to_rank(windows, y.ndim) * axis.stride - axis.low
        offset = (taps // later_taps % axis.window).astype(dtype) * axis.dilation
        index = index * jnp.asarray(axis.inputs, dtype) + start + offset
    return pool.leave(y), pool.leave(jnp.where(taps < 0, -1, index))


@jitted("size", "channels_first")
@accepts_reduced("max_unpool")
def max_unpool(y: Array, indices: Array, size: Shape, channels_first: bool) -> Array:
    rank = len(size)
    y = to_channels_last(as_float("max_unpool", y), rank, channels_first)
    indices = to_channels_last(indices, rank, channels_first)
    indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
    x = operators.max_unpool(y, indices, pooled=y.shape[-rank - 1 : -1], unpooled=size)
    return weak_like(from_channels_last(x, rank, channels_first), y)


@jitted("pool")
@accepts_reduced("{pool.name}")
def adaptive_max_pool(x: Array, pool: Pool) -> Array:
    x, geometry = pool.enter(x), pool.geometry
    if _has_no_bins(x, geometry):
        y = jnp.zeros(geometry.output_shape(x.shape), x.dtype)
    else:
        y = operators.max_pool(_equal_bins(x, geometry), geometry=geometry)
    return weak_like(pool.leave(y.astype(x.dtype)), x)


@jitted("pool")
@accepts_reduced("{pool.name}")
def adaptive_avg_pool(x: Array, pool: Pool) -> Array:
    x, geometry = pool.enter(x, complex_ok=True), pool.geometry
    if _has_no_bins(x, geometry):
        y = jnp.zeros(geometry.output_shape(x.shape), x.dtype)
    elif geometry.spatial(x.shape) == geometry.inputs:
        y = operators.adaptive_avg_pool(x, geometry=geometry, counted=geometry)
    else:
        y = _average_unequal_bins(x, geometry)
    return weak_like(pool.leave(y.astype(x.dtype)), x)


def _has_no_bins(x: Array, geometry: Geometry) -> bool:
    return is_empty(geometry.spatial(x.shape)) or is_empty(geometry.outputs)


def _equal_bins(x: Array, geometry: Geometry) -> Array:
    sizes = geometry.spatial(x.shape)
    if sizes == geometry.inputs:
        return x
    # Bins overlap, and their shares of a gradient are to be added before they are rounded.
    return operators.adaptive_bins(widen(x), sizes=sizes, geometry=geometry)


def _average_unequal_bins(x: Array, geometry: Geometry) -> Array:
    binned = _equal_bins(x, geometry)
    counts = jnp.ones((), binned.dtype)
    for axis in geometry.axes:
        if x.shape[axis.dimension] == axis.inputs:
            counts = counts * jnp.asarray(axis.window, binned.dtype)
            continue
        along_axis = (*[1] * (x.ndim + axis.dimension), -1, *[1] * (-axis.dimension - 1))
        starts, stops = shapes.bin_edges(x.shape[axis.dimension], axis.outputs)
        is_repeat = np.arange(axis.window) >= (stops - starts)[:, None]
        binned = jnp.where(is_repeat.reshape(along_axis), 0, binned)
        counts = counts * (stops - starts).reshape(along_axis).astype(binned.dtype)
    # A mean over the bin's full width, unlike a sum, cannot overflow.
    means = operators.adaptive_avg_pool(binned, geometry=geometry, counted=geometry)
    return means / (counts / geometry.taps)
