"""The ways to compute each primitive of softmax, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import CPU, Candidate, first_reason, of_gradient
from jaxact.lowering._softmax import few_passes, losses, native, native_losses, portable, row_chain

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

# These are fused operators, whose decompositions serve only tangents and higher derivatives.
LOGSUMEXP = [
    native_losses.COLUMN_LOGSUMEXP,
    native_losses.LOGSUMEXP,
    Candidate("jax_formula", losses.logsumexp_like_jax, CPU, losses.only_like_jax),
    Candidate("portable", losses.logsumexp),
]
LOGSUMEXP_GRADIENT = [
    native_losses.COLUMN_LOGSUMEXP_GRADIENT,
    native_losses.LOGSUMEXP_GRADIENT,
    Candidate(
        "jax_formula",
        losses.logsumexp_gradient_like_jax,
        CPU,
        first_reason(losses.needs_rest, of_gradient(losses.only_like_jax)),
    ),
    Candidate("portable", losses.logsumexp_gradient),
]
CROSS_ENTROPY = [native_losses.CROSS_ENTROPY, Candidate("portable", losses.cross_entropy)]
CROSS_ENTROPY_GRADIENT = [
    native_losses.CROSS_ENTROPY_GRADIENT,
    Candidate("portable", losses.cross_entropy_gradient, (), losses.only_logits_and_labels),
]
