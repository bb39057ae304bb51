"""The public functions of logsumexp and cross-entropy."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._softmax.losses import loss_type
from jaxact.primitives._core.arguments import (
    Operand,
    as_array,
    as_arrays,
    as_boolean,
    as_float,
    as_indices,
    as_mask,
)
from jaxact.primitives._core.avals import ignoring_explicit_axes, weak_like
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced
from jaxact.primitives._softmax import loss_operators
from jaxact.shapes._core.arguments import (
    Axes,
    axes_from_end,
    axis_from_end,
    flag,
    integer,
    is_sequence,
    real,
)
from jaxact.shapes._core.dtypes import is_float8
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.sizes import INT32_MAX, Shape, is_empty, known_less, other_axes
from jaxact.shapes._softmax import IGNORED, NO_CLASS, LossOperands, is_class

# Fewer values stay in the cache, where a backward pass reads them faster than it computes them.
_LEAST_RECOMPUTED = 2**16


def logsumexp(
    x: Operand, axis: Axes = None, keepdims: bool = False, where: Operand | None = None
) -> Array:
    """`log(sum(exp(x)))` over `axis`.

    Entries that are -inf, or false in `where`, add nothing and get gradient 0, and a row with no
    other entries gives -inf. What the other entries add to the largest keeps its digits.

    Args:
      x: a real array.
      axis: those of a row: an int, a sequence of them, or None for all axes.
      keepdims: whether those axes stay, with size 1.
      where: booleans that broadcast to `x`. A false one leaves its entry out.

    Returns:
      One number for each row.

    Raises:
      ShapeError: if `axis` or `where` does not fit `x`.
      TypeError: if `x` is complex or `where` has floats.

    Examples:
      >>> print(f"{jaxact.logsumexp([0.0, -40.0]):.3e}")
      4.248e-18
    """
    name = "logsumexp"
    x = as_array(name, x)
    axes = axes_from_end(name, axis, x.shape)
    return checked_logsumexp(x, *as_arrays(name, where), axes, flag(name, "keepdims", keepdims))


@jitted("axes", "keepdims", "like_jax")
@accepts_reduced("logsumexp")
def checked_logsumexp(
    x: Array, where: Array | None, axes: tuple[int, ...], keepdims: bool, like_jax: bool = False
) -> Array:
    """With `like_jax`, the value may be only as accurate as JAX's where that is faster."""
    x = as_float("logsumexp", x)
    data = widen(x) if is_float8(x.dtype) else x  # It may have no -inf to mask with.
    if where is not None:
        data = jnp.where(as_mask("logsumexp", where, x.shape), data, -np.inf)
    options = {}
    if like_jax:
        options = {"like_jax": True, "saves_softmax": known_less(x.size, _LEAST_RECOMPUTED)}
    y = loss_operators.logsumexp(data, axes=axes, **options).astype(x.dtype)
    return weak_like(jnp.expand_dims(y, axes) if keepdims else y, x)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    axis: Axes = -1,
    where: Operand | None = None,
    label_smoothing: float | Array = 0.0,
    class_weights: Operand | None = None,
    ignore_index: int | None = None,
) -> Array:
    """`-sum(targets * log_softmax(logits))` for each row along `axis`.

    The targets are `(1 - label_smoothing) * labels`, plus an equal share of `label_smoothing` for
    each class that `where` leaves in, all times any `class_weights`. The manual has the error
    bounds.

    Args:
      logits: a real array.
      labels: integers name one class for each row, and have the shape of `logits` without `axis`;
        one that is out of range, such as a negative one, gives NaN. Floats are probabilities of the
        logits' shape, and a probability of 0 adds nothing, even against a logit of -inf.
      axis: that of the classes. Several count as one, as if they were flattened in the given order,
        and an integer label is then an index into that.
      where: booleans that broadcast to `logits`. A false one leaves its class out, and a row with
        none left has loss 0.
      label_smoothing: from 0 to 1. It may be traced, and its range is then not checked.
      class_weights: one for each class, as PyTorch's `weight`. PyTorch's mean over integer labels
        is the sum of the losses over that of their labels' weights.
      ignore_index: a row with this label has loss 0 and gradient 0.

    Returns:
      One loss for each row, in float32 or wider.

    Raises:
      ShapeError: if `labels`, `axis`, `where` or `class_weights` does not fit `logits`.
      ValueError: if `label_smoothing` is out of range, or `ignore_index` comes with float labels.
      TypeError: if `logits` is complex or `where` has floats.

    Examples:
      >>> print(f"{jaxact.cross_entropy([21.0, 1.0], 0):.3e}")
      2.061e-09
    """
    name = "cross_entropy"
    logits, labels = as_array(name, logits), as_indices(name, labels)
    axes = axes_from_end(name, axis, logits.shape)
    if is_sequence(axis):
        axes = tuple(axis_from_end(name, one, logits.shape) for one in axis)
    _check_labels(name, logits, labels, axes)
    if ignore_index is not None:
        ignore_index = integer(name, "ignore_index", ignore_index)
        if not is_class(labels):
            raise ValueError(f"{name}: ignore_index needs integer labels, got {labels.dtype}.")
    where, weights = as_arrays(name, where, class_weights)
    known, traced = _read_smoothing(name, label_smoothing)
    return _cross_entropy(logits, labels, where, weights, traced, known, axes, ignore_index)


