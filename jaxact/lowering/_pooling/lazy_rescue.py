"""A sum pool that takes its second, scaled sum only if the first one overflowed."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.dispatch import CPU, Candidate, Target
from jaxact.lowering._pooling import costs, portable
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped


def _sum_pool(x: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    y = portable.plain_sum(x, geometry, counted)
    rescue = partial(portable.rescue_overflow, geometry=geometry, counted=counted)
    return lax.cond(jnp.isfinite(y).all(), lambda _, y: y, rescue, x, y).astype(x.dtype)


def _declines(target: Target, x: Shaped, **_: object) -> str | None:
    return None if portable.is_rescued(x) else f"a sum of {x.dtype} is taken only once"


SUM = Candidate("lazy_rescue", _sum_pool, CPU, _declines, costs.is_tiny)
