"""Logsumexp, cross-entropy and their gradients, as maps and reductions that XLA fuses.

The forward pass saves one number for each row: `rest`, the sum of `exp(x - top)` less the 1 of the
largest entry. Unlike the sum or its logarithm, it keeps its digits in a confident row. The backward
pass finds `top` again. With `saves_softmax`, logsumexp saves its whole softmax instead, so that the
backward pass is one multiplication.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._softmax.portable import DOMINANT, row_sum, shift, softmax, sum_in_parts
from jaxact.shapes._core.dtypes import accumulator_type, widest_accumulator
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static
from jaxact.shapes._softmax import IGNORED, LossOperands, is_class

_FEW_VALUES = 32


def _top(x: Array, axes: Sequence[int]) -> Array:
    return jnp.max(widen(x), axes, keepdims=True, initial=-np.inf)


def _rest(shifted: Array, axes: Sequence[int]) -> Array:
    ties, rest = sum_in_parts(shifted, axes)
    return ties - 1 + rest


def logsumexp(
    x: Array, *, save: int, axes: Sequence[int], saves_softmax: bool = False, **_: object
) -> list[Array]:
    top = _top(x, axes)
    rest = _rest(shift(widen(x), top), axes)
    y = jnp.squeeze(top + jnp.log1p(rest), axes).astype(x.dtype)
    saved = softmax(widen(x), axes=axes) if saves_softmax else jnp.squeeze(rest, axes)
    return [y, saved][: 1 + save]


def _finite_top(x: Array, axes: Sequence[int]) -> Array:
    top = _top(x, axes)
    return jnp.where(jnp.isfinite(top), top, 0)


def logsumexp_like_jax(
    x: Array, *, save: int, axes: Sequence[int], saves_softmax: bool = False, **_: object
) -> list[Array]:
    """With one sum in place of two. A result near 0 is then only as accurate as JAX's."""
    top = _finite_top(x, axes)
    terms = jnp.exp(x - top)
    total = terms.sum(axes)
    known = jnp.where(total == np.inf, np.nan, total)
    if saves_softmax:
        saved = terms * jnp.expand_dims(jnp.where(total == 0, 0, 1 / known), axes)
    else:
        saved = known - 1
    return [jnp.log(total) + jnp.squeeze(top, axes), saved][: 1 + save]


def logsumexp_gradient_like_jax(
    dy: Array, x: Array, rest: Array, *, axes: Sequence[int], **_: object
) -> list[Array]:
    """As accurate as the other, but it looks for special values only once for each row."""
    factor = jnp.where(rest == -1, 0, dy / (1 + rest))
    return [jnp.expand_dims(factor, axes) * jnp.exp(x - _finite_top(x, axes))]


def only_like_jax(target: Target, x: Shaped, *, like_jax: bool = False, **_: object) -> str | None:
    if not like_jax or x.dtype.itemsize < 4:
        return "it is for a value that may be as far off as JAX's"
    is_tiny = is_static(*x.shape) and target.examples * math.prod(x.shape) <= _FEW_VALUES
    return "on so few values the accurate formula is as fast" if is_tiny else None


def needs_rest(target: Target, *_: Shaped, saves_softmax: bool = False, **__: object) -> str | None:
    return "the forward pass has saved the softmax" if saves_softmax else None


def logsumexp_gradient(
    dy: Array,
    x: Array,
    saved: Array,
    *,
    axes: Sequence[int],
    saves_softmax: bool = False,
    **_: object,
) -> list[Array]:
    if saves_softmax:
        return [jnp.where(saved == 0, 0, jnp.expand_dims(widen(dy), axes) * saved).astype(x.dtype)]
    factor = jnp.expand_dims(widen(dy) / (1 + saved), axes)
    dx = factor * jnp.exp(shift(widen(x), _top(x, axes)))
    return [jnp.where(x == -np.inf, 0, dx).astype(x.dtype)]


