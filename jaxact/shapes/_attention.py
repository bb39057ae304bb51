"""The shape rules of attention.

The primitive always has seven operands. The last four broadcast against the scores, which are
`(*batch, heads, queries, keys)`, and one of rank 0 stands for none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxact.shapes._core.axes import Abstract, Axis, shared_axes
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import Shaped, check_broadcasts, expect, expect_kind
from jaxact.shapes._core.precision import Precision
from jaxact.shapes._core.sizes import Shape


class AttentionOptions(NamedTuple):
    scale: float
    # Query t sees the keys from `t - left` to `t + right`. None is no limit.
    left: int | None
    right: int | None
    precision: Precision


def is_given(operand: Shaped) -> bool:
    return len(operand.shape) > 0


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


def attention(
    name: str,
    query: Abstract,
    key: Abstract,
    value: Abstract,
    bias: Abstract,
    mask: Abstract,
    query_lengths: Abstract,
    key_lengths: Abstract,
    **_: object,
) -> list[Abstract]:
    """The result; the same before it is rounded; and each row's top and total."""
    check_heads(name, query, key, value)
    expect_kind(name, np.floating, query=query, bias=bias)
    expect(name, "key", key, key.shape, query.dtype)
    expect(name, "value", value, value.shape, query.dtype)
    expect_kind(name, np.bool_, mask=mask)
    scores = scores_shape(query, key)
    check_broadcasts(name, "bias", bias.shape, scores)
    check_broadcasts(name, "mask", mask.shape, scores)
    for argument, lengths in (("query_lengths", query_lengths), ("key_lengths", key_lengths)):
        expect(name, argument, lengths, lengths.shape, np.int32)
        check_broadcasts(name, argument, lengths.shape, (*scores[:-3], 1, 1, 1))
    batch = shared_axes(query.axes[:-3], key.axes[:-3], value.axes[:-3])
    rows, wide = (*batch, *query.axes[-3:-1]), accumulator_type(query.dtype)
    axes = (*rows, value.axes[-1])
    return [Abstract(axes, query.dtype), Abstract(axes, wide), *[Abstract(rows, wide)] * 2]


def examples_and_heads(
    query: Abstract, key: Abstract, value: Abstract, *per_score: Abstract, **_: object
) -> Sequence[Axis]:
    """The axes along which it may be split. A group of heads stays with its key's head."""
    axes = [(*x.axes[:-3], x.axes[-2]) for x in (query, key, value)]
    *examples, heads = shared_axes(*axes, *(x.axes[:-2] for x in per_score))
    if key.shape[-2] not in (1, heads.size):
        heads = heads._replace(
            sources=heads.sources + key.axes[-2].sources + value.axes[-2].sources
        )
    return [*examples, heads]
