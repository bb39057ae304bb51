"""The formula for `implementation("inline")`, which JAX differentiates."""

import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.shapes._lrn import window_geometry


def lrn(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    wide, geometry, others = widen(x), window_geometry(x.shape[-1], size), x.ndim - 1
    window, padding = (*[1] * others, *geometry.window), (*[(0, 0)] * others, *geometry.padding)
    zero = np.zeros((), wide.dtype)
    squares = lax.reduce_window(wide * wide, zero, lax.add, window, (1,) * x.ndim, padding)
    return (wide * (k + alpha / size * squares) ** -beta).astype(x.dtype)
