"""The formulas for `implementation("inline")`, which JAX differentiates."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._softmax import losses
from jaxact.lowering._softmax.portable import row_sum, scaled
from jaxact.shapes._softmax import IGNORED, LossOperands, is_class


def _parts(x: Array, scale: Array | None, axes: Sequence[int]) -> tuple[Array, Array, Array]:
    """Each row's maximum, x less that, and the sum of its exponentials; 1 for an empty row."""
    top = lax.reduce_max(lax.stop_gradient(x), [x.ndim + axis for axis in axes])
    top = jnp.expand_dims(top, axes)
    shifted = jnp.where(x == np.inf, 0.0, x - jnp.where(top == -np.inf, 0.0, top))
    shifted = scaled(shifted, scale)
    total = row_sum(jnp.exp(shifted), axes)
    return top, shifted, jnp.where(total == 0, 1.0, total)


def softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    _, shifted, total = _parts(widen(x), scale, axes)
    return (jnp.exp(shifted) / total).astype(x.dtype)


def log_softmax(x: Array, scale: Array | None = None, *, axes: Sequence[int]) -> Array:
    _, shifted, total = _parts(widen(x), scale, axes)
    return jnp.where(x == -np.inf, -np.inf, shifted - jnp.log(total)).astype(x.dtype)


def logsumexp(x: Array, *, axes: Sequence[int]) -> Array:
    top, _, total = _parts(widen(x), None, axes)
    return jnp.squeeze(top + jnp.log(total), axes).astype(x.dtype)


def cross_entropy(operands: LossOperands[Array], *, axis: int) -> Array:
    logits, labels, where, *_ = operands
    x = losses.masked(logits.astype(losses.loss_type(logits, labels)), where, -np.inf)
    if is_class(labels):
        x = jnp.where(jnp.expand_dims(labels == IGNORED, axis), 0.0, x)
    log_p, targets = log_softmax(x, axes=(axis,)), losses.targets(x, operands, axis)
    terms = targets * jnp.where((targets == 0) & (log_p == -np.inf), 0.0, log_p)
    return losses.for_each_label(-terms.sum(axis), x, labels, axis)
