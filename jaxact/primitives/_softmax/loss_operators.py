"""The primitives of logsumexp and cross-entropy.

Their decompositions give the tangents and the higher derivatives. They go through softmax's
primitives, whose derivatives do not cancel in a confident row.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact import _compat
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._softmax import candidates, inline, losses
from jaxact.primitives._core.derivatives import moving_zeros
from jaxact.primitives._core.fused import FusedOperator
from jaxact.primitives._core.named import NamedOperator
from jaxact.primitives._softmax.operators import log_softmax, softmax
from jaxact.shapes import _softmax as shapes
from jaxact.shapes._core.axes import rows
from jaxact.shapes._core.sizes import Dim, is_empty
from jaxact.shapes._softmax import LossOperands


@partial(jax.custom_jvp, nondiff_argnums=[1])
def _moving_like_logsumexp(x: Array, axes: Sequence[int]) -> Array:
    """A zero for each row, with the derivatives of its logsumexp."""
    return jnp.zeros_like(x).sum(axes)


@_moving_like_logsumexp.defjvp
def _logsumexp_jvp(
    axes: Sequence[int], primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    p = softmax(*primals, axes=axes)
    return _moving_like_logsumexp(*primals, axes), (p * jnp.where(p == 0, 0, *tangents)).sum(axes)


def _logsumexp(x: Array, *, axes: Sequence[int], **params: Any) -> list[Array]:
    y, saved = losses.logsumexp(lax.stop_gradient(widen(x)), save=1, axes=axes, **params)
    return [(y + _moving_like_logsumexp(widen(x), axes)).astype(x.dtype), saved]


def _cross_entropy(operands: LossOperands[Array], *, axis: int) -> list[Array]:
    logits, labels, where, *_ = operands
    x = losses.masked(logits.astype(losses.loss_type(logits, labels)), where, -np.inf)
    rest = losses.logsumexp(lax.stop_gradient(x), save=1, axes=(axis,))[1]
    if shapes.is_class(labels):
        x = jnp.where(jnp.expand_dims(labels == shapes.IGNORED, axis), 0, x)
    log_p, t = log_softmax(x, axes=(axis,)), losses.targets(x, operands, axis)
    # log_softmax gives an impossible class no derivatives. Its loss is infinite, and has them.
    zero = _moving_like_logsumexp(x, (axis,))
    impossible = log_p == -np.inf
    moving = jnp.where(impossible, jnp.expand_dims(zero, axis) - moving_zeros(x), -log_p)
    infinite = jnp.where(impossible & (t != 0), np.inf, 0).astype(x.dtype)
    loss = (t * moving).sum(axis) + (t * infinite).sum(axis)
    if shapes.is_class(labels):
        loss = jnp.where(losses.names_a_class(labels, x, axis), loss, zero + np.nan)
        loss = jnp.where(labels == shapes.IGNORED, 0, loss)
    return [loss, rest]


logsumexp = FusedOperator(
    "logsumexp",
    decomposition=_logsumexp,
    shape_rule=shapes.logsumexp,
    saved=["rest"],
    value=candidates.LOGSUMEXP,
    gradient=candidates.LOGSUMEXP_GRADIENT,
    inline=inline.logsumexp,
    splits=rows,
)
cross_entropy = NamedOperator(
    "cross_entropy",
    LossOperands,
    decomposition=_cross_entropy,
    shape_rule=shapes.cross_entropy,
    saved=["rest"],
    value=candidates.CROSS_ENTROPY,
    gradient=candidates.CROSS_ENTROPY_GRADIENT,
    batched=(0, 1),
    inline=inline.cross_entropy,
    splits=shapes.cross_entropy_rows,
)


def _label_to_check(
    logits: Array, labels: Array, *_: Array, axis: int, **__: object
) -> list[tuple[Array, Dim]]:
    """One that names no class, or else 0; and the number of classes."""
    if not shapes.is_class(labels) or is_empty(logits.shape):
        return []
    is_fine = losses.names_a_class(labels, logits, axis) | (labels == shapes.IGNORED)
    wrong = jnp.where(is_fine, 0, labels)
    return [(jnp.where(wrong.max() > 0, wrong.max(), wrong.min()), logits.shape[axis])]


_compat.add_checks(cross_entropy.primitive, _label_to_check)
