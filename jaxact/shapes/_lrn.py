"""The shape rules of local response normalisation."""

from jaxact.shapes._core.axes import Abstract
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.sizes import Dim, is_static


def window_geometry(channels: Dim, size: int) -> Geometry:
    """The window as it slides along the channels, less what can only ever read padding."""
    before, after = size // 2, (size - 1) // 2
    if is_static(channels):
        before, after = min(before, channels - 1), min(after, channels - 1)
    return Geometry(
        inputs=(channels,),
        outputs=(channels,),
        window=(before + 1 + after,),
        stride=(1,),
        dilation=(1,),
        padding=((before, after),),
    )


def value(name: str, x: Abstract, **_: object) -> list[Abstract]:
    return [x]
