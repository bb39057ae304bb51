"""Merges the moments that several devices have taken, each of its own entries."""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._normalization.operands import Moments
from jaxact.lowering._normalization.portable import count_entries, deviation, prescale_for


def across_devices(local: Moments, count: Array, axis_name: Hashable) -> tuple[Moments, Array]:
    """The moments of all devices' entries together, each weighing the same, and their count."""
    prescale, center, count = lax.stop_gradient((local.prescale, local.center, count))
    total = lax.psum(count, axis_name)
    weight = count / jnp.maximum(total, 1)
    low = lax.pmin(jnp.where(count > 0, center, np.inf), axis_name)
    high = lax.pmax(jnp.where(count > 0, center, -np.inf), axis_name)
    low, high = (jnp.where(total > 0, bound, 0) for bound in (low, high))
    shared_center = jnp.clip(lax.psum(weight * center, axis_name), low, high)
    shared_prescale = jnp.minimum(
        lax.pmin(prescale, axis_name), prescale_for(high / 2 - low / 2, shared_center, 0)
    )
    ratio = shared_prescale / prescale
    center = jnp.where(count > 0, center, shared_center)
    mean = deviation(center, shared_prescale, shared_center) + local.mean * ratio
    shared_mean = lax.psum(weight * mean, axis_name)
    spread = local.var * ratio * ratio + jnp.square(mean - shared_mean)
    shared_var = lax.psum(weight * spread, axis_name)
    return Moments(shared_prescale, shared_center, shared_mean, shared_var), total


def of_shards(
    results: Sequence[Array],
    operands: Sequence[Array],
    mesh_axes: Hashable,
    *,
    axes: Sequence[int],
    **_: object,
) -> Moments:
    """The `merge` of the primitive that takes moments."""
    local, (x, _least_spread, *mask) = Moments(*results), operands
    count = count_entries(x.shape, mask[0] if mask else None, axes, local.var.dtype)
    return across_devices(local, jnp.zeros_like(local.var) + count, mesh_axes)[0]
