"""Convolutions with narrow groups, through the kernels whose vectors span several groups."""

from functools import partial

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations.epilogue import Epilogue
from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._linear.costs import only_scales
from jaxact.lowering._linear.groups import repeat_channels, sum_channels, swap_channels
from jaxact.lowering._linear.native import declines
from jaxact.lowering._linear.products import with_epilogue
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
    x: Array,
    kernel: Array,
    bias: Array | None,
    epilogue: Epilogue,
    *,
    layer: Layer,
    dtype: np.dtype,
    transposed: bool = False,
) -> Array:
    """The kernel's call, which writes `layer.out_channels` channels either way."""
    # The kernel writes the type that it reads.
    is_final = x.dtype == dtype and not epilogue.needs_wide_result
    (x,) = _readable(layer, x if is_final else x.astype(np.float32))
    x = repeat_channels(x, layer.out_channels)
    shape = (layer.geometry.input_shape if transposed else layer.geometry.output_shape)(x.shape)
    y = epilogue.call_kernel(
        "depthwise",
        [x, kernel.astype(np.float32)],
        bias,
        layer.out_channels,
        ShapeDtypeStruct(shape, x.dtype),
        {**_attributes(x, layer), "transposed": transposed},
    )
    return y.astype(dtype)


def _data_gradient(
    dy: Array,
    kernel: Array,
    bias: Array | None,
    epilogue: Epilogue,
    *,
    layer: Layer,
    dtype: np.dtype,
) -> Array:
    if layer.in_channels > layer.groups:
        kernel = swap_channels(kernel, layer.groups)
    transposed = partial(_convolve, dy, kernel, layer=layer, transposed=True)
    if layer.in_channels == layer.out_channels:
        return transposed(bias, epilogue, dtype=dtype)
    dx = sum_channels(transposed(None, Epilogue(), dtype=np.dtype(np.float32)), layer.groups)
    dx = dx if bias is None else dx + to_rank(bias.astype(np.float32), dx.ndim)
    return epilogue(dx).astype(dtype)


def _kernel_gradient(x: Array, dy: Array, *, layer: Layer, dtype: np.dtype) -> Array:
    x, dy = _readable(layer, repeat_channels(x, layer.out_channels), dy)
    result = ShapeDtypeStruct(layer.kernel_shape, np.float32)
    (gradient,) = call_kernel("depthwise_kernel_grad", [x, dy], [result], **_attributes(x, layer))
    return gradient.astype(dtype)


def _declines(
    target: Target, *operands: Shaped, layer: Layer, dtype: np.dtype, **_: object
) -> str | None:
    if not _is_narrow(layer):
        return "the groups are too wide"
    return declines(target, *operands, layer=layer, dtype=dtype)


FORWARD = native_candidate(
    "depthwise_kernel", with_epilogue(_convolve), _declines, partial(only_scales, "forward")
)
DATA_GRADIENT = native_candidate("depthwise_kernel", with_epilogue(_data_gradient), _declines)
KERNEL_GRADIENT = native_candidate("depthwise_kernel", _kernel_gradient, _declines)
