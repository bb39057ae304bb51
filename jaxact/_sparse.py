"""The one rule for sparse operands: work on the stored entries, or densify and warn."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxact import _compat
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.precision import Precision


class SparseArray(Protocol):
    """A BCOO or a BCSR.

    Their module needs SciPy, which newer versions of JAX do not install, so it is never imported
    here: whoever has such an array has imported it already.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def n_sparse(self) -> int: ...
    @property
    def data(self) -> Array: ...
    @property
    def indices(self) -> Array: ...


# The same, where the attributes of one particular format are read.
Sparse: TypeAlias = Any


class SparseFallbackWarning(UserWarning):
    """An operator made a dense copy of a sparse operand."""

    __module__ = "jaxact"


def _has_format(x: object, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get("jax.experimental.sparse"), name, ()))


def is_sparse(x: object) -> TypeGuard[SparseArray]:
    return _has_format(x, "BCOO") or _has_format(x, "BCSR")


def _coordinates(name: str, x: Sparse) -> Sparse:
    """`x` as a BCOO."""
    sparse_shape = x.shape[x.n_batch : x.n_batch + x.n_sparse]
    # Padding is stored as an index one past the end, so the size itself has to fit.
    if max(sparse_shape, default=0) > jnp.iinfo(x.indices.dtype).max:
        raise ShapeError(
            f"{name}: the sparse array's shape {x.shape} has a dimension too large for its "
            f"{x.indices.dtype} indices. Use a wider index type (int64 needs jax_enable_x64)."
        )
    return x if _has_format(x, "BCOO") else x.to_bcoo()


def _with_data(x: Sparse, data: Array, shape: tuple[int, ...] | None = None) -> Sparse:
    """Other data at x's indices, in x's format."""
    shape = x.shape if shape is None else shape
    flags = {"indices_sorted": x.indices_sorted, "unique_indices": x.unique_indices}
    buffers = (data, x.indices) if _has_format(x, "BCOO") else (data, x.indices, x.indptr)
    return type(x)(buffers, shape=shape, **flags)


def _cast(x: Sparse, dtype: DTypeLike) -> Sparse:
    """`x.astype` would first sort the entries, and sum duplicates in their old type."""
    return _with_data(x, x.data.astype(dtype))


def transposed(name: str, x: Sparse) -> SparseArray:
    return _coordinates(name, x).T


def densify(name: str, x: Sparse) -> Array:
    coordinates = _coordinates(name, x)
    size = math.prod(x.shape)
    warnings.warn(
        f"{name}: a sparse operand of shape {x.shape} is made dense: {size} elements, "
        f"{size * x.dtype.itemsize} bytes.",
        SparseFallbackWarning,
        stacklevel=_user_stack_level(),
    )
    # Repeated entries are summed, and JAX does not add booleans.
    summed = np.int32 if x.dtype == np.bool_ else accumulator_type(x.dtype)
    return _cast(coordinates, summed).todense().astype(x.dtype)


def _user_stack_level() -> int:
    frame = sys._getframe(1)
    level = 1
    while frame.f_back and Path(__file__).parent in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    return level


def map_stored(fn: Callable[[Array], Array], x: Sparse, name: str = "activation") -> Sparse:
    """Applies an elementwise `fn` with fn(0) = 0 to the stored entries, in `x`'s own format."""
    return _with_data(x, fn(_merge_duplicates(_coordinates(name, x))))


def at_stored_entries(parameter: Array, x: Sparse, name: str = "activation") -> Array:
    """A parameter that broadcasts to x's shape, gathered so that it broadcasts to x's data."""
    if parameter.size == 1:
        return parameter.reshape(())
    indices, _ = _positions(_coordinates(name, x))
    # Clipping serves both the padding entries and the parameter's axes of size 1.
    return parameter.at[tuple(indices[-parameter.ndim :])].get(mode="clip")


