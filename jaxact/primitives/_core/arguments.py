"""Turns operands as people write them into the arrays that primitives take."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxact import _sparse
from jaxact._sparse import SparseArray
from jaxact.shapes._core.dtypes import float_type
from jaxact.shapes._core.operands import check_broadcasts

# What `jnp.asarray` takes, nested sequences included, or a BCOO or BCSR array.
Operand: TypeAlias = ArrayLike | Sequence[object] | SparseArray


def is_ready(x: Operand) -> bool:
    """Whether `jit` can take x as it is, which is several times quicker than `jnp.asarray`."""
    if isinstance(x, jax.Array) or type(x) is float:
        return True
    return type(x) is np.ndarray and x.dtype.kind == "f"


def as_array(name: str, x: Operand) -> Array:
    """`x` as a dense array. Call it outside `jit`, so that every sparse fallback warns."""
    if isinstance(x, jax.Array):
        return x
    if _sparse.is_sparse(x):
        return _sparse.densify(name, x)
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name}: expected an array of numbers, got {x!r:.60}. {error}") from None


def as_arrays(name: str, *operands: Operand | None) -> list[Array | None]:
    """`as_array` for optional operands: None stays None."""
    return [None if x is None else as_array(name, x) for x in operands]


def as_float(
    name: str, x: Array, *, complex_ok: bool = False, keep_integers: bool = False
) -> Array:
    """`x` with integers and booleans promoted to floats. A weak type stays weak."""
    dtype = float_type(name, x.dtype, complex_ok=complex_ok)
    if x.dtype == dtype or (keep_integers and jnp.issubdtype(x.dtype, jnp.integer)):
        return x
    return x * 1.0 if jax.typeof(x).weak_type else x.astype(dtype)


def as_indices(name: str, x: Operand) -> Array:
    """`as_array` for what may be labels or lengths.

    Without x64, JAX keeps only the low 32 bits of a NumPy integer. These saturate instead.
    """
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        x = np.clip(x, limits.min, limits.max)
    return as_array(name, x)


def as_boolean(name: str, argument: str, mask: Array, shape: Sequence[int]) -> Array:
    """`mask` as booleans that broadcast to the given shape."""
    check_broadcasts(name, argument, mask.shape, tuple(shape))
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        added = (
            "pass an additive mask as bias" if argument == "mask" else "add an additive mask to x"
        )
        raise TypeError(
            f"{name}: {argument} must be boolean, got {mask.dtype}. For a mask of ones and zeros "
            f"pass `mask != 0`; {added}."
        )
    return mask.astype(bool)


def as_mask(name: str, where: Array, shape: Sequence[int]) -> Array:
    """`where` as booleans of the given shape."""
    return jnp.broadcast_to(as_boolean(name, "where", where, shape), shape)
