"""Layer and RMS normalisation through the kernels that read each row once."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.arrays import sum_to_shape
from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native import machine
from jaxact.lowering._native.call import (
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    is_tiny,
    native_candidate,
    unsupported_type,
)
from jaxact.lowering._native.rows import row_attributes, row_length, unsupported_rows
from jaxact.lowering._normalization import closed_form
from jaxact.lowering._normalization.native import statistic_type
from jaxact.lowering._normalization.operands import BIAS, EPS, SCALE, Coefficients, X, split_saved
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape, other_axes, reduced_shape


def _row_shape(x: Array, axes: Sequence[int]) -> Shape:
    return reduced_shape(x.shape, other_axes(x.ndim, axes))


def _value(
    x: Array,
    eps: Array,
    *parameters: Array,
    axes: Sequence[int],
    centered: bool,
    save: int,
    **_: object,
) -> list[Array]:
    (data,) = in_kernel_type(x)
    saved = [statistic_type(x, axes)] * len(Coefficients._fields) if save else []
    y, *coefficients = call_kernel(
        "row_norm",
        [data, eps, *(jnp.broadcast_to(p, _row_shape(x, axes)) for p in parameters)],
        [ShapeDtypeStruct(x.shape, data.dtype), *saved],
        **row_attributes(x.shape, axes),
        centered=centered,
        save=bool(save),
        bfloat16=is_bfloat16(data),
    )
    return [y.astype(x.dtype), *coefficients]


def _gradient(
    dy: Array, *rest: Array, axes: Sequence[int], centered: bool, wanted: Sequence[int], **_: object
) -> list[Array]:
    (x, _eps, scale, *_bias), coefficients = split_saved(rest)
    row_shape = _row_shape(x, axes)
    # The kernel gives the bias's gradient only together with the scale's.
    summed = [SCALE, BIAS] if BIAS in wanted else [SCALE] if SCALE in wanted else []
    data = in_kernel_type(dy, x)
    dx, *sums = call_kernel(
        "row_norm_grad",
        [*data, jnp.broadcast_to(scale, row_shape), *coefficients],
        [
            ShapeDtypeStruct(x.shape, data[0].dtype),
            *[ShapeDtypeStruct(row_shape, np.float32)] * len(summed),
        ],
        **row_attributes(x.shape, axes),
        centered=centered,
        parameters=len(summed),
        bfloat16=is_bfloat16(data[0]),
    )
    cotangents = {X: dx.astype(x.dtype)}
    for index, total in zip(summed, sums, strict=True):
        cotangents[index] = sum_to_shape(total, rest[index].shape)
    return [cotangents[index] for index in wanted]


def _declines(
    target: Target,
    x: Shaped,
    eps: Shaped,
    *parameters: Shaped,
    axes: Sequence[int],
    wanted: Sequence[int] = (),
    **__: object,
) -> str | None:
    if any(p.shape[axis] > 1 for p in parameters for axis in other_axes(len(p.shape), axes)):
        return "the scale or the bias differs between rows"
    if EPS in wanted:
        return "the kernel gives no gradient by eps"
    # A longer row has left the cache before its second loop, and is too much for one task.
    if row_length(x.shape, axes) > machine.current().l2_floats:
        return "a row does not fit in the cache"
    return unsupported_rows(x.shape, axes) or unsupported_type(x.dtype)


def _value_declines(
    target: Target, x: Shaped, *rest: Shaped, axes: Sequence[int], **_: object
) -> str | None:
    if x.dtype == np.float16:
        return "the kernel would need float32 copies of both x and y"
    return _declines(target, x, *rest, axes=axes)


def _gradient_declines(
    target: Target,
    dy: Shaped,
    *rest: Shaped,
    axes: Sequence[int],
    wanted: Sequence[int],
    **_: object,
) -> str | None:
    return _declines(target, *rest[: -len(Coefficients._fields)], axes=axes, wanted=wanted)


def _gradient_loses(
    target: Target, dy: Shaped, *_: Shaped, axes: Sequence[int], **__: object
) -> str | None:
    is_small = closed_form.TINY_GRADIENT.loses(target, dy, axes=axes) is None
    return "so few values or rows do not repay a kernel's call" if is_small else None


VALUE = native_candidate("row_kernel", _value, _value_declines, is_tiny)
GRADIENT = native_candidate("row_kernel", _gradient, _gradient_declines, _gradient_loses)
