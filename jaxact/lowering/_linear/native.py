"""Dense and convolution through the kernels of the implicit matrix product, and a bias's sum."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native.call import (
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    native_candidate,
    unsupported_type,
)
from jaxact.lowering._native.reduce import reduction_attributes
from jaxact.lowering._native.windows import unsupported_window, window_attributes
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer

# On fewer rows, XLA's product is faster than packing a dense layer's kernel. XLA's gradients
# transpose an operand first, and so win only on a single row.
_LEAST_FORWARD_ROWS = 24
_LEAST_GRADIENT_ROWS = 2

_FLOAT32_ALGORITHMS = (lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.F32_F32_F32)


def float32_bias(bias: Array | None, channels: int) -> Array:
    return jnp.zeros(channels, np.float32) if bias is None else bias.astype(np.float32)


def _convolve(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    transposed: bool,
    layer: Layer,
    dtype: np.dtype,
) -> Array:
    geometry = layer.geometry
    pixels = geometry.inputs if transposed else geometry.outputs
    channels = layer.in_channels if transposed else layer.out_channels
    (y,) = call_kernel(
        "conv",
        [x.astype(np.float32), kernel.astype(np.float32), float32_bias(bias, channels)],
        [ShapeDtypeStruct((*geometry.batch(x.shape), *pixels, channels), np.float32)],
        **window_attributes(x, geometry),
        transposed=transposed,
        groups=layer.groups,
        read_per_group=x.shape[-1] // layer.groups,
        written_per_group=channels // layer.groups,
    )
    return y.astype(dtype)


def _kernel_gradient(x: Array, dy: Array, *, layer: Layer, dtype: np.dtype) -> Array:
    (gradient,) = call_kernel(
        "conv_kernel_grad",
        [x.astype(np.float32), dy.astype(np.float32)],
        [ShapeDtypeStruct(layer.kernel_shape, np.float32)],
        **window_attributes(x, layer.geometry),
        groups=layer.groups,
        read_per_group=layer.in_channels // layer.groups,
        written_per_group=layer.out_channels // layer.groups,
    )
    return gradient.astype(dtype)


def _bias_gradient(dy: Array, *, dtype: np.dtype) -> Array:
    (data,) = in_kernel_type(dy)
    (gradient,) = call_kernel(
        "bias_grad",
        [data],
        [ShapeDtypeStruct(dy.shape[-1:], np.float32)],
        **reduction_attributes(dy.shape, range(-dy.ndim, -1)),
        bfloat16=is_bfloat16(data),
    )
    return gradient.astype(dtype)


def _declines(
    least_rows: int, target: Target, *operands: Shaped, layer: Layer, dtype: np.dtype
) -> str | None:
    if layer.geometry.rank == 0 and math.prod(operands[0].shape[:-1]) < least_rows:
        return "so few rows do not repay packing the operands"
    if (
        isinstance(layer.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and layer.precision not in _FLOAT32_ALGORITHMS
    ):
        return "the precision names another algorithm than float32's"
    dtypes = (x.dtype for x in operands)
    return unsupported_type(*dtypes, dtype) or unsupported_window(layer.geometry)


def _bias_declines(target: Target, dy: Shaped, *, dtype: np.dtype) -> str | None:
    return unsupported_type(dy.dtype, dtype)


declines_forward = partial(_declines, _LEAST_FORWARD_ROWS)
declines_gradient = partial(_declines, _LEAST_GRADIENT_ROWS)

FORWARD = native_candidate("matrix_kernel", partial(_convolve, transposed=False), declines_forward)
DATA_GRADIENT = native_candidate(
    "matrix_kernel", partial(_convolve, transposed=True), declines_gradient
)
KERNEL_GRADIENT = native_candidate("matrix_kernel", _kernel_gradient, declines_gradient)
BIAS_GRADIENT = native_candidate("reduction_kernel", _bias_gradient, _bias_declines)
