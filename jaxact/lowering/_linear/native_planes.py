"""Convolutions through the kernels whose vectors run along the image.

They serve channels-last data with few channels, and channels-first depthwise convolution.
"""

from functools import partial

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations.epilogue import Epilogue
from jaxact.lowering._core.dispatch import Candidate, Formula, Target
from jaxact.lowering._linear import costs, native
from jaxact.lowering._linear.groups import swap_channels
from jaxact.lowering._linear.layouts import ALL_MOVED, Unmoved
from jaxact.lowering._linear.products import with_epilogue
from jaxact.lowering._native.call import (
    Attribute,
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    native_candidate,
)
from jaxact.lowering._native.planes import unsupported_planes
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer, Role


def takes(role: Role, layer: Layer) -> Unmoved:
    is_planar = layer.is_depthwise and layer.out_channels == layer.groups
    return Unmoved(read=is_planar, written=is_planar)


def _attributes(
    data: Array, layer: Layer, unmoved: Unmoved, transposed: bool = False
) -> dict[str, Attribute]:
    if not unmoved.read:
        own = native.layer_attributes(data, layer, transposed)
        return {**own, "filters": 1, "bfloat16": is_bfloat16(data)}
    # Each channel is an image of its own.
    images = ShapeDtypeStruct((*data.shape, 1), data.dtype)
    own = native.layer_attributes(images, Layer(layer.geometry, 1, 1), transposed)
    return {**own, "filters": layer.groups, "bfloat16": is_bfloat16(data)}


def _convolve(
    x: Array,
    kernel: Array,
    bias: Array | None,
    epilogue: Epilogue,
    *,
    layer: Layer,
    dtype: np.dtype,
    transposed: bool,
    unmoved: Unmoved = ALL_MOVED,
) -> Array:
    # The kernel writes the type that it reads.
    is_final = x.dtype == dtype and not epilogue.needs_wide_result
    (x,) = in_kernel_type(x if is_final else x.astype(np.float32))
    channels = layer.in_channels if transposed else layer.out_channels
    kernel = swap_channels(kernel, layer.groups) if transposed else kernel
    y = epilogue.call_kernel(
        "plane_conv",
        [x, kernel.astype(np.float32)],
        bias,
        channels,
        ShapeDtypeStruct(native.result_shape(x, layer, transposed, unmoved.written), x.dtype),
        {**_attributes(x, layer, unmoved, transposed), "transposed": transposed},
    )
    return y.astype(dtype)


def _kernel_gradient(
    x: Array, dy: Array, *, layer: Layer, dtype: np.dtype, unmoved: Unmoved = ALL_MOVED
) -> Array:
    x, dy = in_kernel_type(x, dy)
    result = ShapeDtypeStruct(layer.kernel_shape, np.float32)
    (gradient,) = call_kernel(
        "plane_conv_kernel_grad", [x, dy], [result], **_attributes(x, layer, unmoved)
    )
    return gradient.astype(dtype)


def _declines(
    target: Target,
    *operands: Shaped,
    layer: Layer,
    dtype: np.dtype,
    unmoved: Unmoved = ALL_MOVED,
    **_: object,
) -> str | None:
    if unmoved.read and layer.geometry.is_pointwise:
        return "the convolution only scales each channel"
    channels = 1 if unmoved.read else max(layer.in_channels, layer.out_channels)
    reason = native.declines(target, *operands, layer=layer, dtype=dtype)
    return reason or unsupported_planes(layer.geometry, channels)


def _candidate(role: Role, run: Formula) -> Candidate:
    return native_candidate(
        "plane_kernel", run, _declines, partial(costs.plane_kernel_loses, role), niche=True
    )


FORWARD = _candidate("forward", partial(with_epilogue(_convolve), transposed=False))
DATA_GRADIENT = _candidate("data", partial(with_epilogue(_convolve), transposed=True))
KERNEL_GRADIENT = _candidate("kernel", _kernel_gradient)