def _positions(x: Sparse) -> tuple[list[Array], Array]:
    """Each stored number's index along each axis, and whether it is real and not padding."""
    batch, block = x.shape[: x.n_batch], x.shape[x.n_batch + x.n_sparse :]
    shape = (*batch, x.nse, *block)
    grid = jnp.indices(shape, sparse=True)
    stored = [x.indices[..., k][(..., *[None] * len(block))] for k in range(x.n_sparse)]
    real = jnp.ones(shape, bool)
    for index, size in zip(stored, x.shape[len(batch) :], strict=False):
        real &= index < size
    axes = [*grid[: len(batch)], *stored, *grid[len(batch) + 1 :]]
    return [jnp.broadcast_to(index, shape) for index in axes], real


@jax.jit
def _merge_duplicates(x: Sparse) -> Array:
    """The data, with each position's sum in its first entry, and zeros in all other entries."""
    # Padding may hold anything, and a NaN there would reach the gradient of a parameter.
    data = jnp.where(_positions(x)[1], x.data, jnp.zeros((), x.dtype))
    if x.unique_indices or x.nse == 0:
        return data

    def merge(data: Array, indices: Array) -> Array:
        entries = jnp.arange(len(data))
        *columns, order = jax.lax.sort((*indices.T, entries), num_keys=x.n_sparse + 1)
        starts = entries == 0
        for column in columns:
            starts |= column != jnp.roll(column, 1)
        owner = order[jax.lax.cummax(jnp.where(starts, entries, 0))]
        return jnp.zeros_like(data).at[owner].add(data[order])

    for _ in range(x.n_batch):
        merge = jax.vmap(merge)
    indices = jnp.broadcast_to(x.indices, (*x.shape[: x.n_batch], *x.indices.shape[-2:]))
    return merge(data.astype(accumulator_type(x.dtype)), indices).astype(x.dtype)


def matmul(x: Sparse, kernel: Sparse, dtype: DTypeLike, precision: Precision) -> Array:
    """`x @ kernel`, computed in `dtype` from the stored entries of the one that is sparse."""
    if is_sparse(x):
        return _times_dense(_cast(_coordinates("dense", x), dtype), kernel.astype(dtype), precision)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).astype(dtype)
    product = _dense_times(rows, _cast(_coordinates("dense", kernel), dtype), precision)
    return product.reshape(*x.shape[:-1], kernel.shape[1])


def _gather_rows(matrix: Array, index: Array) -> Array:
    return matrix.at[index].get(mode="fill", fill_value=0)


def _accumulate(
    shape: tuple[int, ...], targets: list[Array], values: Array, real: Array, rows: Array
) -> Array:
    terms = jnp.where(real[..., None], values[..., None] * rows, 0)
    return jnp.zeros(shape, values.dtype).at[tuple(targets)].add(terms, mode="drop")


@partial(jax.jit, static_argnames="precision")
def _times_dense(x: Sparse, kernel: Array, precision: Precision) -> Array:
    shape = (*x.shape[:-1], kernel.shape[1])
    if kernel.size == 0 or 0 in shape:
        return jnp.zeros(shape, kernel.dtype)
    (*targets, inner), real = _positions(x)
    values = jnp.where(real, x.data, 0)
    if x.n_dense:  # Whole rows are stored: one matrix product, with no term per entry in memory.
        rows = _compat.fence_product(jnp.tensordot(values, kernel, 1, precision=precision))
        return _with_data(x, rows, shape).todense()
    # The leading axis gives a vector x, which has no other, an index to scatter by.
    targets = [jnp.zeros_like(inner), *targets]
    return _accumulate((1, *shape), targets, values, real, _gather_rows(kernel, inner))[0]


@partial(jax.jit, static_argnames="precision")
def _dense_times(x: Array, kernel: Sparse, precision: Precision) -> Array:
    shape = (kernel.shape[1], x.shape[0])
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype).T
    (inner, outer), real = _positions(kernel)
    values = jnp.where(real, kernel.data, 0)
    if kernel.n_dense:
        columns = _gather_rows(x.T, inner[..., 0].ravel())
        rows = values.reshape(len(columns), shape[0])
        return _compat.fence_product(jnp.matmul(columns.T, rows, precision=precision))
    return _accumulate(shape, [outer], values, real, _gather_rows(x.T, inner)).T