def _read_smoothing(name: str, smoothing: float | Array) -> tuple[float, Array | None]:
    """As a known number or a traced one."""
    if isinstance(smoothing, jax.core.Tracer):
        if smoothing.shape:
            raise ShapeError(f"{name}: label_smoothing must be a scalar, got {smoothing.shape}.")
        return 0.0, as_float(name, smoothing)
    smoothing = real(name, "label_smoothing", smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing must be from 0 to 1, got {smoothing}.")
    return smoothing, None


def _check_labels(name: str, logits: Array, labels: Array, axes: Sequence[int]) -> None:
    rows = tuple(logits.shape[i] for i in other_axes(logits.ndim, axes))
    if labels.shape != (rows if is_class(labels) else logits.shape):
        raise ShapeError(
            f"{name}: for logits {logits.shape}, labels must be integers of shape {rows} or "
            f"probabilities of shape {logits.shape}, got {labels.dtype} of shape {labels.shape}."
        )


@jitted("known_smoothing", "axes", "ignore_index")
@accepts_reduced("cross_entropy")
def _cross_entropy(
    logits: Array,
    labels: Array,
    where: Array | None,
    weights: Array | None,
    traced_smoothing: Array | None,
    known_smoothing: float,
    axes: tuple[int, ...],
    ignore_index: int | None,
) -> Array:
    name = "cross_entropy"
    logits = as_float(name, logits)
    labels = labels if is_class(labels) else as_float(name, labels)
    dtype, classes = loss_type(logits, labels), tuple(logits.shape[axis] for axis in axes)
    smoothing: Any = np.asarray(known_smoothing) if known_smoothing else traced_smoothing
    x = LossOperands(
        logits,
        labels,
        None if where is None else as_boolean(name, "where", where, logits.shape),
        None if smoothing is None else smoothing.astype(dtype),
        None if weights is None else _flat_weights(name, weights, classes).astype(dtype),
    )
    x, axis = (x, axes[0]) if len(axes) == 1 else (_with_flat_classes(x, axes), -1)
    if not is_class(labels):
        return weak_like(loss_operators.cross_entropy(x, axis=axis), logits, labels)
    labels = _coded(labels, x.logits, axis, ignore_index)
    if x.where is not None:
        labels = jnp.where(to_rank(x.where, x.logits.ndim).any(axis), labels, IGNORED)
    if x.weights is None or x.smoothing is not None or is_empty(classes):
        return weak_like(loss_operators.cross_entropy(x._replace(labels=labels), axis=axis), logits)
    loss = loss_operators.cross_entropy(x._replace(labels=labels, weights=None), axis=axis)
    return weak_like(_times_weight_of_label(loss, x.weights, labels), logits)


def _flat_weights(name: str, weights: Array, classes: Shape) -> Array:
    count = math.prod(classes)
    if weights.shape not in (classes, (count,)):
        raise ShapeError(f"{name}: class_weights must have shape {classes}, got {weights.shape}.")
    return as_float(name, weights).reshape(count)


def _with_flat_classes(x: LossOperands[Array], axes: Sequence[int]) -> LossOperands[Array]:
    """With one last axis for the classes."""
    full, places = x.logits.shape, range(-len(axes), 0)

    def flat(a: Array) -> Array:
        a = to_rank(a, len(full))
        a = jnp.broadcast_to(a, [(full if i in axes else a.shape)[i] for i in range(-a.ndim, 0)])
        return lax.collapse(jnp.moveaxis(a, axes, places), a.ndim - len(axes))

    return x._replace(
        logits=flat(x.logits),
        labels=x.labels if is_class(x.labels) else flat(x.labels),
        where=None if x.where is None else flat(x.where),
    )


def _times_weight_of_label(loss: Array, weights: Array, labels: Array) -> Array:
    def pick(weights: Array, labels: Array) -> list[Array]:
        return [weights.at[labels].get(mode="fill", fill_value=1, wrap_negative_indices=False)]

    (weight,) = ignoring_explicit_axes(pick, [jax.typeof(loss)])(weights, labels)
    # As with a probability of 0, a class of weight 0 adds nothing even if it is impossible.
    return weight * jnp.where((weight == 0) & (loss == np.inf), 0, loss)


def _coded(labels: Array, logits: Array, axis: int, ignore_index: int | None) -> Array:
    """The labels as the primitive takes them: only those to ignore are `IGNORED`."""
    classes = logits.shape[axis]
    # A label that this cast makes negative was too large.
    wide = labels.astype(
        int if labels.dtype.itemsize > 4 or known_less(INT32_MAX, classes) else np.int32
    )
    coded = jnp.where(wide == IGNORED, NO_CLASS, wide)
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return coded
    return jnp.where(labels == np.asarray(ignore_index, labels.dtype), IGNORED, coded)
