"""Softmax, log-softmax and their gradients as chains of reductions, each of them one GPU kernel."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.chains import why_no_chain
from jaxact.lowering._core.dispatch import GPU, Candidate, Target
from jaxact.lowering._softmax.portable import DOMINANT, row_sum, scaled
from jaxact.shapes._core.operands import Shaped


def _shifted(x: Array, scale: Array | None, axes: Sequence[int]) -> Array:
    """x less its row's maximum, which has a single reader. +inf gives 0, and -inf stays."""
    # The limit also keeps a caller's multiplication from fusing with the subtraction.
    limited = jnp.maximum(x, jnp.finfo(x.dtype).min)
    below_top = limited - limited.max(axes, keepdims=True)
    return scaled(jnp.where(jnp.isinf(x), jnp.minimum(x, 0), below_top), scale)


def _softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    weights = jnp.exp(_shifted(widen(x), scale, axes))
    return jnp.where(widen(x) == -np.inf, 0, weights * (1 / row_sum(weights, axes))).astype(x.dtype)


def _log_softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    shifted = _shifted(widen(x), scale, axes)
    ties = row_sum((shifted == 0).astype(shifted.dtype), axes)
    # If both sums made the same comparison, XLA would write it to memory and split the kernel.
    rest = row_sum(jnp.where(shifted >= 0, 0, jnp.exp(shifted)), axes)
    y = shifted - jnp.log1p(rest + (ties - 1))
    return jnp.where(widen(x) == -np.inf, -np.inf, y).astype(x.dtype)


def _less_share(q: Array, p: Array, absent: Array, axes: Sequence[int]) -> Array:
    """`q - p * sum(q)` over the entries that are not absent, for probabilities p."""
    q = jnp.where(absent, 0, q)
    # This detour to the sum starts the chain. It adds a rounding of the entry's own q.
    total = q - (q - row_sum(q, axes))
    others = jnp.where(absent | (p > DOMINANT), 0, q - p * total)
    # The dominant entry's own difference cancels. It is the one that makes the row sum to 0.
    return jnp.where(p > DOMINANT, others - row_sum(others, axes), others)


def _softmax_gradient(
    dy: Array, y: Array, scale: Array | None = None, *, axes: Sequence[int]
) -> Array:
    p = widen(y)
    return scaled(_less_share(p * widen(dy), p, p == 0, axes), scale).astype(dy.dtype)


def _log_softmax_gradient(
    dy: Array, y: Array, scale: Array | None = None, *, axes: Sequence[int]
) -> Array:
    y = widen(y)
    return scaled(_less_share(widen(dy), jnp.exp(y), y == -np.inf, axes), scale).astype(dy.dtype)


def _loses(target: Target, x: Shaped, *_: Shaped, axes: Sequence[int]) -> str | None:
    return why_no_chain(x.shape, axes)


SOFTMAX = Candidate("row_chain", _softmax, GPU, loses=_loses)
LOG_SOFTMAX = Candidate("row_chain", _log_softmax, GPU, loses=_loses)
SOFTMAX_GRADIENT = Candidate("row_chain", _softmax_gradient, GPU, loses=_loses)
LOG_SOFTMAX_GRADIENT = Candidate("row_chain", _log_softmax_gradient, GPU, loses=_loses)
