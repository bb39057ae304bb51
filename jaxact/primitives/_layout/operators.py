"""The primitive that moves the channel axis, because XLA's CPU transposition is slow."""

from jax import Array

from jaxact.lowering._layout import candidates
from jaxact.primitives._core.operator import Operator, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes import _layout as shapes


def _transpose(cotangent: Array, _: Linear, *, rank: int, to_last: bool) -> Tangents:
    return [move_channels.bind(cotangent, rank=rank, to_last=not to_last)]


move_channels: Operator = define(
    "move_channels",
    shape_rule=shapes.moved_channels,
    candidates=candidates.MOVE_CHANNELS,
    transpose=_transpose,
    splits=lambda x, **_: x.axes,
)
