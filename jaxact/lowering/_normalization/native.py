"""The moments, the affine map and the sums of its gradient, through the kernels."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations.epilogue import Following, kernel_attributes
from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native.call import (
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    is_tiny,
    native_candidate,
    unsupported_type,
)
from jaxact.lowering._native.reduce import reduction_attributes, unsupported_reduction
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import reduced_shape

_MANY_VALUES = 2**15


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


def _affine(
    x: Array,
    *coefficients: Array,
    axes: Sequence[int],
    dtype: np.dtype,
    activation: Following | None = None,
    **_: object,
) -> Array:
    # The kernel writes the type that it reads.
    (x,) = in_kernel_type(x if x.dtype == dtype else x.astype(np.float32))
    (y,) = call_kernel(
        "affine",
        [x, *coefficients],
        [ShapeDtypeStruct(x.shape, x.dtype)],
        **reduction_attributes(x.shape, axes),
        **((activation and activation.attributes()) or kernel_attributes()),
        bfloat16=is_bfloat16(x),
    )
    return y.astype(dtype)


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


def _affine_declines(
    target: Target,
    *operands: Shaped,
    axes: Sequence[int],
    activation: Following | None = None,
    **_: object,
) -> str | None:
    if activation is not None and activation.attributes() is None:
        return "the kernel does not have this activation"
    return _declines(target, *operands, axes=axes)


def _affine_loses(
    target: Target,
    x: Shaped,
    *_: Shaped,
    narrow_dtype: np.dtype,
    activation: Following | None = None,
    **__: object,
) -> str | None:
    # XLA's loops over bfloat16 are often scalar.
    is_slow = narrow_dtype == jnp.bfloat16 and target.examples * math.prod(x.shape) >= _MANY_VALUES
    if (activation is None or activation.is_clamp) and not is_slow:
        return "XLA fuses so short a formula with its neighbours"
    return is_tiny(target, x)


MOMENTS = native_candidate("reduction_kernel", _moments, _declines, is_tiny)
AFFINE = native_candidate("affine_kernel", _affine, _affine_declines, _affine_loses)
AFFINE_GRADIENT = native_candidate("reduction_kernel", _affine_gradient, _declines, is_tiny)
