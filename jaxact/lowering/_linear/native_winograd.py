"""3×3 convolutions and their gradients in Winograd's form, which src/winograd.h describes."""

import math
from functools import partial

import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxact.lowering._activations.epilogue import Epilogue
from jaxact.lowering._core.dispatch import Candidate, Formula, Target
from jaxact.lowering._linear import native
from jaxact.lowering._linear.products import with_epilogue
from jaxact.lowering._native.call import native_candidate
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer

# A tile of 2×2 outputs takes this many products for each pair of channels.
_PRODUCTS_PER_TILE = 16
# Transforming one channel of a tile takes about as long as its products with this many others.
_TRANSFORM_CHANNELS = 8


def _convolve(
    x: Array,
    kernel: Array,
    bias: Array | None,
    epilogue: Epilogue,
    *,
    layer: Layer,
    dtype: np.dtype,
    transposed: bool,
) -> Array:
    shape = native.result_shape(x, layer, transposed)
    y = epilogue.call_kernel(
        "winograd",
        [x.astype(np.float32), kernel.astype(np.float32), native.float32_bias(bias, shape[-1])],
        ShapeDtypeStruct(shape, np.float32),
        **native.layer_attributes(x, layer, transposed),
        transposed=transposed,
    )
    return y.astype(dtype)


def _declines(
    target: Target, *operands: Shaped, layer: Layer, dtype: np.dtype, **_: object
) -> str | None:
    geometry = layer.geometry
    if (geometry.window, geometry.stride, geometry.dilation) != ((3, 3), (1, 1), (1, 1)):
        return "the window is not 3×3 with stride 1"
    if layer.groups > 1:
        return "the kernel takes no groups"
    sides = layer.precision if isinstance(layer.precision, tuple) else (layer.precision,)
    if lax.Precision.HIGHEST in sides:
        return "the highest precision keeps the direct form"
    return native.declines(target, *operands, layer=layer, dtype=dtype)


def _loses(target: Target, *_: Shaped, layer: Layer, **__: object) -> str | None:
    """Compares the work in one image, so that the form does not depend on the batch."""
    geometry = layer.geometry
    tiles = math.prod(-(-size // 2) for size in geometry.outputs)
    transforms = _TRANSFORM_CHANNELS * (1 / layer.in_channels + 1 / layer.out_channels)
    # The direct form skips the taps that meet padding.
    direct = math.prod(
        3 * axis.outputs - min(axis.low, 2) - min(axis.high, 2) for axis in geometry.axes
    )
    if _PRODUCTS_PER_TILE * tiles * (1 + transforms) > direct:
        return "with so few channels or pixels, the transforms cost more than they save"
    return None


def _candidate(run: Formula) -> Candidate:
    return native_candidate("winograd_kernel", run, _declines, _loses, niche=True)


FORWARD = _candidate(partial(with_epilogue(_convolve), transposed=False))
DATA_GRADIENT = _candidate(partial(with_epilogue(_convolve), transposed=True))
KERNEL_GRADIENT = _candidate(partial(native.kernel_gradient, "winograd_kernel_grad"))
