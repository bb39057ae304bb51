"""The formulas for `implementation("inline")`, which JAX differentiates. They prescale by 1."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._normalization.operands import Moments
from jaxact.lowering._normalization.portable import Sample


def moments(
    x: Array,
    _least_spread: Array,
    mask: Array | None = None,
    *,
    axes: Sequence[int],
    centered: bool,
    **_: object,
) -> Moments:
    x = widen(x) if mask is None else jnp.where(mask, widen(x), 0.0)
    sample = Sample(x, mask, axes)
    mean = sample.mean(x)
    one, zero = jnp.ones_like(mean), jnp.zeros_like(mean)
    if not centered:
        return Moments(one, zero, zero, sample.mean(x * x))
    center = lax.stop_gradient(mean)
    return Moments(one, center, mean - center, sample.mean(jnp.square(x - mean)))
