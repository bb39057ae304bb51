"""A tiny sum pool on CPU and its gradient, each as one loop."""

import jax
import numpy as np
from jax import Array

from jaxact.lowering._core.dispatch import CPU, Candidate, Target, overruled
from jaxact.lowering._pooling import costs, inline, portable
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped


def _sum_pool(x: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    """No sum overflows in float64."""
    with jax.enable_x64(True):
        return portable.plain_sum(x.astype(np.float64), geometry, counted).astype(x.dtype)


def _declines(target: Target, x: Shaped, **_: object) -> str | None:
    if target.setting.implementation != "auto":
        return overruled(target)
    return None if x.dtype == np.float32 else "it is for float32"


def _gradient_declines(
    target: Target, dy: Shaped, *, geometry: Geometry, **_: object
) -> str | None:
    if target.setting.implementation != "auto":
        return overruled(target)
    if max(geometry.dilation) > 1:
        return "XLA may take the wrong entry of a dilated window"
    return inline.SUM_GRADIENT.declines(target, dy, geometry=geometry)


def _loses(target: Target, x: Shaped, *, geometry: Geometry, **_: object) -> str | None:
    is_tiny = costs.has_few_terms(target, x, geometry=geometry) is not None
    return None if is_tiny else "one loop is slow on so many values"


SUM = Candidate("float64", _sum_pool, CPU, _declines, _loses, niche=True)
SUM_GRADIENT = Candidate(
    "one_loop", inline.SUM_GRADIENT.run, CPU, _gradient_declines, _loses, niche=True
)
