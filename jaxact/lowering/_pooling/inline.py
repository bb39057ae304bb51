"""Pooling as JAX's own reductions: for `implementation("inline")`, and for a TPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core import loops
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import UNTUNED, Candidate, Target
from jaxact.lowering._core.taps import Padded, fold_taps
from jaxact.lowering._pooling import portable
from jaxact.lowering._pooling.divisors import divide
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static


def sum_pool(x: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    return divide(portable.reduce_windows(widen(x), 0, lax.add, geometry), counted).astype(x.dtype)


def argmax(x: Array, *, geometry: Geometry) -> tuple[Array, Array]:
    fixed, taps = portable.argmax(lax.stop_gradient(x), geometry=geometry, unroll=loops.unrolled)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return fixed, taps
    picked = portable.max_pool_tangent(widen(x), taps, geometry=geometry, unroll=loops.unrolled)
    return jnp.where(taps < 0, fixed, picked.astype(x.dtype)), taps


def max_pool(x: Array, *, geometry: Geometry) -> Array:
    """A small window tap by tap, since neither `jet` nor onnxruntime takes JAX's own maximum."""
    is_small = is_static(*geometry.window) and geometry.taps <= loops.MOST_UNROLLED
    is_dilated = max(geometry.dilation) > 1  # For that, JAX's own has no gradient.
    if not (is_small or is_dilated) or not jnp.issubdtype(x.dtype, jnp.floating):
        return portable.max_pool(x, geometry=geometry)

    def larger(best: Array, _: loops.Index, value: Array) -> Array:
        return jnp.where((value > best) | (value != value), value, best)

    wide = widen(x)
    lowest = jnp.full(geometry.output_shape(x.shape), -np.inf, wide.dtype)
    return fold_taps(larger, lowest, [Padded(wide, -np.inf)], geometry, loops.unrolled).astype(
        x.dtype
    )


def lp_pool(x: Array, *, geometry: Geometry, p: float) -> Array:
    powers = portable.abs_power(widen(x), p)
    total = sum_pool(powers, geometry=geometry, counted=None)
    return portable.abs_power(total, 1 / p).astype(x.dtype)


def _sum_gradient(dy: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    x = jax.ShapeDtypeStruct(geometry.input_shape(dy.shape), dy.dtype)
    return jax.linear_transpose(partial(sum_pool, geometry=geometry, counted=counted), x)(dy)[0]


def _declines(target: Target, dy: Shaped, *, geometry: Geometry, **_: object) -> str | None:
    if not is_static(*geometry.inputs, *geometry.window):
        return "JAX has no gradient for symbolic sizes"
    return "so long a sum would drift" if geometry.taps > loops.LONGEST_RUN else None


SUM_GRADIENT = Candidate("as_in_jax", _sum_gradient, UNTUNED, _declines)
