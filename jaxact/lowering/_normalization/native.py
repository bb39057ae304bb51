"""The moments, and the sums of the affine map's gradient, through the reduction kernels."""

from collections.abc import Sequence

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
from jaxact.lowering._native.reduce import reduction_attributes, unsupported_reduction
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import reduced_shape


def statistic_type(x: Array, axes: Sequence[int]) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(reduced_shape(x.shape, axes), np.float32)


def _narrowed(dtype: np.dtype, *data: Array) -> list[Array]:
    # XLA cancels this conversion against the one that widened the data, so no copy is made.
    return in_kernel_type(*(x.astype(dtype) for x in data))


def _moments(
    x: Array, least_spread: Array, *, axes: Sequence[int], narrow_dtype: np.dtype, centered: bool
) -> list[Array]:
    (x,) = _narrowed(narrow_dtype, x)
    return call_kernel(
        "moments",
        [x, least_spread],
        [statistic_type(x, axes)] * 4,
        **reduction_attributes(x.shape, axes),
        centered=centered,
        bfloat16=is_bfloat16(x),
    )


def _affine_gradient(
    dy: Array,
    x: Array,
    prescale: Array,
    center: Array,
    *,
    axes: Sequence[int],
    narrow_dtype: np.dtype,
) -> list[Array]:
    dy, x = _narrowed(narrow_dtype, dy, x)
    return call_kernel(
        "affine_grad",
        [dy, x, prescale, center],
        [statistic_type(x, axes)] * 2,
        **reduction_attributes(x.shape, axes),
        bfloat16=is_bfloat16(x),
    )


def _declines(target: Target, *operands: Shaped, axes: Sequence[int], **_: object) -> str | None:
    if operands[-1].dtype == np.bool_:
        return "the kernel takes no mask"
    dtypes = (x.dtype for x in operands)
    return unsupported_reduction(operands[0].shape, axes) or unsupported_type(*dtypes)


MOMENTS = native_candidate("reduction_kernel", _moments, _declines)
AFFINE_GRADIENT = native_candidate("reduction_kernel", _affine_gradient, _declines)
