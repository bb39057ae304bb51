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


def as_mask(name: str, where: Array, shape: Sequence[int]) -> Array:
    """`where` as booleans of the given shape."""
    check_broadcasts(name, "where", where.shape, tuple(shape))
    if jnp.issubdtype(where.dtype, jnp.inexact):
        raise TypeError(
            f"{name}: where must be boolean, got {where.dtype}. For a mask of ones and zeros pass "
            "`mask != 0`; add an additive mask to x."
        )
    return jnp.broadcast_to(where.astype(bool), shape)
