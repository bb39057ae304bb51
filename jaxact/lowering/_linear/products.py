"""Turns a bare product into a lowering, which promotes, adds any bias and rounds once."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax import Array, lax

from jaxact import _compat
from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._core.dispatch import Formula
from jaxact.shapes._core.dtypes import accumulator_type, widest_accumulator
from jaxact.shapes._linear import Layer, is_float64

# From `(x, kernel)` to y, from `(dy, kernel)` to dx, or from `(x, dy)` to the kernel's gradient.
Product: TypeAlias = Callable[[Array, Array, Layer], Array]


def widening(product: Product) -> Formula:
    """The lowering that hands `product` half-precision operands in float32."""

    def run(
        a: Array, b: Array, bias: Array | None = None, *, layer: Layer, dtype: np.dtype
    ) -> Array:
        if is_float64(layer.precision):
            return _in_float64(run, a, b, bias, layer, dtype)
        wide = widest_accumulator(a.dtype, b.dtype, dtype)
        result = product(a.astype(wide), b.astype(wide), layer).astype(wide)
        return _biased(_compat.fence_product(result), bias).astype(dtype)

    return run


def keeping_half(product: Product) -> Formula:
    """The lowering that keeps half-precision operands half where it can, for the tensor cores."""

    def run(
        a: Array, b: Array, bias: Array | None = None, *, layer: Layer, dtype: np.dtype
    ) -> Array:
        if is_float64(layer.precision):
            return _in_float64(run, a, b, bias, layer, dtype)
        wide = widest_accumulator(a.dtype, b.dtype, dtype)
        # A matrix product of half-precision operands gives float32, but a convolution gives half.
        fits = dtype == a.dtype or (layer.geometry.rank == 0 and wide == np.float32)
        if a.dtype != b.dtype or not fits:
            a, b = a.astype(wide), b.astype(wide)
        return _biased(product(a, b, layer).astype(wide), bias).astype(dtype)

    return run


def _in_float64(
    run: Callable[..., Array], a: Array, b: Array, bias: Array | None, layer: Layer, dtype: np.dtype
) -> Array:
    """A lowering on float64 operands, with x64 on or off. Only the result is rounded."""
    wide = np.promote_types(accumulator_type(a.dtype), np.float64)
    with jax.enable_x64(True):
        layer = layer._replace(precision=lax.Precision.HIGHEST)
        return run(a.astype(wide), b.astype(wide), bias, layer=layer, dtype=dtype)


def _biased(result: Array, bias: Array | None) -> Array:
    return result if bias is None else result + to_rank(bias.astype(result.dtype), result.ndim)
