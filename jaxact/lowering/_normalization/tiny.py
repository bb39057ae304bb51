"""Tiny normalisations on CPU, as one pass in float64, the way the kernels take it.

Their cost is the number of loops. The portable formula needs a dozen to keep float32 from
cancelling and overflowing, and float64 does neither. In a `scan` it takes up to five times as long.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.dispatch import CPU, Candidate, Target, overruled
from jaxact.lowering._normalization.operands import Moments
from jaxact.lowering._normalization.portable import prescale_for, scale_and_shift
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static, reduced_shape

_MOST_VALUES = 2**10


class _Statistics(NamedTuple):
    """In float64. The mean is `origin + shift`, where the origin is an entry of the sample."""

    origin: Array
    shift: Array
    var: Array

    @classmethod
    def of(cls, x: Array, axes: Sequence[int], centered: bool) -> "_Statistics":
        x = x.astype(np.float64)
        first = lax.slice(x, (0,) * x.ndim, reduced_shape(x.shape, axes))
        origin = first if centered else jnp.zeros_like(first)
        shift = (x - origin).mean(axes, keepdims=True) if centered else origin
        squares = jnp.square(x - origin).mean(axes, keepdims=True)
        return cls(origin, shift, jnp.maximum(squares - shift * shift, 0))

    def moments(self, least_spread: Array) -> Moments:
        center = (self.origin + self.shift).astype(np.float32)
        prescale = prescale_for(jnp.sqrt(self.var).astype(np.float32), center, least_spread)
        factor = prescale.astype(np.float64)
        mean = (self.origin - center.astype(np.float64) + self.shift) * factor
        var = self.var * factor * factor
        return Moments(prescale, center, mean.astype(np.float32), var.astype(np.float32))


def _moments(
    x: Array, least_spread: Array, *, axes: Sequence[int], centered: bool, **_: object
) -> Moments:
    with jax.enable_x64(True):
        return _Statistics.of(x, axes, centered).moments(least_spread)


def _inverse_spread(var: Array, eps: Array) -> Array:
    # With eps = 0, a constant row has nothing to scale.
    var = var + eps.astype(np.float64)
    return jnp.where(var == 0, 0, 1 / jnp.sqrt(var))


def _row_norm(
    x: Array,
    eps: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axes: Sequence[int],
    centered: bool,
    save: int,
) -> list[Array]:
    with jax.enable_x64(True):
        origin, shift, var = statistics = _Statistics.of(x, axes, centered)
        inverse = _inverse_spread(var, eps)
        z = ((x.astype(np.float64) - origin - shift) * inverse).astype(np.float32)
        prescale, center, mean, _ = statistics.moments(jnp.sqrt(jnp.abs(eps)))
        slope = (inverse / prescale.astype(np.float64)).astype(np.float32)
    y = scale_and_shift(z, scale, bias, x.dtype)
    return [y, prescale, center, slope, -mean * slope] if save else [y]


def _declines(target: Target, x: Shaped, *rest: Shaped, **_: object) -> str | None:
    if target.setting.implementation != "auto":
        return overruled(target)
    if rest[-1].dtype == np.bool_:
        return "it takes no mask"
    return "float64 has no wider type" if x.dtype == np.float64 else None


def loses(target: Target, x: Shaped, *_: Shaped, **__: object) -> str | None:
    values = target.examples * math.prod(x.shape)
    is_tiny = is_static(values) and values <= _MOST_VALUES
    return None if is_tiny else "on so many values, float64 costs more than further loops"


MOMENTS = Candidate("float64", _moments, CPU, _declines, loses, niche=True)
VALUE = Candidate("float64", _row_norm, CPU, _declines, loses, niche=True)
