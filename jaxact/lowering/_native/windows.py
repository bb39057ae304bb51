"""The attributes of the kernels that are built on src/windows.h."""

import math

from jaxact.lowering._native.call import Attribute
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape

_RANK = 3
# A kernel lists a window's taps and a stride's phases, so these are to stay small beside the data.
_LONGEST_LIST = 2**16


def window_attributes(
    x: Shaped, geometry: Geometry, *, keeps_images: bool = False
) -> dict[str, Attribute]:
    """The batch and the geometry, with three spatial axes."""
    batch = math.prod(geometry.batch(x.shape))
    if geometry.is_pointwise:  # All pixels are alike: make one long row.
        batch, joined = (batch, 1) if keeps_images else (1, batch)
        row = (joined * math.prod(geometry.inputs),)
        geometry = Geometry(inputs=row, outputs=row)

    def padded(sizes: Shape, neutral: int = 1) -> Shape:
        return (neutral,) * (_RANK - len(sizes)) + sizes

    return {
        "batch": batch,
        "inputs": padded(geometry.inputs),
        "outputs": padded(geometry.outputs),
        "window": padded(geometry.window),
        "stride": padded(geometry.stride),
        "dilation": padded(geometry.dilation),
        "low_padding": padded(geometry.low, 0),
    }


def unsupported_window(geometry: Geometry) -> str | None:
    if max((geometry.taps, *geometry.stride, *geometry.dilation)) > _LONGEST_LIST:
        return f"the window, stride or dilation is above {_LONGEST_LIST}"
    return None
