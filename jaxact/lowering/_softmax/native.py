"""Softmax and log-softmax through the row kernels."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native.call import (
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    is_tiny,
    native_candidate,
    unsupported_type,
)
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape

# With fewer entries after the axis, the kernel transposes the data, which it does in float32 only.
LEAST_COLUMNS = 16


def _span(axes: Sequence[int]) -> tuple[int, int]:
    return min(axes, default=0), max(axes, default=-1) + 1


def slabs_of(shape: Shape, axes: Sequence[int]) -> dict[str, int]:
    start, stop = (len(shape) + axis for axis in _span(axes))
    parts = {"outer": shape[:start], "length": shape[start:stop], "inner": shape[stop:]}
    return {name: math.prod(part) for name, part in parts.items()}


def _float32(scale: Array | None) -> Array:
    return jnp.asarray(1 if scale is None else scale, np.float32)


def value(x: Array, scale: Array | None = None, *, log: bool, axes: Sequence[int]) -> Array:
    slabs = slabs_of(x.shape, axes)
    (data,) = in_kernel_type(x.astype(np.float32) if 1 < slabs["inner"] < LEAST_COLUMNS else x)
    (y,) = call_kernel(
        "softmax",
        [data, _float32(scale)],
        [ShapeDtypeStruct(x.shape, data.dtype)],
        **slabs,
        log=log,
        bfloat16=is_bfloat16(data),
    )
    return y.astype(x.dtype)


def _gradient(
    dy: Array, y: Array, scale: Array | None = None, *, log: bool, axes: Sequence[int]
) -> Array:
    (dx,) = call_kernel(
        "softmax_grad",
        [dy.astype(np.float32), y.astype(np.float32), _float32(scale)],
        [ShapeDtypeStruct(y.shape, np.float32)],
        **slabs_of(y.shape, axes),
        log=log,
    )
    return dx.astype(dy.dtype)


def declines(
    target: Target, x: Shaped, *_: Shaped, axes: Sequence[int], **__: object
) -> str | None:
    if any(x.shape[axis] > 1 and axis not in axes for axis in range(*_span(axes))):
        return "the axes are not adjacent"
    return unsupported_type(x.dtype)


SOFTMAX = native_candidate("row_kernel", partial(value, log=False), declines, is_tiny)
LOG_SOFTMAX = native_candidate("row_kernel", partial(value, log=True), declines, is_tiny)
SOFTMAX_GRADIENT = native_candidate("row_kernel", partial(_gradient, log=False), declines, is_tiny)
LOG_SOFTMAX_GRADIENT = native_candidate(
    "row_kernel", partial(_gradient, log=True), declines, is_tiny
)
