"""Which of the plane kernel, the window kernel and XLA is the fastest at a pool."""

import math
from functools import partial

from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native.planes import fills_vectors
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static

# XLA runs a program of so little work, with no call and no branch, on the caller's own thread.
_MOST_TINY_TERMS = 2**10
# The window kernel's vectors hold channels. With the fewer of these it is slow on any image.
_FEW_CHANNELS, _VERY_FEW_CHANNELS = 7, 3
_LEAST_PIXELS = 16


def has_few_terms(
    target: Target,
    x: Shaped,
    *_: Shaped,
    geometry: Geometry,
    most: int = _MOST_TINY_TERMS,
    **__: object,
) -> str | None:
    terms = target.examples * math.prod(geometry.output_shape(x.shape)) * geometry.taps
    is_few = is_static(terms) and terms <= most
    return "so few values are best left to the plain formula" if is_few else None


# The plain formula of a maximum is XLA's own loop.
has_few_comparisons = partial(has_few_terms, most=2**11)


def is_short(target: Target, x: Shaped, *_: Shaped, geometry: Geometry, **__: object) -> str | None:
    if x.shape[-1] <= _VERY_FEW_CHANNELS and math.prod(geometry.inputs) < _LEAST_PIXELS:
        return "neither the channels nor the image fill a vector"
    return None


def planes_lose(
    target: Target, x: Shaped, *_: Shaped, geometry: Geometry, **__: object
) -> str | None:
    if x.shape[-1] > _FEW_CHANNELS:
        return "there are enough channels to fill the vectors"
    if x.shape[-1] > _VERY_FEW_CHANNELS and not fills_vectors(geometry):
        return "the image is too small to fill the vectors"
    return None
