"""A change of layout as JAX's own transposition."""

import jax.numpy as jnp
from jax import Array


def move_channels(x: Array, *, rank: int, to_last: bool) -> Array:
    return jnp.moveaxis(x, -rank - 1, -1) if to_last else jnp.moveaxis(x, -1, -rank - 1)
