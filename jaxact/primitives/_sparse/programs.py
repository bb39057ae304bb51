"""From a BCOO or a BCSR on either side of a product to the primitives on edges."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxact import _compat, _sparse
from jaxact._sparse import Sparse
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._layout.functions import from_channels_last, to_channels_last
from jaxact.primitives._sparse.operators import edge_sum, entry_rows
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.precision import Precision
from jaxact.shapes._core.sizes import Shape, is_empty, known_less
from jaxact.shapes._sparse import Fills

_ENTRIES = Fills("skip", "skip")


def matmul(x: Sparse, kernel: Sparse, dtype: DTypeLike, precision: Precision) -> Array:
    """`x @ kernel`, computed in `dtype` from the stored entries of the one that is sparse."""
    shape = (*x.shape[:-1], kernel.shape[1])
    _sparse.check_indices("dense", x if _sparse.is_sparse(x) else kernel)
    if is_empty((*shape, kernel.shape[0])):
        return jnp.zeros(shape, dtype)
    if _sparse.is_sparse(x):
        return _times_dense(_sparse.cast(x, dtype), kernel.astype(dtype), precision)
    rows = x.reshape(-1, x.shape[-1]).astype(dtype)
    return _dense_times(rows, _sparse.cast(kernel, dtype), precision).reshape(shape)


@jitted("precision")
def _times_dense(x: Sparse, kernel: Array, precision: Precision) -> Array:
    shape = (*x.shape[:-1], kernel.shape[1])
    if x.n_dense:  # Whole rows are stored: one matrix product, with no term per entry in memory.
        x = _sparse.coordinates("dense", x)
        values = jnp.where(_sparse.positions(x)[1], x.data, 0)
        stored = _compat.fence_product(jnp.tensordot(values, kernel, 1, precision=precision))
        return _sparse.with_data(x, stored, shape).todense()
    *outer, inner = _indices(x)
    targets = outer[0] if len(outer) == 1 else _flat_index(outer, x.shape[:-1], like=inner)
    starts = [x.indptr] if _sparse.is_compressed(x) and not x.n_batch else []
    rows = math.prod(shape[:-1])
    y = edge_sum(kernel, inner, targets, _values(x), *starts, rows=rows, fills=_ENTRIES)
    return y.reshape(shape)


@jitted("precision")
def _dense_times(x: Array, kernel: Sparse, precision: Precision) -> Array:
    if kernel.n_dense:
        (inner, _), real = _sparse.positions(_sparse.coordinates("dense", kernel))
        columns = x.T.at[inner[..., 0].ravel()].get(mode="fill", fill_value=0)
        rows = jnp.where(real, kernel.data, 0).reshape(len(columns), kernel.shape[1])
        return _compat.fence_product(jnp.matmul(columns.T, rows, precision=precision))
    columns = to_channels_last(x, rank=1, channels_first=True)
    y = edge_sum(columns, *_indices(kernel), _values(kernel), rows=kernel.shape[1], fills=_ENTRIES)
    return from_channels_last(y, rank=1, channels_first=True)


def _indices(x: Sparse) -> list[Array]:
    """Each stored number's index along each axis."""
    stored = [_rows_of_entries(x.indptr, x.nse), x.indices] if _sparse.is_compressed(x) else []
    return [index.ravel() for index in _sparse.positions(x, stored)[0]]


def _values(x: Sparse) -> Array:
    """Examples may share them, as they may share the indices."""
    return jnp.broadcast_to(x.data, (*x.shape[: x.n_batch], x.nse)).ravel()


def _rows_of_entries(starts: Array, entries: int) -> Array:
    rows: Callable[[Array], Array] = partial(entry_rows.bind, entries=entries)
    for _ in starts.shape[:-1]:
        rows = jax.vmap(rows)
    return rows(starts)


def _flat_index(indices: Sequence[Array], shape: Shape, like: Array) -> Array:
    """An index into the flattened shape, which is out of range if any of `indices` is."""
    flat, is_inside = jnp.zeros(like.shape, int), jnp.ones(like.shape, bool)
    if known_less(jnp.iinfo(flat.dtype).max, math.prod(shape)):
        raise ShapeError(f"dense: a sparse x with {shape} rows needs jax_enable_x64.")
    for index, size in zip(indices, shape, strict=True):
        own = jnp.where(index < 0, index + size, index)
        flat, is_inside = flat * size + own.astype(int), is_inside & (own >= 0) & (own < size)
    return jnp.where(is_inside, flat, math.prod(shape))
