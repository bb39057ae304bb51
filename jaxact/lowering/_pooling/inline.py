"""Pooling as JAX's own reductions: for `implementation("inline")`, and for swaps on a TPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core import loops
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import (
    Candidate,
    Formula,
    Target,
    as_in_jax,
)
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


def _max_and_taps(x: Array, *, geometry: Geometry) -> tuple[Array, Array]:
    """Only forward mode reads the taps."""
    _, taps = portable.argmax(x, geometry=geometry, unroll=loops.unrolled)
    return portable.max_pool(x, geometry=geometry), taps


def _max_gradient(dy: Array, _: Array, x: Array, *, geometry: Geometry) -> Array:
    return jax.vjp(partial(portable.max_pool, geometry=geometry), x)[1](dy)[0]


def _max_declines(target: Target, *operands: Shaped, geometry: Geometry) -> str | None:
    if max(geometry.dilation) > 1 or not is_static(*geometry.window):
        return "JAX has no gradient for a dilated or a symbolic window"
    return "the input was not kept" if len(operands) < 3 else None


def without_input(candidate: Candidate) -> Candidate:
    """For a derivative of the maximum, which a swap also gives the input that JAX's would keep."""
    run: Formula = candidate.run
    return candidate._replace(run=lambda change, taps, *_, **params: run(change, taps, **params))


SUM = as_in_jax(sum_pool)
SUM_GRADIENT = as_in_jax(_sum_gradient)
ARGMAX = as_in_jax(_max_and_taps)
MAX_GRADIENT = as_in_jax(_max_gradient, _max_declines)
