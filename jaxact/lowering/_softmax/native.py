"""Softmax and log-softmax through the row kernels."""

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
    native_candidate,
    unsupported_type,
)
from jaxact.lowering._native.rows import row_attributes, unsupported_rows
from jaxact.shapes._core.operands import Shaped


def _float32(scale: Array | None) -> Array:
    return jnp.asarray(1 if scale is None else scale, np.float32)


def _value(x: Array, scale: Array | None = None, *, log: bool, axes: Sequence[int]) -> Array:
    (data,) = in_kernel_type(x)
    (y,) = call_kernel(
        "softmax",
        [data, _float32(scale)],
        [ShapeDtypeStruct(x.shape, data.dtype)],
        **row_attributes(x.shape, axes),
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
        **row_attributes(y.shape, axes),
        log=log,
    )
    return dx.astype(dy.dtype)


def _declines(
    target: Target, x: Shaped, *_: Shaped, axes: Sequence[int], **__: object
) -> str | None:
    return unsupported_rows(x.shape, axes) or unsupported_type(x.dtype)


SOFTMAX = native_candidate("row_kernel", partial(_value, log=False), _declines)
LOG_SOFTMAX = native_candidate("row_kernel", partial(_value, log=True), _declines)
SOFTMAX_GRADIENT = native_candidate("row_kernel", partial(_gradient, log=False), _declines)
LOG_SOFTMAX_GRADIENT = native_candidate("row_kernel", partial(_gradient, log=True), _declines)
