"""The padding modes that copy entries of the input."""

import jax.numpy as jnp
from jax import Array, lax

from jaxact.shapes._core.geometry import Geometry, WindowAxis
from jaxact.shapes._core.sizes import known_less

# What `jnp.pad` calls each mode.
MODES = {"zeros": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def pad(x: Array, geometry: Geometry, mode: str) -> Array:
    """Channels-last data with the geometry's padding, in one of `jnp.pad`'s modes."""
    for axis in geometry.axes:
        if mode != "edge" and any(known_less(axis.inputs, n) for n in (axis.low, axis.high)):
            x = _repeat_period(x, axis, mode)
        else:
            widths = [(0, 0)] * x.ndim
            widths[axis.dimension] = axis.low, axis.high
            x = jnp.pad(x, widths, mode)
    return x


def _repeat_period(x: Array, axis: WindowAxis, mode: str) -> Array:
    """For padding longer than the input, where `jnp.pad` would trace each copy on its own."""
    dimension = x.ndim + axis.dimension
    if mode == "reflect" and axis.inputs > 2:
        inner = lax.slice_in_dim(x, 1, -1, axis=dimension)
        x = jnp.concatenate([x, jnp.flip(inner, dimension)], dimension)
    period = x.shape[dimension]
    start = -axis.low % period
    stop = start + axis.low + axis.inputs + axis.high
    repeats = [-(-stop // period) if i == dimension else 1 for i in range(x.ndim)]
    return lax.slice_in_dim(jnp.tile(x, repeats), start, stop, axis=dimension)
