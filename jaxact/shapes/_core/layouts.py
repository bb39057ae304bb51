"""Where data has its channels: after the spatial axes, or before them."""

from typing import Literal, NamedTuple, TypeAlias, get_args

from jaxact.shapes._core.arguments import one_of
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.sizes import Dim, Shape

Layout: TypeAlias = Literal["channels_last", "channels_first"]


class ImageShape(NamedTuple):
    """A shape's parts, whatever its layout."""

    batch: Shape
    spatial: Shape
    channels: Dim

    def joined(self, channels_first: bool) -> Shape:
        if channels_first:
            return (*self.batch, self.channels, *self.spatial)
        return (*self.batch, *self.spatial, self.channels)


def is_channels_first(name: str, layout: Layout) -> bool:
    return one_of(name, "layout", layout, get_args(Layout)) == "channels_first"


def split_layout(name: str, shape: Shape, rank: int, channels_first: bool) -> ImageShape:
    """The parts of data with `rank` spatial axes."""
    if len(shape) <= rank:
        axes = "channels, *spatial" if channels_first else "*spatial, channels"
        raise ShapeError(
            f"{name}: x must have rank {rank + 1} or more, as (*batch, {axes}) with {rank} spatial "
            f"axes, got shape {shape}. Is the channel axis missing?"
        )
    batch, rest = shape[: -rank - 1], shape[-rank - 1 :]
    if channels_first:
        return ImageShape(batch, spatial=rest[1:], channels=rest[0])
    return ImageShape(batch, spatial=rest[:-1], channels=rest[-1])
