"""The shape rule of a change of layout."""

from jaxact.shapes._core.axes import Abstract


def moved_channels(name: str, x: Abstract, *, rank: int, to_last: bool) -> Abstract:
    batch, image = x.axes[: -rank - 1], x.axes[-rank - 1 :]
    moved = (*image[1:], image[0]) if to_last else (image[-1], *image[:-1])
    return Abstract((*batch, *moved), x.dtype)
