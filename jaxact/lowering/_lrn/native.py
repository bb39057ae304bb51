"""Local response normalisation through its kernel."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native.call import call_kernel, native_candidate, unsupported_type
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._lrn import window_geometry

# With these, and the entries up to 2**16 that the kernel computes in float32, the base and its
# inverse powers stay normal numbers.
_LARGEST_ALPHA = 2**10
_LEAST_K, _LARGEST_K = 2**-20, 2**20


def _run(
    *operands: Array, gradient: bool, size: int, alpha: float, beta: float, k: float, **_: object
) -> Sequence[Array]:
    """The value from `(x,)`, or the gradient from `(dy, x)`."""
    x = operands[-1]
    (window,) = window_geometry(x.shape[-1], size).axes
    (y,) = call_kernel(
        "lrn",
        [operand.astype(np.float32) for operand in operands],
        [ShapeDtypeStruct(x.shape, np.float32)],
        gradient=gradient,
        rows=math.prod(x.shape[:-1]),
        channels=x.shape[-1],
        before=window.low,
        after=window.high,
        alpha=alpha / size,
        k=k,
        beta_in_quarters=int(4 * beta),
    )
    return [y.astype(x.dtype)]


def _declines(
    target: Target, x: Shaped, *_: Shaped, alpha: float, beta: float, k: float, **__: object
) -> str | None:
    if beta not in (0.5, 0.75, 1):
        return "the kernel's square roots give only beta = 0.5, 0.75 and 1"
    if not (0 <= alpha <= _LARGEST_ALPHA and _LEAST_K <= k <= _LARGEST_K):
        return "alpha or k is so extreme that the kernel could leave float32's range"
    return unsupported_type(x.dtype)


VALUE = native_candidate("row_kernel", partial(_run, gradient=False), _declines)
GRADIENT = native_candidate("row_kernel", partial(_run, gradient=True), _declines)
