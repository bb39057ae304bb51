"""The ways to compute each primitive of softmax, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._softmax import few_passes, native, portable, row_chain

SOFTMAX = [
    native.SOFTMAX,
    row_chain.SOFTMAX,
    few_passes.SOFTMAX,
    Candidate("portable", portable.softmax),
]
# The Jacobian is symmetric, so these serve both modes.
SOFTMAX_TANGENT = SOFTMAX_GRADIENT = [
    native.SOFTMAX_GRADIENT,
    row_chain.SOFTMAX_GRADIENT,
    few_passes.SOFTMAX_GRADIENT,
    Candidate("portable", portable.softmax_gradient),
]

LOG_SOFTMAX = [
    native.LOG_SOFTMAX,
    row_chain.LOG_SOFTMAX,
    few_passes.LOG_SOFTMAX,
    Candidate("portable", portable.log_softmax),
]
LOG_SOFTMAX_TANGENT = [
    Candidate("portable", portable.log_softmax_tangent),
]
LOG_SOFTMAX_GRADIENT = [
    native.LOG_SOFTMAX_GRADIENT,
    row_chain.LOG_SOFTMAX_GRADIENT,
    few_passes.LOG_SOFTMAX_GRADIENT,
    Candidate("portable", portable.log_softmax_gradient),
]
