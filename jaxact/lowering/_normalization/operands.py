"""The operands of the normalisations' primitives, as records.

All work on `u = (x - center) * prescale`. The center is close to the mean, and the prescale is a
power of two that brings `u` near 1, so no variance cancels and no square overflows or underflows.
Both only choose coordinates, and so have no derivative.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

# Layer and RMS normalisation take `(x, eps, scale)`, and layer normalisation then a bias.
X, EPS, SCALE, BIAS = range(4)


class Moments(NamedTuple):
    """The mean and the variance of `u`."""

    prescale: Array
    center: Array
    mean: Array
    var: Array


class Coefficients(NamedTuple):
    """The affine map `u * slope + intercept`."""

    prescale: Array
    center: Array
    slope: Array
    intercept: Array


def split_saved(arrays: Sequence[Array]) -> tuple[Sequence[Array], Coefficients]:
    """A layer or RMS normalisation's operands, and what its forward pass saved after them."""
    count = len(Coefficients._fields)
    return arrays[:-count], Coefficients(*arrays[-count:])
