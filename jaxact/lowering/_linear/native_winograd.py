"""3×3 convolutions and their gradients in Winograd's form, which src/winograd.h describes."""

import math
from functools import partial

import numpy as np
from jax import lax

from jaxact.lowering._core.dispatch import Candidate, Formula, Target
from jaxact.lowering._linear import native
from jaxact.lowering._linear.layouts import Unmoved
from jaxact.lowering._linear.products import with_epilogue
from jaxact.lowering._native.call import native_candidate
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import known_less
from jaxact.shapes._linear import Layer, Role

# A tile of 2×2 outputs takes this many products for each pair of channels.
_PRODUCTS_PER_TILE = 16
# Transforming one channel of a tile takes about as long as its products with this many others.
_TRANSFORM_CHANNELS = 8


def takes(role: Role, layer: Layer) -> Unmoved:
    # With more padding, a transposed convolution would copy rows that it does not read.
    is_tight = all(known_less(side, 3) for side in layer.geometry.padding[0])
    return Unmoved(read=is_tight or role != "data", written=True, kernel=True)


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


_convolve = with_epilogue(partial(native.convolve, "winograd"))

FORWARD = _candidate(partial(_convolve, transposed=False))
DATA_GRADIENT = _candidate(partial(_convolve, transposed=True))
KERNEL_GRADIENT = _candidate(partial(native.kernel_gradient, "winograd_kernel_grad"))