def masked(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else jnp.where(to_rank(where, x.ndim), x, fill)


def loss_type(logits: Array, labels: Array) -> np.dtype:
    if is_class(labels):
        return accumulator_type(logits.dtype)
    return widest_accumulator(logits.dtype, labels.dtype)


def names_a_class(labels: Array, x: Array, axis: int) -> Array:
    return (labels >= 0) & (labels < jnp.asarray(x.shape[axis], labels.dtype))


def _smoothed(x: Array, operands: LossOperands[Array], axis: int) -> Array:
    """The probability that each class should have, in x's type. It is never stored."""
    _, labels, where, smoothing, _ = operands
    if is_class(labels):
        classes = lax.broadcasted_iota(labels.dtype, x.shape, x.ndim + axis)
        given = (classes == jnp.expand_dims(labels, axis)).astype(x.dtype)
    else:
        given = masked(labels.astype(x.dtype), where, 0)
    if smoothing is None:
        return given
    present = masked(jnp.ones_like(x), where, 0)
    count = jnp.asarray(x.shape[axis], x.dtype) if where is None else row_sum(present, [axis])
    return (1 - smoothing) * given + present * (smoothing / jnp.maximum(count, 1))


def _weighted(x: Array, weights: Array | None, axis: int) -> Array:
    return x if weights is None else x * lax.broadcast_in_dim(weights, x.shape, [x.ndim + axis])


def targets(x: Array, operands: LossOperands[Array], axis: int) -> Array:
    return _weighted(_smoothed(x, operands, axis), operands.weights, axis)


def _sums_to_one(operands: LossOperands[Array]) -> bool:
    return is_class(operands.labels) and operands.weights is None


def for_each_label(loss: Array, x: Array, labels: Array, axis: int) -> Array:
    """`loss`, but 0 where a row is ignored and NaN where its label names no class."""
    if not is_class(labels):
        return loss
    return jnp.where(labels == IGNORED, 0, jnp.where(names_a_class(labels, x, axis), loss, np.nan))


def cross_entropy(operands: LossOperands[Array], *, save: int, axis: int) -> list[Array]:
    logits, labels, where, smoothing, _ = operands
    x = masked(logits.astype(loss_type(logits, labels)), where, -np.inf)
    top = _top(x, [axis])
    shifted = shift(x, top)
    rest = jnp.squeeze(_rest(shifted, [axis]), axis)
    t = targets(x, operands, axis)
    weight = 1 if _sums_to_one(operands) else t.sum(axis)
    if _sums_to_one(operands) and smoothing is None and x.shape[axis] != 0:
        places = jnp.expand_dims(labels, axis)
        picked = jnp.take_along_axis(logits, places, axis, mode="clip").astype(x.dtype)
        if where is not None:
            present = jnp.take_along_axis(jnp.broadcast_to(where, x.shape), places, axis, "clip")
            picked = masked(picked, present, -np.inf)
        below_top = jnp.squeeze(shift(picked, top), axis)
    else:
        below_top = jnp.where(t == 0, 0, t * shifted).sum(axis)
    loss = for_each_label(weight * jnp.log1p(rest) - below_top, x, labels, axis)
    return [loss, rest] if save else [loss]


def cross_entropy_gradient(
    dy: Array, operands: LossOperands[Array], rest: Array, *, wanted: Sequence[str], axis: int
) -> list[Array]:
    logits, labels, where, smoothing, weights = operands
    dy, rest = jnp.expand_dims(dy, axis), jnp.expand_dims(rest, axis)
    x = masked(logits.astype(dy.dtype), where, -np.inf)
    shifted = shift(x, _top(x, [axis]))
    p = jnp.where(x == -np.inf, 0, jnp.exp(shifted) * (1 / (1 + rest)))
    t = targets(x, operands, axis)
    if is_class(labels):
        by_row = jnp.expand_dims(labels, axis)
        t = jnp.where(names_a_class(by_row, x, axis), t, 0)
    if _sums_to_one(operands):
        weight, others = jnp.ones_like(dy), 1 - t
        if smoothing is not None:  # Then `1 - t` would cancel.
            spread = targets(x, operands._replace(labels=jnp.full_like(labels, IGNORED)), axis)
            others = jnp.where(t == spread, others, smoothing - spread)
    else:
        weight = row_sum(t, [axis])
        others = row_sum(jnp.where(p > DOMINANT, 0, t), [axis])
    # For the dominant entry, 1 - p is `p * rest`.
    dx = masked(dy * jnp.where(p > DOMINANT, p * (others - t * rest), p * weight - t), where, 0)
    if is_class(labels):
        return [jnp.where(by_row == IGNORED, 0, dx).astype(logits.dtype)]
    surprise = jnp.where((t == 0) & (shifted == -np.inf), 0, jnp.log1p(rest) - shifted)
    dlabels = _weighted(dy * surprise, weights, axis) * (1 if smoothing is None else 1 - smoothing)
    gradients = {"logits": dx.astype(logits.dtype), "labels": dlabels.astype(labels.dtype)}
    return [gradients[name] for name in wanted]


def only_logits_and_labels(
    target: Target, *_: object, wanted: Sequence[str], **__: object
) -> str | None:
    is_other = not {"logits", "labels"}.issuperset(wanted)
    return "it gives no gradient for the smoothing or the weights" if is_other else None
