"""A change of layout through the transposition kernel."""

import math

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._layout import portable
from jaxact.lowering._native.call import call_kernel, native_candidate
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape, known_less

# XLA transposes up to this many values as fast, within the cache, and can fuse that.
_SMALL = 2**14


def may_gain(shape: Shape) -> bool:
    """Whether an array is large enough for the kernel to be worth a primitive."""
    return known_less(_SMALL, math.prod(shape))


def _move_channels(x: Array, *, rank: int, to_last: bool) -> Array:
    split = -rank if to_last else -1
    batch, rows, columns = x.shape[: -rank - 1], x.shape[-rank - 1 : split], x.shape[split:]
    (y,) = call_kernel(
        "transpose",
        [x],
        [ShapeDtypeStruct((*batch, *columns, *rows), x.dtype)],
        batch=math.prod(batch),
        rows=math.prod(rows),
        columns=math.prod(columns),
    )
    return y


def _why_not(x: Shaped, rank: int, to_last: bool) -> str | None:
    if x.shape[-rank - 1 if to_last else -1] == 1:
        return "a single channel does not move"
    return None if x.dtype == np.float32 else f"the kernel does not take {x.dtype}"


def _declines(target: Target, x: Shaped, *, rank: int, to_last: bool) -> str | None:
    return _why_not(x, rank, to_last)


def move_if_faster(x: Array, *, rank: int, to_last: bool) -> Array:
    """For a candidate that calls kernels anyway."""
    is_faster = may_gain(x.shape) and _why_not(x, rank, to_last) is None
    return (_move_channels if is_faster else portable.move_channels)(x, rank=rank, to_last=to_last)


MOVE_CHANNELS = native_candidate("transpose_kernel", _move_channels, _declines)
