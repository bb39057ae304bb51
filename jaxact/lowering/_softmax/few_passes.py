"""Softmax and log-softmax on a GPU, for rows that no single kernel takes: each pass goes to memory.

All the sums of a gradient are independent of each other, so that they share one pass. No two of
them make the same comparison, since XLA would write its results to memory for both to read.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import GPU, Candidate
from jaxact.lowering._softmax.portable import DOMINANT, row_sum, scaled


def _shifted(x: Array, top: Array, scale: Array | None) -> Array:
    """+inf entries give 0. So does a row of nothing but -inf, whose sum is then not 0."""
    return scaled(jnp.where(x >= top, 0, x - top), scale)


def _softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    wide = widen(x)
    weights = jnp.exp(_shifted(wide, wide.max(axes, keepdims=True), scale))
    return jnp.where(wide == -np.inf, 0, weights / row_sum(weights, axes)).astype(x.dtype)


def _log_softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    wide = widen(x)
    top = wide.max(axes, keepdims=True)
    ties = row_sum((wide == top).astype(wide.dtype), axes)
    rest = row_sum(jnp.where(wide < top, jnp.exp(scaled(wide - top, scale)), 0), axes)
    y = _shifted(wide, top, scale) - jnp.log1p(rest + (ties - 1))
    return jnp.where(wide == -np.inf, -np.inf, y).astype(x.dtype)


def _softmax_gradient(
    dy: Array, y: Array, scale: Array | None = None, *, axes: Sequence[int]
) -> Array:
    p = widen(y)
    t = jnp.where(p == 0, 0, widen(dy))
    total = row_sum(p * t, axes)
    # For the dominant entry, 1 - p is the sum of the other probabilities.
    other_p = row_sum(jnp.where(p > DOMINANT, 0, p), axes)
    others = row_sum(jnp.where(p <= DOMINANT, p * t, 0), axes)
    dx = p * jnp.where(p > DOMINANT, t * other_p - others, t - total)
    return scaled(jnp.where(p == 0, 0, dx), scale).astype(dy.dtype)


def _log_softmax_gradient(
    dy: Array, y: Array, scale: Array | None = None, *, axes: Sequence[int]
) -> Array:
    y, t, limit = widen(y), widen(dy), math.log(DOMINANT)
    others = row_sum(jnp.where((y > -np.inf) & (y <= limit), t, 0), axes)
    total = row_sum(jnp.where(y != -np.inf, t, 0), axes)
    p_minus_1 = jnp.expm1(jnp.max(y, axes, keepdims=True))
    dx = jnp.where(y > limit, -t * p_minus_1 - (1 + p_minus_1) * others, t - jnp.exp(y) * total)
    return scaled(jnp.where(y == -np.inf, 0, dx), scale).astype(dy.dtype)


SOFTMAX = Candidate("few_passes", _softmax, GPU)
LOG_SOFTMAX = Candidate("few_passes", _log_softmax, GPU)
SOFTMAX_GRADIENT = Candidate("few_passes", _softmax_gradient, GPU)
LOG_SOFTMAX_GRADIENT = Candidate("few_passes", _log_softmax_gradient, GPU)
