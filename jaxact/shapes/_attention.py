"""The shape rules of attention."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxact.shapes._core.axes import Abstract, Axis, shared_axes
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import Shaped, check_broadcasts, expect_kind, expect_type
from jaxact.shapes._core.precision import Precision
from jaxact.shapes._core.sizes import Shape

_T = TypeVar("_T", covariant=True)


class Operands(NamedTuple, Generic[_T]):
    """The optional ones broadcast against the scores, which are `(*batch, heads, queries, keys)`.

    The result has the query's type. The key and the value may be narrower, as a cache often is.
    """

    query: _T
    key: _T
    value: _T
    bias: _T | None = None
    mask: _T | None = None
    kept: _T | None = None  # A model's own dropout: a weight is zeroed where this is false.
    # These have one number for each row of the scores.
    starts: _T | None = None  # The first key that the query sees.
    stops: _T | None = None  # The one after its last.
    sinks: _T | None = None
    seeds: _T | None = None  # Of the dropout at `dropout_rate`.

    def optional(self) -> dict[str, _T]:
        """Those that are there."""
        names = (name for name in self._field_defaults if getattr(self, name) is not None)
        return {name: getattr(self, name) for name in names}


class AttentionOptions(NamedTuple):
    scale: float
    precision: Precision
    # Besides `starts` and `stops`, query t sees only the keys from `t - left` to `t + right`.
    left: int | None = None
    right: int | None = None
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    # The shapes that the key and the value had before any reshape, if that is known. XLA copies a
    # cache that has just been updated unless it is read in its own shape.
    stored: tuple[Shape, Shape] | None = None


# What the forward pass saves. A row's weights are `exp(score - top) / total`.
SAVED = ("top", "total", "wide_y")

_PER_ROW = ("starts", "stops", "sinks", "seeds")
_EXACT_TYPES = {
    "mask": "bool",
    "kept": "bool",
    "starts": "int32",
    "stops": "int32",
    "seeds": "uint32",
}


def scores_shape(query: Shaped, key: Shaped) -> Shape:
    *batch, queries, heads, _ = query.shape
    return (*batch, heads, queries, key.shape[-3])


def check_heads(name: str, query: Shaped, key: Shaped, value: Shaped) -> None:
    q, k, v = query.shape, key.shape, value.shape
    if min(map(len, (q, k, v))) < 3:
        problem = "each needs the axes (*batch, length, heads, width)"
    elif k[:-1] != v[:-1]:
        problem = "key and value may differ only in their widths"
    elif q[:-3] != k[:-3]:
        problem = "query and key must have the same batch axes"
    elif q[-1] != k[-1]:
        problem = "query and key must have the same width"
    elif q[-2] != k[-2] and (k[-2] == 0 or q[-2] % k[-2] != 0):
        problem = "the key's heads must divide the query's"
    else:
        return
    raise ShapeError(f"{name}: {problem}, got query {q}, key {k} and value {v}.")


def attention(name: str, x: Operands[Abstract], **_: object) -> list[Abstract]:
    """The result, and what is saved."""
    query, key, value = x.query, x.key, x.value
    check_heads(name, query, key, value)
    expect_kind(name, np.floating, query=query, key=key, value=value)
    scores = scores_shape(query, key)
    for argument, operand in x.optional().items():
        if argument in _EXACT_TYPES:
            expect_type(name, argument, operand, _EXACT_TYPES[argument])
        else:
            expect_kind(name, np.floating, **{argument: operand})
        full = (*scores[:-1], 1) if argument in _PER_ROW else scores
        check_broadcasts(name, argument, operand.shape, full)
    batch = shared_axes(query.axes[:-3], key.axes[:-3], value.axes[:-3])
    rows, wide = (*batch, *query.axes[-3:-1]), accumulator_type(query.dtype)
    axes = (*rows, value.axes[-1])
    return [
        Abstract(axes, query.dtype),
        Abstract(rows, wide),
        Abstract(rows, wide),
        Abstract(axes, wide),
    ]


def examples_and_heads(x: Operands[Abstract], **_: object) -> Sequence[Axis]:
    """The axes along which it may be split. A group of heads stays with its key's head."""
    key, value = x.key, x.value
    axes = [(*a.axes[:-3], a.axes[-2]) for a in (x.query, key, value)]
    *examples, heads = shared_axes(*axes, *(a.axes[:-2] for a in x.optional().values()))
    if key.shape[-2] not in (1, heads.size):
        heads = heads._replace(
            sources=heads.sources + key.axes[-2].sources + value.axes[-2].sources
        )
    return [*examples, heads]
