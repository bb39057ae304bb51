"""Pieces of the formulas for `implementation("inline")`. JAX's own derivatives of them are right.

Each takes its branch with `where`, since `maximum` and `abs` would halve a slope at 0. Their
constants are floats, since jax2onnx's `where` makes float64 of an int and a float32.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array


def softrelu(x: Array) -> Array:
    return jnp.where(x > 0, x, 0.0) + jnp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def log_softrelu(x: Array) -> Array:
    in_tail = x < np.log(jnp.finfo(x.dtype).eps)
    return jnp.where(in_tail, x, jnp.log(softrelu(jnp.where(in_tail, 0.0, x))))


def elu(x: Array, alpha: float | Array, width: float | Array = 1) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0.0, x) / width))


def between(x: Array, low: int, high: int) -> Array:
    """x clipped, with a slope of 0 at the bounds."""
    least, most = jnp.full_like(x, low), jnp.full_like(x, high)
    return jnp.where(x <= low, least, jnp.where(x >= high, most, x))


def hard_sigmoid(x: Array) -> Array:
    return (between(x, -3, 3) + 3) / 6
