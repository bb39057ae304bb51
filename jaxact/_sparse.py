"""The one rule for sparse operands: work on the stored entries, or densify and warn."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.errors import ShapeError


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


def check_indices(name: str, x: Sparse) -> None:
    sparse_shape = x.shape[x.n_batch : x.n_batch + x.n_sparse]
    # Padding is stored as an index one past the end, so the size itself has to fit.
    if max(sparse_shape, default=0) > jnp.iinfo(x.indices.dtype).max:
        raise ShapeError(
            f"{name}: the sparse array's shape {x.shape} has a dimension too large for its "
            f"{x.indices.dtype} indices. Use a wider index type (int64 needs jax_enable_x64)."
        )


def is_compressed(x: Sparse) -> bool:
    return _has_format(x, "BCSR")


def coordinates(name: str, x: Sparse) -> Sparse:
    """`x` as a BCOO."""
    check_indices(name, x)
    return x.to_bcoo() if is_compressed(x) else x


def with_data(x: Sparse, data: Array, shape: tuple[int, ...] | None = None) -> Sparse:
    """Other data at x's indices, in x's format."""
    shape = x.shape if shape is None else shape
    flags = {"indices_sorted": x.indices_sorted, "unique_indices": x.unique_indices}
    buffers = (data, x.indices) if _has_format(x, "BCOO") else (data, x.indices, x.indptr)
    return type(x)(buffers, shape=shape, **flags)


def cast(x: Sparse, dtype: DTypeLike) -> Sparse:
    """`x.astype` would first sort the entries, and sum duplicates in their old type."""
    return with_data(x, x.data.astype(dtype))


def transposed(name: str, x: Sparse) -> SparseArray:
    return coordinates(name, x).T


def densify(name: str, x: Sparse) -> Array:
    entries = coordinates(name, x)
    size = math.prod(x.shape)
    warnings.warn(
        f"{name}: a sparse operand of shape {x.shape} is made dense: {size} elements, "
        f"{size * x.dtype.itemsize} bytes.",
        SparseFallbackWarning,
        stacklevel=_user_stack_level(),
    )
    # Repeated entries are summed, and JAX does not add booleans.
    summed = np.int32 if x.dtype == np.bool_ else accumulator_type(x.dtype)
    return cast(entries, summed).todense().astype(x.dtype)


def _user_stack_level() -> int:
    frame = sys._getframe(1)
    level = 1
    while frame.f_back and Path(__file__).parent in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    return level


def map_stored(fn: Callable[[Array], Array], x: Sparse, name: str = "activation") -> Sparse:
    """Applies an elementwise `fn` with fn(0) = 0 to the stored entries, in `x`'s own format."""
    return with_data(x, fn(_merge_duplicates(coordinates(name, x))))


def at_stored_entries(parameter: Array, x: Sparse, name: str = "activation") -> Array:
    """A parameter that broadcasts to x's shape, gathered so that it broadcasts to x's data."""
    if parameter.size == 1:
        return parameter.reshape(())
    indices, _ = positions(coordinates(name, x))
    # Clipping serves both the padding entries and the parameter's axes of size 1.
    return parameter.at[tuple(indices[-parameter.ndim :])].get(mode="clip")


def positions(x: Sparse, stored: Sequence[Array] = ()) -> tuple[list[Array], Array]:
    """Each stored number's index along each axis, and whether it is real and not padding.

    A BCSR needs `stored`: the row and the column of each entry.
    """
    batch, block = x.shape[: x.n_batch], x.shape[x.n_batch + x.n_sparse :]
    shape = (*batch, x.nse, *block)
    grid = jnp.indices(shape, sparse=True)
    stored = stored or [x.indices[..., k] for k in range(x.n_sparse)]
    stored = [index[(..., *[None] * len(block))] for index in stored]
    real = jnp.ones(shape, bool)
    for index, size in zip(stored, x.shape[len(batch) :], strict=False):
        real &= index < size
    axes = [*grid[: len(batch)], *stored, *grid[len(batch) + 1 :]]
    return [jnp.broadcast_to(index, shape) for index in axes], real


@jax.jit
def _merge_duplicates(x: Sparse) -> Array:
    """The data, with each position's sum in its first entry, and zeros in all other entries."""
    # Padding may hold anything, and a NaN there would reach the gradient of a parameter.
    data = jnp.where(positions(x)[1], x.data, jnp.zeros((), x.dtype))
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
