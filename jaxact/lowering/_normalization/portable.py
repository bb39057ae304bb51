"""Moments, the affine map that applies them, and its gradient. operands.py defines `u`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.arrays import power_of_two_above, to_rank, widen
from jaxact.lowering._normalization.operands import Moments
from jaxact.shapes._core.sizes import Shape

# `center * prescale` stays this many binades below overflow.
_HEADROOM_BITS = 8


def deviation(x: Array, prescale: Array, center: Array) -> Array:
    """`u`. Scaling comes first and is exact: x - center itself may overflow."""
    return widen(x) * prescale - center * prescale


def prescale_for(spread: Array, center: Array, least_spread: Array | float) -> Array:
    """The prescale for deviations up to `spread` or `least_spread`."""
    headroom = jnp.abs(center) * 2.0 ** (_HEADROOM_BITS - jnp.finfo(center.dtype).maxexp)
    return 1 / power_of_two_above(jnp.maximum(jnp.maximum(spread, headroom), least_spread))


def count_entries(shape: Shape, mask: Array | None, axes: Sequence[int], dtype: np.dtype) -> Array:
    if mask is None:
        return jnp.asarray(math.prod(shape[axis] for axis in axes), dtype)
    return mask.sum(axes, dtype, keepdims=True)


class Sample(NamedTuple):
    """The unmasked entries of `x` along `axes`."""

    x: Array
    mask: Array | None
    axes: Sequence[int]

    def mean(self, values: Array) -> Array:
        """0 where there are no entries."""
        count = count_entries(self.x.shape, self.mask, self.axes, self.x.dtype)
        return values.sum(self.axes, keepdims=True, where=self.mask) / jnp.maximum(count, 1)

    def bounds(self) -> tuple[Array, Array]:
        """The least and the largest entry, or zeros where there are none."""
        low = self.x.min(self.axes, keepdims=True, where=self.mask, initial=np.inf)
        high = self.x.max(self.axes, keepdims=True, where=self.mask, initial=-np.inf)
        return jnp.where(low > high, 0, low), jnp.where(low > high, 0, high)


def _refined_mean(sample: Sample, prescale: Array, middle: Array) -> Array:
    """The mean to the last bit, in a pass of its own."""
    return middle + sample.mean(deviation(sample.x, prescale, middle)) / prescale


def moments(
    x: Array,
    least_spread: Array,
    mask: Array | None = None,
    *,
    axes: Sequence[int],
    centered: bool,
    find_center: Callable[[Sample, Array, Array], Array] = _refined_mean,
    **_: object,
) -> Moments:
    """Without `centered`, the center and the mean are 0 and the variance is the mean square."""
    sample = Sample(widen(x), mask, axes)
    low, high = sample.bounds()
    if not centered:
        zero = jnp.zeros_like(low)
        prescale = prescale_for(jnp.maximum(high, -low), zero, least_spread)
        return Moments(prescale, zero, zero, sample.mean(jnp.square(sample.x * prescale)))

    middle = low / 2 + high / 2
    prescale = prescale_for(high / 2 - low / 2, middle, least_spread)
    center = jnp.clip(find_center(sample, prescale, middle), low, high)
    u = deviation(sample.x, prescale, center)
    mean = sample.mean(u)
    return Moments(prescale, center, mean, jnp.maximum(sample.mean(u * u) - mean * mean, 0))


def affine(
    x: Array,
    prescale: Array,
    center: Array,
    slope: Array,
    intercept: Array,
    *,
    dtype: np.dtype,
    activation: Following | None = None,
    **_: object,
) -> Array:
    y = deviation(x, prescale, center) * slope + intercept
    return (y if activation is None else activation(y)).astype(dtype)


def scale_and_shift(z: Array, scale: Array, bias: Array | None, dtype: np.dtype) -> Array:
    """A layer or RMS normalisation's result, from the standardised rows."""
    y = z * to_rank(scale, z.ndim)
    return (y if bias is None else y + to_rank(bias, z.ndim)).astype(dtype)


def affine_gradient(
    dy: Array, x: Array, prescale: Array, center: Array, *, axes: Sequence[int], **_: object
) -> list[Array]:
    dy = dy.astype(prescale.dtype)
    weighted = dy * deviation(x, prescale, center)
    return [weighted.sum(axes, keepdims=True), dy.sum(axes, keepdims=True)]
