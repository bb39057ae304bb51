"""The public functions of logsumexp and cross-entropy."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.primitives._core.arguments import (
    Operand,
    as_array,
    as_arrays,
    as_boolean,
    as_float,
    as_indices,
    as_mask,
)
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced
from jaxact.primitives._softmax import loss_operators
from jaxact.shapes._core.arguments import Axes, axes_from_end, axis_from_end, flag, integer, real
from jaxact.shapes._core.dtypes import is_float8
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.sizes import INT32_MAX, known_less, other_axes
from jaxact.shapes._softmax import IGNORED, NO_CLASS, is_class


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
    y = loss_operators.logsumexp(
        data, axes=axes, **({"like_jax": True} if like_jax else {})
    ).astype(x.dtype)
    return weak_like(jnp.expand_dims(y, axes) if keepdims else y, x)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    axis: int = -1,
    where: Operand | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
) -> Array:
    """`-sum(targets * log_softmax(logits))` for each row along `axis`.

    The targets are `(1 - label_smoothing) * labels`, plus an equal share of `label_smoothing` for
    each class that `where` leaves in. The manual has the error bounds.

    Args:
      logits: a real array.
      labels: integers name one class for each row, and have the shape of `logits` without `axis`;
        one that is out of range, such as a negative one, gives NaN. Floats are probabilities of the
        logits' shape, and a probability of 0 adds nothing, even against a logit of -inf.
      axis: the axis of the classes.
      where: booleans that broadcast to `logits`. A false one leaves its class out, and a row with
        none left has loss 0.
      label_smoothing: from 0 to 1.
      ignore_index: a row with this label has loss 0 and gradient 0.

    Returns:
      One loss for each row, in float32 or wider.

    Raises:
      ShapeError: if `labels`, `axis` or `where` does not fit `logits`.
      ValueError: if `label_smoothing` is out of range, or `ignore_index` comes with float labels.
      TypeError: if `logits` is complex or `where` has floats.

    Examples:
      >>> print(f"{jaxact.cross_entropy([21.0, 1.0], 0):.3e}")
      2.061e-09
    """
    name = "cross_entropy"
    logits, labels = as_array(name, logits), as_indices(name, labels)
    axis = axis_from_end(name, axis, logits.shape)
    smoothing = real(name, "label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing must be from 0 to 1, got {smoothing}.")
    _check_labels(name, logits, labels, axis)
    if ignore_index is not None:
        ignore_index = integer(name, "ignore_index", ignore_index)
        if not is_class(labels):
            raise ValueError(f"{name}: ignore_index needs integer labels, got {labels.dtype}.")
    return _cross_entropy(logits, labels, *as_arrays(name, where), axis, smoothing, ignore_index)


def _check_labels(name: str, logits: Array, labels: Array, axis: int) -> None:
    rows = tuple(logits.shape[i] for i in other_axes(logits.ndim, [axis]))
    if labels.shape != (rows if is_class(labels) else logits.shape):
        raise ShapeError(
            f"{name}: for logits {logits.shape}, labels must be integers of shape {rows} or "
            f"probabilities of shape {logits.shape}, got {labels.dtype} of shape {labels.shape}."
        )


@jitted("axis", "smoothing", "ignore_index")
@accepts_reduced("cross_entropy")
def _cross_entropy(
    logits: Array,
    labels: Array,
    where: Array | None,
    axis: int,
    smoothing: float,
    ignore_index: int | None,
) -> Array:
    name = "cross_entropy"
    logits = as_float(name, logits)
    masks = [] if where is None else [as_boolean(name, "where", where, logits.shape)]
    if is_class(labels):
        labels = _coded(labels, logits, axis, ignore_index)
        for mask in masks:
            labels = jnp.where(to_rank(mask, logits.ndim).any(axis), labels, IGNORED)
    else:
        labels = as_float(name, labels)
    loss = loss_operators.cross_entropy(logits, labels, *masks, axis=axis, smoothing=smoothing)
    return weak_like(loss, logits, None if is_class(labels) else labels)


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
