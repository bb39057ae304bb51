"""Local response normalisation along the last axis."""

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core import loops, taps
from jaxact.lowering._core.arrays import power_of_two_above, widen
from jaxact.shapes._lrn import window_geometry


def lrn(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    """Each window is scaled by a power of two of its own, so that no square overflows."""
    window = window_geometry(x.shape[-1], size)
    wide = widen(x)[..., None]

    def larger(largest: Array, _: loops.Index, value: Array) -> Array:
        return jnp.maximum(largest, value)

    def square(_: loops.Index, value: Array, factor: Array) -> Array:
        return jnp.square(value * factor)

    # Each term of k + sum((weight * x)**2) is at most scale**2.
    weight = abs(alpha / size) ** 0.5
    zeros, sizes = jnp.zeros_like(wide), taps.Padded(jnp.abs(lax.stop_gradient(wide)), 0)
    largest = taps.fold_taps(larger, zeros, [sizes], window, loops.unrolled)
    scale = power_of_two_above(jnp.maximum(largest * weight, abs(k) ** 0.5))
    prescale = 1 / scale
    squares = taps.sum_taps(
        square, zeros, [taps.Padded(wide, 0)], [prescale * weight], window, loops.unrolled
    )
    base = k * prescale * prescale + (squares if alpha >= 0 else -squares)
    half = _power(scale, -beta)
    return (wide * half * _power(base, -beta) * half)[..., 0].astype(x.dtype)


def _power(x: Array, exponent: float) -> Array:
    if exponent == -0.75:  # The default, without a logarithm.
        root = 1 / jnp.sqrt(x)
        return root * jnp.sqrt(root)
    return x**exponent
