"""Convolutions with narrow groups, through the kernels whose vectors span several groups."""

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._core.dispatch import Candidate, Declines, Formula, Target
from jaxact.lowering._linear.groups import repeat_channels, sum_channels, swap_channels
from jaxact.lowering._linear.native import declines_forward, declines_gradient, float32_bias
from jaxact.lowering._native.call import (
    Attribute,
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    native_candidate,
)
from jaxact.lowering._native.windows import window_attributes
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer

# From this channel multiplier on, one channel's outputs fill the matrix kernel's vectors.
_WIDE_MULTIPLIER = 8


def _is_narrow(layer: Layer) -> bool:
    inputs, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    if layer.groups == 1:
        return inputs == outputs == 1
    return outputs < _WIDE_MULTIPLIER if inputs == 1 else inputs == outputs and inputs in (2, 4)


def _readable(layer: Layer, *data: Array) -> list[Array]:
    """The data in a type that the kernels read: bfloat16 only with one channel to a group."""
    if layer.in_channels == layer.groups:
        return in_kernel_type(*data)
    return [x.astype(np.float32) for x in data]


def _attributes(data: Array, layer: Layer) -> dict[str, Attribute]:
    return {
        **window_attributes(data, layer.geometry),
        "channels": layer.out_channels,
        "group_size": layer.in_channels // layer.groups,
        "bfloat16": is_bfloat16(data),
    }


def _convolve(
    x: Array, kernel: Array, bias: Array | None, layer: Layer, dtype: np.dtype, *, transposed: bool
) -> Array:
    """The kernel's call, for an x with `layer.out_channels` channels."""
    # The kernel writes the type that it reads.
    (x,) = _readable(layer, x if x.dtype == dtype else x.astype(np.float32))
    x = repeat_channels(x, layer.out_channels)
    shape = (layer.geometry.input_shape if transposed else layer.geometry.output_shape)(x.shape)
    (y,) = call_kernel(
        "depthwise",
        [x, kernel.astype(np.float32), float32_bias(bias, layer.out_channels)],
        [ShapeDtypeStruct(shape, x.dtype)],
        **_attributes(x, layer),
        transposed=transposed,
    )
    return y.astype(dtype)


def _forward(
    x: Array, kernel: Array, bias: Array | None = None, *, layer: Layer, dtype: np.dtype
) -> Array:
    return _convolve(x, kernel, bias, layer, dtype, transposed=False)


def _data_gradient(
    dy: Array, kernel: Array, bias: Array | None = None, *, layer: Layer, dtype: np.dtype
) -> Array:
    if layer.in_channels > layer.groups:
        kernel = swap_channels(kernel, layer.groups)
    if layer.in_channels == layer.out_channels:
        return _convolve(dy, kernel, bias, layer, dtype, transposed=True)
    repeated = _convolve(dy, kernel, None, layer, np.dtype(np.float32), transposed=True)
    dx = sum_channels(repeated, layer.groups)
    return (dx + to_rank(float32_bias(bias, layer.in_channels), dx.ndim)).astype(dtype)


def _kernel_gradient(x: Array, dy: Array, *, layer: Layer, dtype: np.dtype) -> Array:
    x, dy = _readable(layer, repeat_channels(x, layer.out_channels), dy)
    result = ShapeDtypeStruct(layer.kernel_shape, np.float32)
    (gradient,) = call_kernel("depthwise_kernel_grad", [x, dy], [result], **_attributes(x, layer))
    return gradient.astype(dtype)


def _candidate(run: Formula, matrix_kernel_declines: Declines) -> Candidate:
    def declines(target: Target, *operands: Shaped, layer: Layer, dtype: np.dtype) -> str | None:
        if not _is_narrow(layer):
            return "the groups are too wide"
        return matrix_kernel_declines(target, *operands, layer=layer, dtype=dtype)

    return native_candidate("depthwise_kernel", run, declines)


FORWARD = _candidate(_forward, declines_forward)
DATA_GRADIENT = _candidate(_data_gradient, declines_gradient)
KERNEL_GRADIENT = _candidate(_kernel_gradient, declines_gradient)
