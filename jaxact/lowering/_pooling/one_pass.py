"""A sum pool that takes its plain sum and the one that cannot overflow in the same pass over x."""

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import GPU, Candidate
from jaxact.lowering._pooling.divisors import divide
from jaxact.lowering._pooling.portable import SHRINK, declines_unrescued, window_sums
from jaxact.shapes._core.geometry import Geometry


def _sum_pool(x: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    # XLA fuses a complex sum with what follows it, but not a `reduce_window` of two arrays.
    sums = window_sums(lax.complex(widen(x), widen(x) * SHRINK), geometry)
    plain, shrunk = divide(sums.real, counted), divide(sums.imag, counted)
    return jnp.where(jnp.isfinite(plain), plain, shrunk * (1 / SHRINK)).astype(x.dtype)


SUM = Candidate("one_pass", _sum_pool, GPU, declines_unrescued)
