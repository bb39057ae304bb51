"""A sum pool that takes its second, scaled sum only if the first one overflowed."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.dispatch import CPU, Candidate
from jaxact.lowering._pooling import costs, portable
from jaxact.shapes._core.geometry import Geometry


def _sum_pool(x: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    y = portable.plain_sum(x, geometry, counted)
    rescue = partial(portable.rescue_overflow, geometry=geometry, counted=counted)
    return lax.cond(jnp.isfinite(y).all(), lambda _, y: y, rescue, x, y).astype(x.dtype)


SUM = Candidate("lazy_rescue", _sum_pool, CPU, portable.declines_unrescued, costs.has_few_terms)
