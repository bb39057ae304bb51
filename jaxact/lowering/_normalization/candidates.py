"""The ways to compute each primitive of normalisation, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._normalization import (
    closed_form,
    native,
    native_rows,
    one_pass,
    portable,
    row_chain,
    tiny,
    two_pass,
)

MOMENTS = [
    native.MOMENTS,
    tiny.MOMENTS,
    one_pass.MOMENTS,
    two_pass.MOMENTS,
    Candidate("portable", portable.moments),
]
AFFINE = [
    native.AFFINE,
    Candidate("portable", portable.affine),
]
AFFINE_GRADIENT = [
    native.AFFINE_GRADIENT,
    Candidate("portable", portable.affine_gradient),
]

# Layer and RMS normalisation are fused operators, so their decomposition comes after these.
ROW_NORM = [
    native_rows.VALUE,
    tiny.VALUE,
    row_chain.VALUE,
]
ROW_NORM_GRADIENT = [
    native_rows.GRADIENT,
    closed_form.TINY_GRADIENT,
    closed_form.GRADIENT,
]
