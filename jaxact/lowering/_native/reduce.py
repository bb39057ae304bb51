"""The attributes of the kernels that are built on src/reduce.h."""

import itertools
import math
from collections.abc import Sequence

from jaxact.lowering._native.call import Attribute
from jaxact.shapes._core.sizes import Shape

# Kept and reduced axes in turn.
_AXES = ("outer", "rows", "kept", "inner")


def _merged(shape: Shape, axes: Sequence[int]) -> list[int]:
    """The sizes of the runs of kept and of reduced axes, ending in a reduced one."""
    sized = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    runs = itertools.groupby(sized, key=lambda axis: axis in axes)
    sizes = [math.prod(shape[axis] for axis in run) for _, run in runs]
    return [*sizes, 1] if sized and sized[-1] not in axes else sizes


def reduction_attributes(shape: Shape, axes: Sequence[int]) -> dict[str, Attribute]:
    sizes = _merged(shape, axes)
    return dict(zip(_AXES, [1] * (len(_AXES) - len(sizes)) + sizes, strict=True))


def unsupported_reduction(shape: Shape, axes: Sequence[int]) -> str | None:
    too_many = len(_merged(shape, axes)) > len(_AXES)
    return "reduced and kept axes alternate too often" if too_many else None
