"""The types that operators compute in and return."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def accumulator_type(dtype: DTypeLike) -> np.dtype:
    """The type to compute in: float32 for any narrower float, else `dtype` itself."""
    dtype = np.dtype(dtype)
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def is_half(dtype: np.dtype) -> bool:
    return dtype in (np.float16, jnp.bfloat16)


def is_float8(dtype: DTypeLike) -> bool:
    """Whether it is a float of 8 bits or fewer. Most have no infinities, and none is promoted."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize == 1


def widest_accumulator(*dtypes: DTypeLike) -> np.dtype:
    return max(map(accumulator_type, dtypes), key=lambda dtype: dtype.itemsize)


def float_type(name: str, dtype: DTypeLike, *, complex_ok: bool = False) -> np.dtype:
    """The type that `dtype` is promoted to: integers and booleans become floats."""
    if jnp.issubdtype(dtype, jnp.complexfloating) and not complex_ok:
        raise TypeError(
            f"{name}: expected real input, got {dtype}. jaxact defines it for real numbers only."
        )
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_):
        return np.dtype(np.float64 if np.dtype(dtype).itemsize == 8 else np.float32)
    raise TypeError(f"{name}: expected an array of numbers, got one of type {dtype}.")
