"""Logsumexp and cross-entropy through their kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import Target, first_reason, of_gradient
from jaxact.lowering._native.call import (
    call_kernel,
    is_bfloat16,
    is_tiny,
    native_candidate,
    unsupported_type,
)
from jaxact.lowering._softmax import native
from jaxact.lowering._softmax.losses import masked, needs_rest, targets
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import INT32_MAX
from jaxact.shapes._softmax import NO_CLASS, LossOperands, is_class

_LONGEST_COLUMN = 2**12
# From here on a kernel keeps up with the one sum of JAX's formula.
_LEAST_VALUES_BESIDE_JAX = 2**12


def _rows(x: Array, first_axis: int) -> dict[str, int]:
    rows, length = math.prod(x.shape[:first_axis]), math.prod(x.shape[first_axis:])
    return {"rows": rows, "length": length, "bfloat16": is_bfloat16(x)}


def _why_not_rows(x: Shaped, axes: Sequence[int]) -> str | None:
    length = math.prod(x.shape[axis] for axis in axes)
    if not axes or length != math.prod(x.shape[min(axes) :]):
        return "the rows are not contiguous"
    if length > INT32_MAX:
        return "the kernel counts a row's entries in int32"
    return "float16 would need a copy" if x.dtype == np.float16 else unsupported_type(x.dtype)


def _per_row(x: Array, axes: Sequence[int]) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(np.delete(x.shape, axes).tolist(), np.float32)


def _logsumexp(
    kernel: Callable[[Array, Sequence[int]], list[Array]],
    x: Array,
    *,
    save: int,
    axes: Sequence[int],
    saves_softmax: bool = False,
    **_: object,
) -> list[Array]:
    y, saved = kernel(x, axes)
    if save and saves_softmax:
        saved = native.value(widen(x), log=False, axes=axes)
    return [y.astype(x.dtype), saved][: 1 + save]


def _along_rows(x: Array, axes: Sequence[int]) -> list[Array]:
    return call_kernel("logsumexp", [x], [_per_row(x, axes)] * 2, **_rows(x, min(axes)))


def _along_columns(x: Array, axes: Sequence[int]) -> list[Array]:
    slabs, results = native.slabs_of(x.shape, axes), [_per_row(x, axes)] * 2
    return call_kernel("column_logsumexp", [x], results, **slabs, bfloat16=is_bfloat16(x))


def _column_logsumexp_gradient(
    dy: Array, x: Array, rest: Array, *, axes: Sequence[int], **_: object
) -> list[Array]:
    dx = jnp.expand_dims(widen(dy), axes) * native.value(widen(x), log=False, axes=axes)
    return [jnp.where(x == -np.inf, 0, dx).astype(x.dtype)]


def _columns_decline(target: Target, x: Shaped, *, axes: Sequence[int], **_: object) -> str | None:
    slabs = native.slabs_of(x.shape, axes)
    if not axes or slabs["inner"] < native.LEAST_COLUMNS:
        return "the columns do not fill a vector"
    if slabs["length"] > _LONGEST_COLUMN:
        return "a strip of such long columns leaves the cache"
    return (
        "float16 would need a copy"
        if x.dtype == np.float16
        else native.declines(target, x, axes=axes)
    )


def _logsumexp_loses(
    target: Target, x: Shaped, *, like_jax: bool = False, **_: object
) -> str | None:
    if like_jax and target.examples * math.prod(x.shape) < _LEAST_VALUES_BESIDE_JAX:
        return "JAX's formula on so few values takes less time than a kernel's call"
    return is_tiny(target, x)


def _logsumexp_gradient(
    dy: Array, x: Array, rest: Array, *, axes: Sequence[int], **_: object
) -> list[Array]:
    operands = [dy.astype(np.float32), x, rest]
    dx = ShapeDtypeStruct(x.shape, x.dtype)
    return call_kernel("logsumexp_grad", operands, [dx], **_rows(x, min(axes)))


def _logsumexp_declines(
    target: Target, x: Shaped, *, axes: Sequence[int], **_: object
) -> str | None:
    return _why_not_rows(x, axes)


def _kernel_and_operands(operands: LossOperands[Array], axis: int) -> tuple[str, list[Array]]:
    logits, labels, where, smoothing, weights = operands
    logits, no_smoothing = masked(logits, where, -np.inf), jnp.zeros((), np.float32)
    smoothing = no_smoothing if smoothing is None else smoothing
    if is_class(labels):
        # A wider label that names no class must not wrap round to one.
        labels = jnp.clip(labels, NO_CLASS, INT32_MAX).astype(np.int32)
        return "class_loss", [logits, labels, smoothing]
    labels = masked(labels.astype(np.float32), where, 0)
    if weights is not None:
        labels, smoothing = targets(labels, operands, axis), no_smoothing
    return "probability_loss", [logits, labels, smoothing]


def _cross_entropy(operands: LossOperands[Array], *, save: int, axis: int) -> list[Array]:
    (kernel, arrays), x = _kernel_and_operands(operands, axis), operands.logits
    return call_kernel(kernel, arrays, [_per_row(x, [axis])] * 2, **_rows(x, axis))[: 1 + save]


def _cross_entropy_gradient(
    dy: Array, operands: LossOperands[Array], rest: Array, *, axis: int, **_: object
) -> list[Array]:
    (kernel, arrays), x = _kernel_and_operands(operands, axis), operands.logits
    results = [ShapeDtypeStruct(x.shape, x.dtype)]
    (dx,) = call_kernel(f"{kernel}_grad", [dy, *arrays, rest], results, **_rows(x, axis))
    return [masked(dx, operands.where, 0)]


def _cross_entropy_declines(
    target: Target,
    x: LossOperands[Shaped],
    *,
    axis: int,
    wanted: Sequence[str] = ("logits",),
    **_: object,
) -> str | None:
    if tuple(wanted) != ("logits",):
        return "the kernel gives only the gradient for the logits"
    if x.smoothing is not None and x.where is not None:
        return "the kernel smooths over all classes"
    if is_class(x.labels) and x.weights is not None:
        return "the kernel smooths over all classes alike"
    return _why_not_rows(x.logits, [axis]) or (
        None if is_class(x.labels) else unsupported_type(x.labels.dtype)
    )


def _cross_entropy_loses(target: Target, x: LossOperands[Shaped], **_: object) -> str | None:
    return is_tiny(target, x.logits)


COLUMN_LOGSUMEXP = native_candidate(
    "column_kernel", partial(_logsumexp, _along_columns), _columns_decline, _logsumexp_loses
)
COLUMN_LOGSUMEXP_GRADIENT = native_candidate(
    "column_kernel",
    _column_logsumexp_gradient,
    first_reason(needs_rest, of_gradient(_columns_decline)),
    of_gradient(_logsumexp_loses),
)
LOGSUMEXP = native_candidate(
    "row_kernel", partial(_logsumexp, _along_rows), _logsumexp_declines, _logsumexp_loses
)
LOGSUMEXP_GRADIENT = native_candidate(
    "row_kernel",
    _logsumexp_gradient,
    first_reason(needs_rest, of_gradient(_logsumexp_declines)),
    of_gradient(_logsumexp_loses),
)
CROSS_ENTROPY = native_candidate(
    "row_kernel", _cross_entropy, _cross_entropy_declines, _cross_entropy_loses
)
CROSS_ENTROPY_GRADIENT = native_candidate(
    "row_kernel",
    _cross_entropy_gradient,
    of_gradient(_cross_entropy_declines),
    of_gradient(_cross_entropy_loses),
)
