"""The patterns of softmax, logsumexp and cross-entropy."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact._accelerate.context import LeftToJax
from jaxact._accelerate.patterns.axes import Labels
from jaxact._accelerate.patterns.language import (
    Argument,
    Match,
    Pattern,
    Read,
    Swap,
    either,
    size_of,
)
from jaxact.lowering._softmax.losses import names_a_class
from jaxact.primitives._softmax import functions, loss_functions
from jaxact.shapes._core.dtypes import accumulator_type

_CLASSES = 3


def softmax(x: Array) -> Array:
    """Along the last axis, as `jax.nn` spells it and as people do."""
    top = x.max(-1, keepdims=True)
    top = either(jnp.maximum(-np.inf, top), top)
    weights = jnp.exp(x - either(lax.stop_gradient(top), top))
    return weights / weights.sum(-1, keepdims=True)


def _masked_softmax(x: Array, where: Array) -> Array:
    return jax.nn.softmax(x, where=where)


def _logsumexp(x: Array, where: Array) -> Array:
    return either(jax.nn.logsumexp(x), jax.nn.logsumexp(x, where=where))


def _pick(row: Array, label: Array, count: Array) -> Array:
    index = either(lax.select(label < 0, label + count, label), label)
    return row.at[index].get(mode="fill", wrap_negative_indices=False)


# Both give NaN for a label that is out of range, but only the first then has a gradient.


def _picked_logit(x: Array, label: Array, count: Array) -> Array:
    return jax.nn.logsumexp(x) - _pick(x, label, count)


def _picked_log_probability(x: Array, label: Array, count: Array) -> Array:
    return -_pick(jax.nn.log_softmax(x), label, count)


def _probability_loss(x: Array, labels: Array, where: Array) -> Array:
    masked = (labels * jax.nn.log_softmax(x, where=where)).sum(where=where)
    return -either((labels * jax.nn.log_softmax(x)).sum(), masked)


def _in_order(match: Match) -> Labels:
    """All atoms, first those of x as it lies in memory."""
    return tuple(
        dict.fromkeys([*match.operands["x"].atoms, *match.result, *match.reduced[_CLASSES]])
    )


def _swap_along_axes(fn: Callable[..., Array], reduces: bool, match: Match) -> Swap:
    order, classes = _in_order(match), match.reduced[_CLASSES]
    axes, mask = [(atom,) for atom in order], match.operands.get("where")
    match.operands["x"].check_spanning(axes)

    def run(read: Read) -> list[Array]:
        x = match.operands["x"].spanning(read, axes, match.widest_type("x"))
        where = None if mask is None else mask.within(read, axes)
        return [fn(x, [order.index(atom) for atom in classes], where=where)]

    return Swap(run, [tuple(atom for atom in order if not reduces or atom not in classes)])


def _swap_loss(match: Match, *, stops_bad_labels: bool = False) -> Swap:
    operands, order = match.operands, _in_order(match)
    classes = tuple(atom for atom in order if atom in match.reduced[_CLASSES])
    if "count" in operands and operands["count"].constant != size_of(classes):
        raise LeftToJax("negative labels do not count from the last class")
    rows = [(atom,) for atom in order if atom not in classes]
    axis = order.index(classes[0]) if classes else len(rows)
    axes = [*rows[:axis], classes, *rows[axis:]]
    for name in ("x", "labels"):
        if name in operands:
            operands[name].check_spanning(axes)
    # Half-precision logits go in as they are, even if the program widens them first.
    dtype = operands["x"].source_type
    if accumulator_type(dtype).itemsize < match.dtype.itemsize:
        dtype = match.dtype

    def run(read: Read) -> list[Array]:
        if (label := operands.get("label")) is not None:
            labels = label.spanning(read, rows, label.dtype)
            if "count" in operands:
                labels = jnp.where(labels < 0, labels + size_of(classes), labels)
        else:
            labels = operands["labels"].spanning(read, axes, operands["labels"].source_type)
        where = operands["where"].within(read, axes) if "where" in operands else None
        x = operands["x"].spanning(read, axes, dtype)
        loss = loss_functions.cross_entropy(x, labels, axis=axis, where=where)
        if stops_bad_labels:
            loss = jnp.where(names_a_class(labels, x, axis), loss, np.nan)
        return [loss]

    return Swap(run, [tuple(atom for (atom,) in rows)])


_ROW, _INDEX = Argument((_CLASSES,)), Argument((), np.int32)
_pattern = partial(
    Pattern, x=_ROW, labels=_ROW, where=Argument((_CLASSES,), bool), label=_INDEX, count=_INDEX
)

PATTERNS = [
    _pattern("cross_entropy", "loss", _picked_logit, _swap_loss),
    _pattern(
        "cross_entropy", "loss", _picked_log_probability, partial(_swap_loss, stops_bad_labels=True)
    ),
    _pattern("cross_entropy", "loss", _probability_loss, _swap_loss),
    _pattern(
        "logsumexp", "loss", _logsumexp, partial(_swap_along_axes, loss_functions.logsumexp, True)
    ),
    _pattern(
        "softmax", "softmax", _masked_softmax, partial(_swap_along_axes, functions.softmax, False)
    ),
    _pattern("softmax", "softmax", softmax, partial(_swap_along_axes, functions.softmax, False)),
]
