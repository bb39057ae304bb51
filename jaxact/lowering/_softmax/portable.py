"""Softmax, log-softmax and their derivatives, in forms that do not cancel at the largest entry.

`scale` is the inverse of a temperature other than 1.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import widen

# Well above 1/2, so that rounding cannot give a row two such probabilities.
DOMINANT = 0.625


def shift(x: Array, top: Array) -> Array:
    """`x - top`, where `top` is the row's maximum; +inf entries give 0 and -inf stays -inf."""
    finite = jnp.finfo(x.dtype)
    top = jnp.maximum(top, finite.min)
    # The minimum keeps a caller's multiplication from fusing with this subtraction, which would
    # leave the product's rounding error in place of 0. Its finite limit avoids inf - inf.
    return jnp.where(x >= top, 0, jnp.minimum(x, jnp.minimum(top, finite.max)) - top)


def scaled(x: Array, scale: Array | None) -> Array:
    return x if scale is None else x * scale.astype(x.dtype)


def _shifted(x: Array, scale: Array | None, axes: Sequence[int]) -> Array:
    return scaled(shift(widen(x), widen(jnp.max(x, axes, keepdims=True))), scale)


def row_sum(x: Array, axes: Sequence[int]) -> Array:
    return x.sum(axes, keepdims=True)


def sum_in_parts(shifted: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """`sum(exp(shifted))` as a count from 1 up, and a rest that keeps the digits of small terms.

    XLA may compute x anew for the maximum and for each sum, and round it differently each time. So
    the largest entry is only near 0, where its exp is `1 + shifted`.
    """
    near = -math.sqrt(jnp.finfo(shifted.dtype).eps) / 4
    ones = row_sum((shifted > near).astype(shifted.dtype), axes)
    # If both sums made the same comparison, XLA would write it to memory for both to read.
    rest = row_sum(jnp.where(shifted <= near, jnp.exp(shifted), shifted), axes)
    return jnp.maximum(ones, 1), jnp.where(ones == 0, jnp.maximum(rest - 1, 0), rest)


def softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    weights = jnp.exp(_shifted(x, scale, axes))
    y = weights * (1 / jnp.maximum(row_sum(weights, axes), 1))
    return jnp.where(x == -np.inf, 0, y).astype(x.dtype)


def log_softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    shifted = _shifted(x, scale, axes)
    ties, rest = sum_in_parts(shifted, axes)
    total = ties + rest
    log_total = jnp.log(total) + (rest - (total - ties)) / total
    return jnp.where(x == -np.inf, -np.inf, shifted - log_total).astype(x.dtype)


def _centered(t: Array, p: Array, axes: Sequence[int]) -> Array:
    """`t - sum(p * t)` for probabilities `p`.

    Since `p` sums to 1, any constant may be taken off `t` first. Taking off its value at an entry
    with p > 1/2 leaves that entry a sum of small terms instead of a difference of large ones.
    """
    t = t - row_sum(jnp.where(_is_dominant(p), t, 0), axes)
    return t - row_sum(p * t, axes)


def _is_dominant(p: Array) -> Array:
    return p > DOMINANT


def softmax_gradient(
    dy: Array, y: Array, scale: Array | None = None, *, axes: Sequence[int]
) -> Array:
    p = widen(y)
    dx = jnp.where(p == 0, 0, p * _centered(jnp.where(p == 0, 0, widen(dy)), p, axes))
    return scaled(dx, scale).astype(dy.dtype)


def log_softmax_tangent(
    dx: Array, y: Array, scale: Array | None = None, *, axes: Sequence[int]
) -> Array:
    absent = y == -np.inf
    dy = _centered(jnp.where(absent, 0, widen(dx)), jnp.exp(widen(y)), axes)
    return scaled(jnp.where(absent, 0, dy), scale).astype(dx.dtype)


def log_softmax_gradient(
    dy: Array, y: Array, scale: Array | None = None, *, axes: Sequence[int]
) -> Array:
    absent, p = y == -np.inf, jnp.exp(widen(y))
    t, dominant = jnp.where(absent, 0, widen(dy)), _is_dominant(p)
    # For the dominant entry, 1 - p is the sum of the other probabilities.
    others, other_p = (row_sum(jnp.where(dominant, 0, a), axes) for a in (t, p))
    total = others + row_sum(jnp.where(dominant, t, 0), axes)
    dx = jnp.where(dominant, t * other_p - p * others, t - p * total)
    return scaled(jnp.where(absent, 0, dx), scale).astype(dy.dtype)
