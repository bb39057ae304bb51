"""The gradient of a sum pool with stride 1, which is a sum pool itself."""

import math

from jax import Array

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import GPU, Candidate, Target
from jaxact.lowering._pooling.divisors import divide
from jaxact.lowering._pooling.portable import window_sums
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static


def _gradient(dy: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    return window_sums(divide(widen(dy), counted), geometry.mirrored()).astype(dy.dtype)


def _declines(target: Target, dy: Shaped, *, geometry: Geometry, **_: object) -> str | None:
    if any(step != 1 for step in geometry.stride):
        return "the stride is not 1"
    pads = [pad for pair in geometry.mirrored().padding for pad in pair]
    return None if is_static(*pads) and min(pads) >= 0 else "a window may hold only padding"


def _loses(target: Target, dy: Shaped, *, geometry: Geometry, **_: object) -> str | None:
    sizes = math.prod(geometry.inputs), math.prod(geometry.outputs)
    if is_static(*sizes) and sizes[0] > 4 * sizes[1]:
        return "with so few windows, most taps would read padding"
    return None


SUM_GRADIENT = Candidate("mirrored", _gradient, GPU, _declines, _loses)
