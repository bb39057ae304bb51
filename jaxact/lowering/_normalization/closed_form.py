"""The gradients of layer and RMS normalisation from the saved coefficients.

The derivative of the decomposition would measure x again wherever XLA cannot share that with the
forward pass, as in a `scan`. On CPU it is still the faster of the two, through the reduction
kernels. src/row_norm_grad.cc has the formulas.
"""

from collections.abc import Sequence

from jax import Array

from jaxact.lowering._core.arrays import sum_to_shape, to_rank, widen
from jaxact.lowering._core.dispatch import GPU, Candidate, Target
from jaxact.lowering._normalization import portable
from jaxact.lowering._normalization.operands import BIAS, EPS, SCALE, X, split_saved
from jaxact.shapes._core.operands import Shaped


def _gradient(
    dy: Array, *rest: Array, axes: Sequence[int], centered: bool, wanted: Sequence[int], **_: object
) -> list[Array]:
    (x, _eps, scale, *_bias), coefficients = split_saved(rest)
    dy, rows = widen(dy), portable.Sample(widen(x), None, axes)
    z = portable.affine(x, *coefficients, dtype=dy.dtype)
    g = dy * to_rank(scale, x.ndim)
    g_centered = g - rows.mean(g) if centered else g
    dx = (g_centered - z * rows.mean(g * z)) * (coefficients.prescale * coefficients.slope)
    terms = {X: dx, SCALE: dy * z, BIAS: dy}
    return [sum_to_shape(terms[i], rest[i].shape).astype(rest[i].dtype) for i in wanted]


def _declines(target: Target, *_: Shaped, wanted: Sequence[int], **__: object) -> str | None:
    return "it gives no gradient by eps" if EPS in wanted else None


GRADIENT = Candidate("closed_form", _gradient, GPU, _declines)
