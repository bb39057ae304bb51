"""What the kernels that are built on src/planes.h take."""

import math

from jaxact.lowering._native import machine
from jaxact.lowering._native.windows import unsupported_window
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.sizes import known_less

# Each channel and each phase of the stride has a buffer of scratch space.
_MOST_BUFFERS = 1024
_LEAST_WIDTH, _LEAST_PIXELS = 12, 48


def unsupported_planes(geometry: Geometry, channels: int) -> str | None:
    if geometry.rank > 2:
        return "the kernel takes at most two spatial axes"
    if math.prod(geometry.stride) * channels > _MOST_BUFFERS:
        return "the channels and the stride need too many buffers"
    # A buffer holds at least a few windows, with the inputs that their dilation skips.
    if math.prod(geometry.extent) * channels > machine.current().l2_floats // 2:
        return "a window does not fit in the cache"
    return unsupported_window(geometry)


def fills_vectors(geometry: Geometry) -> bool:
    """Whether an image is large enough to repay copying it into buffers."""
    return known_less(_LEAST_WIDTH - 1, geometry.inputs[-1]) and known_less(
        _LEAST_PIXELS - 1, math.prod(geometry.outputs)
    )
