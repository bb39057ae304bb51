"""Turns a bare product into a lowering, which promotes, adds any bias and epilogue, and rounds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import jax
import numpy as np
from jax import Array, lax

from jaxact import _compat
from jaxact.lowering._activations.epilogue import Epilogue, Following
from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._core.dispatch import Formula
from jaxact.shapes._core.dtypes import accumulator_type, widest_accumulator
from jaxact.shapes._core.precision import is_float64
from jaxact.shapes._linear import Layer

# From `(x, kernel)` to y, from `(dy, kernel)` to dx, or from `(x, dy)` to the kernel's gradient.
Product: TypeAlias = Callable[[Array, Array, Layer], Array]


def with_epilogue(run: Formula) -> Formula:
    """Gives a primitive's optional operands to `run(a, b, bias, epilogue, **params)`."""

    def lowering(
        a: Array,
        b: Array,
        bias: Array | None = None,
        scale: Array | None = None,
        shift: Array | None = None,
        residual: Array | None = None,
        *,
        activation: Following | None = None,
        **params: object,
    ) -> Array | Sequence[Array]:
        return run(a, b, bias, Epilogue(scale, shift, activation, residual), **params)

    return lowering


def widening(product: Product) -> Formula:
    """The lowering that hands `product` half-precision operands in float32."""

    def multiply(a: Array, b: Array, layer: Layer, dtype: np.dtype) -> Array:
        wide = widest_accumulator(a.dtype, b.dtype, dtype)
        return _compat.fence_product(product(a.astype(wide), b.astype(wide), layer).astype(wide))

    return with_epilogue(partial(_lower, multiply))


def keeping_half(product: Product) -> Formula:
    """The lowering that keeps half precision half where it can, for the tensor cores.

    A layer with a `half_type` has its product rounded to that type before the bias is added. Only
    then does XLA make the two one kernel, with no float32 array in between.
    """

    def multiply(a: Array, b: Array, layer: Layer, dtype: np.dtype) -> Array:
        if layer.half_type is not None:
            return product(a.astype(layer.half_type), b.astype(layer.half_type), layer)
        wide = widest_accumulator(a.dtype, b.dtype, dtype)
        # A matrix product of half-precision operands can give float32, but a convolution cannot.
        fits = dtype == a.dtype or (layer.geometry.rank == 0 and wide == np.float32)
        if a.dtype != b.dtype or not fits:
            a, b = a.astype(wide), b.astype(wide)
        return product(a, b, layer).astype(wide)

    return with_epilogue(partial(_lower, multiply))


def _lower(
    multiply: Callable[[Array, Array, Layer, np.dtype], Array],
    a: Array,
    b: Array,
    bias: Array | None,
    epilogue: Epilogue,
    *,
    layer: Layer,
    dtype: np.dtype,
) -> Array:
    """The bias and the epilogue are applied in the type that `multiply` gives."""
    if is_float64(layer.precision):
        wide = np.promote_types(accumulator_type(a.dtype), np.float64)
        layer = layer._replace(precision=lax.Precision.HIGHEST, half_type=None)
        with jax.enable_x64(True):
            a, b = a.astype(wide), b.astype(wide)
            return _lower(multiply, a, b, bias, epilogue, layer=layer, dtype=dtype)
    result = multiply(a, b, layer, dtype)
    if bias is not None:
        result += to_rank(bias.astype(result.dtype), result.ndim)
    return epilogue(result).astype(dtype)
