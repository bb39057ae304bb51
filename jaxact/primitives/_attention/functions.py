"""The public function of attention."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.primitives._attention import operators
from jaxact.primitives._core.arguments import (
    Operand,
    as_array,
    as_arrays,
    as_boolean,
    as_float,
    as_indices,
)
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced, spread
from jaxact.shapes._attention import AttentionOptions, check_heads, scores_shape
from jaxact.shapes._core.arguments import flag, integer, is_sequence, real
from jaxact.shapes._core.dtypes import float_type, is_float8
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import check_broadcasts
from jaxact.shapes._core.precision import PrecisionLike, read_precision
from jaxact.shapes._core.sizes import INT32_MAX, Shape, is_static

_NAME = "dot_product_attention"


def dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Operand | None = None,
    key_value_seq_lengths: Operand | None = None,
    local_window_size: int | Sequence[int] | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, without holding all scores.

    A key that a query does not see reaches nothing, even if it is NaN. A query that sees no key
    gives zeros and zero gradients. The manual has the error bounds.

    Args:
      query: `(*batch, T, N, H)`: T positions, and N heads of width H.
      key: `(*batch, S, K, H)`. Each run of `N / K` query heads shares a key head.
      value: `(*batch, S, K, V)`.
      bias: added to the scores, `(*batch, N, T, S)`, to which it broadcasts. -inf hides a key.
      mask: booleans that broadcast to the scores. A false one hides a key.
      scale: defaults to `1 / sqrt(H)`.
      is_causal: whether query `t` sees only the keys `s <= t`.
      query_seq_lengths: each example's number of queries. Later ones see no key.
      key_value_seq_lengths: each example's number of keys. Later ones are hidden.
      local_window_size: `(left, right)`, or one number for both. Query `t` then sees only the keys
        from `t - left` to `t + right`.
      precision: as in `jax.lax.dot_general`.

    Returns:
      An array of shape `(*batch, T, N, V)`.

    Raises:
      ShapeError: if the shapes do not fit together.
      ValueError: if `scale` is not finite, or `local_window_size` has the wrong length.
      TypeError: if `mask` has floats, `bias` has booleans, or the lengths are not integers.

    Examples:
      >>> value = jnp.array([1.0, 3.0, jnp.nan]).reshape(3, 1, 1)
      >>> query, key = jnp.zeros((2, 1, 1)), jnp.zeros((3, 1, 1))
      >>> print(jaxact.dot_product_attention(query, key, value, is_causal=True).ravel())
      [1. 2.]
    """
    query, key, value = (as_array(_NAME, x) for x in (query, key, value))
    check_heads(_NAME, query, key, value)
    lengths = (
        None if x is None else as_indices(_NAME, x)
        for x in (query_seq_lengths, key_value_seq_lengths)
    )
    left, right = _read_window(local_window_size)
    if flag(_NAME, "is_causal", is_causal):
        right = 0 if right is None else min(right, 0)
    known, traced = _read_scale(scale, query)
    options = AttentionOptions(known, left, right, read_precision(_NAME, precision))
    return _attention(query, key, value, *as_arrays(_NAME, bias, mask), *lengths, traced, options)


def _read_window(size: int | Sequence[int] | None) -> tuple[int | None, int | None]:
    argument = "local_window_size"
    if size is None:
        return None, None
    sides = size if is_sequence(size) else [integer(_NAME, argument, size, least=0)] * 2
    if len(sides) != 2:
        raise ValueError(f"{_NAME}: {argument} must be a number or (left, right), got {size}.")
    left, right = (min(max(integer(_NAME, argument, n), -INT32_MAX), INT32_MAX) for n in sides)
    return left, right


def _read_scale(scale: float | Array | None, query: Array) -> tuple[float, Array | None]:
    """As a known factor and a traced one."""
    width = query.shape[-1]
    if scale is None and is_static(width):
        return 1 / math.sqrt(max(width, 1)), None
    if scale is None:
        return 1.0, jnp.asarray(width) ** -0.5
    if isinstance(scale, jax.core.Tracer):
        if scale.shape:
            raise ShapeError(f"{_NAME}: scale must be a scalar, got shape {scale.shape}.")
        return 1.0, scale
    known = real(_NAME, "scale", scale)
    if math.isinf(known):
        raise ValueError(f"{_NAME}: scale must be finite, got {known}.")
    return known, None


@jitted("options")
@accepts_reduced(_NAME, as_they_are=["bias"], like_data=False)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    query_lengths: Array | None,
    key_lengths: Array | None,
    scale: Array | None,
    options: AttentionOptions,
) -> Array:
    dtype = float_type(_NAME, jnp.result_type(query, key, value))
    heads = [x.astype(dtype) for x in (query, key, value)]
    if scale is not None:
        heads = list(map(widen, heads))
        heads[0] *= as_float(_NAME, scale).astype(heads[0].dtype)
    scores = scores_shape(query, key)
    y = operators.attention(
        *heads,
        jnp.zeros((), np.float32) if bias is None else _bias(bias, query, scores),
        jnp.ones((), bool) if mask is None else _mask(mask, scores),
        _lengths("query_seq_lengths", query_lengths, scores[:-3]),
        _lengths("key_value_seq_lengths", key_lengths, scores[:-3]),
        options=options,
    )
    return weak_like(y.astype(dtype), query, key, value)


def _within_rank(x: Array, rank: int) -> Array:
    """Without a batch axis in the query, `jax.nn` still takes one of size 1 elsewhere."""
    return x[0] if x.ndim == rank + 1 and x.shape[0] == 1 else x


def _bias(bias: Array, query: Array, scores: Shape) -> Array:
    if bias.dtype == bool:
        raise TypeError(f"{_NAME}: bias is added to the scores. Pass booleans as `mask=`.")
    bias = _within_rank(as_float(_NAME, bias), len(scores))
    check_broadcasts(_NAME, "bias", bias.shape, scores)
    bias = spread(bias, jnp.swapaxes(query, -2, -3).sum(-1, keepdims=True))
    return to_rank(widen(bias) if is_float8(bias.dtype) else bias, len(scores))


def _mask(mask: Array, scores: Shape) -> Array:
    return to_rank(as_boolean(_NAME, "mask", _within_rank(mask, len(scores)), scores), len(scores))


def _lengths(argument: str, lengths: Array | None, batch: Shape) -> Array:
    if lengths is None:
        return jnp.zeros((), np.int32)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{_NAME}: {argument} must be integers, got {lengths.dtype}.")
    lengths = _within_rank(lengths, len(batch))
    check_broadcasts(_NAME, argument, lengths.shape, batch)
    most = min(jnp.iinfo(lengths.dtype).max, INT32_MAX)
    lengths = jnp.where(lengths < 0, 0, jnp.where(lengths > most, most, lengths))  # For `jet`.
    return lengths.astype(np.int32)[..., None, None, None]
