"""Moves data with `rank` spatial axes between its own layout and channels-last."""

from jax import Array

from jaxact.lowering._layout import native, portable
from jaxact.primitives._layout import operators


def to_channels_last(x: Array, rank: int, channels_first: bool) -> Array:
    return _move(x, rank, to_last=True) if channels_first else x


def from_channels_last(x: Array, rank: int, channels_first: bool) -> Array:
    return _move(x, rank, to_last=False) if channels_first else x


def _move(x: Array, rank: int, to_last: bool) -> Array:
    if native.may_gain(x.shape):
        return operators.move_channels(x, rank=rank, to_last=to_last)
    return portable.move_channels(x, rank=rank, to_last=to_last)
