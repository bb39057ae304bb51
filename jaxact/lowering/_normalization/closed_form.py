"""The gradients of layer and RMS normalisation from the saved coefficients.

The derivative of the decomposition would measure x again wherever XLA cannot share that with the
forward pass, as in a `scan`. On CPU it is still the faster of the two, through the reduction
kernels. src/row_norm_grad.cc has the formulas.
"""

import math
from collections.abc import Sequence

from jax import Array

from jaxact.lowering._core.arrays import sum_to_shape, to_rank, widen
from jaxact.lowering._core.dispatch import CPU, GPU, Candidate, Target
from jaxact.lowering._normalization import portable, tiny
from jaxact.lowering._normalization.operands import BIAS, EPS, SCALE, X, split_saved
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import reduced_shape


def _gradient(
    dy: Array, *rest: Array, axes: Sequence[int], centered: bool, wanted: Sequence[int], **_: object
) -> list[Array]:
    (x, _eps, scale, *_bias), coefficients = split_saved(rest)
    dy, rows = widen(dy), portable.Sample(widen(x), None, axes)
    prescale, center, slope, intercept = coefficients
    u, g = portable.deviation(x, prescale, center), dy * to_rank(scale, x.ndim)
    z, along_z = u * slope + intercept, rows.mean(g * u) * slope
    if centered:
        # Subtracting the mean from g first would start a chain of reductions, as in row_chain.py,
        # which takes long to compile and keeps the parameters' sums out of dx's kernel.
        mean = rows.mean(g)
        explained = z * (along_z + mean * intercept) + mean
    else:
        explained = z * along_z
    dx = (g - explained) * (prescale * slope)
    terms = {X: dx, SCALE: dy * z, BIAS: dy}
    return [sum_to_shape(terms[i], rest[i].shape).astype(rest[i].dtype) for i in wanted]


def _declines(target: Target, *_: Shaped, wanted: Sequence[int], **__: object) -> str | None:
    return "it gives no gradient by eps" if EPS in wanted else None


def _loses_on_cpu(
    target: Target, dy: Shaped, *_: Shaped, axes: Sequence[int], **__: object
) -> str | None:
    """A single row has no sums over the rows, which are what the kernel saves."""
    is_one_row = target.examples * math.prod(reduced_shape(dy.shape, axes)) == 1
    return None if is_one_row else tiny.loses(target, dy)


TINY_GRADIENT = Candidate("few_loops", _gradient, CPU, _declines, _loses_on_cpu, niche=True)
GRADIENT = Candidate("closed_form", _gradient, GPU, _declines)
