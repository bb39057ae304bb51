"""LRN's gradient in closed form, which writes fewer arrays than the derivative does.

With `b = k + alpha / size * sum(x**2)` over each window, it is

    dx = dy * b**-beta - 2 * beta * alpha / size * x * sum(dy * x * b**(-beta - 1)),

where the sum is over the windows that hold the entry.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._core import loops, taps
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import GPU, Candidate
from jaxact.lowering._lrn.portable import Windows
from jaxact.shapes._lrn import window_geometry


def _gradient(
    dy: Array, x: Array, *, size: int, alpha: float, beta: float, k: float, **_: object
) -> list[Array]:
    wide = widen(x)[..., None]
    windows = Windows.of(wide, size, alpha, k)
    direct = windows.normalize(widen(dy)[..., None], beta)
    # Each x is multiplied by its window's factor first, so that no product overflows.
    shared = direct * (wide * windows.factor) / windows.base

    def term(_: loops.Index, shared: Array, factor: Array, own: Array) -> Array:
        return shared * (own * factor)

    mirrored = window_geometry(x.shape[-1], size).mirrored()
    neighbours = [taps.Padded(shared, 0), taps.Padded(windows.factor, 0)]
    total = taps.sum_taps(term, jnp.zeros_like(wide), neighbours, [wide], mirrored, loops.unrolled)
    return [(direct - 2 * beta * math.copysign(1, alpha) * total)[..., 0].astype(x.dtype)]


GRADIENT = Candidate("closed_form", _gradient, GPU)
