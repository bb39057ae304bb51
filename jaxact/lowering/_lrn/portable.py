"""Local response normalisation along the last axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core import loops, taps
from jaxact.lowering._core.arrays import power_of_two_above, widen
from jaxact.shapes._lrn import window_geometry


class Windows(NamedTuple):
    """Each one's `k + alpha / size * sum(x**2)`, as `base * scale**2`.

    The scale is a power of two of the window's own, so that no square overflows.
    """

    base: Array
    scale: Array
    factor: Array  # The base has the square of this times x, for each x in the window.

    @classmethod
    def of(cls, x: Array, size: int, alpha: float, k: float) -> "Windows":
        """For x of shape `(..., channels, 1)`."""
        window = window_geometry(x.shape[-2], size)

        def larger(largest: Array, _: loops.Index, value: Array) -> Array:
            return jnp.maximum(largest, value)

        def square(_: loops.Index, value: Array, factor: Array) -> Array:
            return jnp.square(value * factor)

        # Each term of k + sum((weight * x)**2) is at most scale**2.
        weight = abs(alpha / size) ** 0.5
        zeros, sizes = jnp.zeros_like(x), taps.Padded(jnp.abs(lax.stop_gradient(x)), 0)
        largest = taps.fold_taps(larger, zeros, [sizes], window, loops.unrolled)
        scale = power_of_two_above(jnp.maximum(largest * weight, abs(k) ** 0.5))
        prescale = 1 / scale
        factor = prescale * weight
        squares = taps.sum_taps(
            square, zeros, [taps.Padded(x, 0)], [factor], window, loops.unrolled
        )
        return cls(k * prescale * prescale + (squares if alpha >= 0 else -squares), scale, factor)

    def normalize(self, x: Array, beta: float) -> Array:
        half = _power(self.scale, -beta)
        return x * half * _power(self.base, -beta) * half


def lrn(x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    wide = widen(x)[..., None]
    return Windows.of(wide, size, alpha, k).normalize(wide, beta)[..., 0].astype(x.dtype)


def _power(x: Array, exponent: float) -> Array:
    if exponent == -0.75:  # The default, without a logarithm.
        root = 1 / jnp.sqrt(x)
        return root * jnp.sqrt(root)
    return x**exponent
