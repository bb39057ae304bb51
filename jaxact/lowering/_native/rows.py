"""The attributes of the kernels that work on one contiguous row at a time."""

import math
from collections.abc import Sequence

from jaxact.lowering._native.call import Attribute
from jaxact.shapes._core.sizes import Shape


def row_length(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def row_attributes(shape: Shape, axes: Sequence[int]) -> dict[str, Attribute]:
    length = row_length(shape, axes)
    return {"rows": math.prod(shape) // length, "length": length}


def unsupported_rows(shape: Shape, axes: Sequence[int]) -> str | None:
    if any(shape[axis] > 1 and axis not in axes for axis in range(min(axes, default=0), 0)):
        return "the rows are not contiguous"
    return None
