"""Moments in two passes over x, where the portable formula takes three."""

from functools import partial

from jax import Array

from jaxact.lowering._core.dispatch import GPU, Candidate
from jaxact.lowering._normalization import portable

# Scaled down by this, the sum of any array that fits in memory is finite.
_SHRINK = 2.0**-40


def _rough_mean(sample: portable.Sample, prescale: Array, middle: Array) -> Array:
    """The mean without the bounds, so that it shares their pass.

    It may be a few bits off, which matters only to data that differs in just those bits.
    """
    return sample.mean(sample.x * _SHRINK) * (1 / _SHRINK)


MOMENTS = Candidate("two_pass", partial(portable.moments, find_center=_rough_mean), GPU)
