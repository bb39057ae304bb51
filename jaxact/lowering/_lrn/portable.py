"""Local response normalisation along the last axis."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core import taps
from jaxact.lowering._core.arrays import power_of_two_above, widen
from jaxact.shapes._lrn import window_geometry


def lrn(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    """Each window is scaled by a power of two of its own, so that no square overflows."""
    window = window_geometry(x.shape[-1], size)
    wide = widen(x)[..., None]

    def fold(combine: Callable[[Array, Array], Array], operand: Array) -> Array:
        return taps.fold_taps(
            lambda total, _, value: combine(total, value),
            jnp.zeros_like(operand),
            [taps.Padded(operand, 0)],
            window,
            taps.unrolled,
        )

    # Each term of k + sum((weight * x)**2) is at most scale**2.
    weight = abs(alpha / size) ** 0.5
    largest = fold(jnp.maximum, jnp.abs(lax.stop_gradient(wide)))
    scale = power_of_two_above(jnp.maximum(largest * weight, abs(k) ** 0.5))
    prescale = 1 / scale
    squares = fold(lambda total, value: total + jnp.square(value * (prescale * weight)), wide)
    base = k * prescale * prescale + (squares if alpha >= 0 else -squares)
    half = _power(scale, -beta)
    return (wide * half * _power(base, -beta) * half)[..., 0].astype(x.dtype)


def _power(x: Array, exponent: float) -> Array:
    if exponent == -0.75:  # The default, without a logarithm.
        root = 1 / jnp.sqrt(x)
        return root * jnp.sqrt(root)
    return x**exponent
