"""The shape rules of softmax and what is built on it. `scale` is the inverse of a temperature."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxact.shapes._core.axes import Abstract, Axis, alike, rows, shared_axes
from jaxact.shapes._core.dtypes import accumulator_type, widest_accumulator
from jaxact.shapes._core.operands import Shaped, check_broadcasts, expect, expect_kind
from jaxact.shapes._core.sizes import other_axes

# The primitive's label for a row without a loss, and one for a row whose loss is NaN.
IGNORED, NO_CLASS = -1, -2


def value(name: str, x: Abstract, scale: Abstract | None = None, **_: object) -> Abstract:
    if scale is not None:
        expect(name, "scale", scale, ())
        expect_kind(name, np.floating, scale=scale)
    return x


def tangent(
    name: str, dx: Abstract, y: Abstract, scale: Abstract | None = None, **_: object
) -> Abstract:
    return value(name, alike(name, dx=dx, y=y), scale)


def gradient(
    name: str, dy: Abstract, y: Abstract, scale: Abstract | None = None, **_: object
) -> Abstract:
    return value(name, alike(name, dy=dy, y=y), scale)


def _per_row(x: Abstract, axes: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(x.axes[axis] for axis in other_axes(len(x.axes), axes))


def logsumexp(
    name: str, x: Abstract, *, axes: Sequence[int], saves_softmax: bool = False, **_: object
) -> list[Abstract]:
    """The result, and each row's `rest` or else its softmax."""
    expect_kind(name, np.floating, x=x)
    kept = _per_row(x, axes)
    saved = Abstract(x.axes if saves_softmax else kept, accumulator_type(x.dtype))
    return [Abstract(kept, x.dtype), saved]


def is_class(labels: Shaped) -> bool:
    """Whether each label names a class. Otherwise they are probabilities."""
    return jnp.issubdtype(labels.dtype, jnp.integer)


_T = TypeVar("_T", covariant=True)


class LossOperands(NamedTuple, Generic[_T]):
    """Those of cross-entropy. The targets are `weights * ((1 - smoothing) * labels + a share)`."""

    logits: _T
    labels: _T
    where: _T | None = None
    smoothing: _T | None = None  # A scalar.
    weights: _T | None = None  # One for each class.


def cross_entropy(
    name: str, x: LossOperands[Abstract], *, axis: int, **_: object
) -> list[Abstract]:
    """The loss, and each row's `rest`."""
    logits, labels, where, smoothing, weights = x
    expect_kind(name, np.floating, logits=logits)
    kept, dtype = Abstract(_per_row(logits, [axis]), logits.dtype), accumulator_type(logits.dtype)
    if is_class(labels):
        expect(name, "labels", labels, kept.shape)
        axes = shared_axes(kept.axes, labels.axes)
    else:
        expect_kind(name, np.floating, labels=labels)
        expect(name, "labels", labels, logits.shape)
        axes = shared_axes(kept.axes, _per_row(labels, [axis]))
        dtype = widest_accumulator(dtype, labels.dtype)
    if where is not None:
        expect_kind(name, np.bool_, where=where)
        check_broadcasts(name, "where", where.shape, logits.shape)
    if smoothing is not None:
        expect(name, "smoothing", smoothing, (), dtype)
    if weights is not None:
        expect(name, "weights", weights, (logits.shape[axis],), dtype)
    return [Abstract(axes, dtype)] * 2


def cross_entropy_rows(x: LossOperands[Abstract], *, axis: int, **_: object) -> Sequence[Axis]:
    logits, labels, where = x.logits, x.labels, [] if x.where is None else [x.where]
    if is_class(labels):
        return shared_axes(rows(logits, *where, axes=[axis]), labels.axes)
    return rows(logits, labels, *where, axes=[axis])
