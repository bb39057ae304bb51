"""The types in which the matrix core reads a matrix."""

import jax.numpy as jnp
import numpy as np

from jaxact.shapes._core.operands import Shaped

_FOUR_BITS = (jnp.int4, jnp.uint4)  # XLA holds two in a byte.
# In the order of src/types.h.
TYPES = (
    *(np.float32, jnp.bfloat16, np.float16, jnp.float8_e4m3fn, jnp.float8_e5m2),
    *(np.int8, np.uint8, *_FOUR_BITS),
)


def unsupported(matrix: Shaped) -> str | None:
    if matrix.dtype not in TYPES:
        return f"kernels do not take {matrix.dtype}"
    is_split = matrix.dtype in _FOUR_BITS and matrix.shape[-1] % 2 == 1
    return "its rows do not fill whole bytes" if is_split else None
