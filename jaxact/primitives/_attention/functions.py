"""The public function of attention."""

import math
from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array

from jaxact.primitives._attention import programs
from jaxact.primitives._attention.ranges import NAME, read_limits
from jaxact.primitives._core.arguments import Operand, as_array, as_arrays
from jaxact.shapes._attention import AttentionOptions, Operands, check_heads
from jaxact.shapes._core.arguments import flag, real
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.precision import PrecisionLike, read_precision
from jaxact.shapes._core.sizes import is_static

# Within this factor of 1, a cap and its inverse leave scores their digits in float32.
LARGEST_CAP = 1e30


class _Keywords(TypedDict, total=False):
    scale: float | Array | None
    is_causal: bool
    query_seq_lengths: Operand | None
    key_value_seq_lengths: Operand | None
    local_window_size: int | Sequence[int | Array] | Array | None
    query_offset: Operand
    soft_cap: float | None
    sinks: Operand | None
    dropout_rate: float
    dropout_key: Array | None
    precision: PrecisionLike


@overload
def dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    *,
    return_residual: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...


@overload
def dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Array, Array]: ...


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
    local_window_size: int | Sequence[int | Array] | Array | None = None,
    query_offset: Operand = 0,
    soft_cap: float | None = None,
    sinks: Operand | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    return_residual: bool = False,
    precision: PrecisionLike = None,
) -> Array | tuple[Array, Array]:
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
      is_causal: whether the query at position `p` sees only the keys `s <= p`.
      query_seq_lengths: each example's number of queries. Later ones see no key.
      key_value_seq_lengths: each example's number of keys. Later ones are hidden.
      local_window_size: `(left, right)`, or one number for both. The query at position `p` then
        sees only the keys from `p - left` to `p + right`. It may be traced.
      query_offset: the position of the first query, as after a cache. It is an int or one for each
        example, and may be traced.
      soft_cap: turns each scaled score into `soft_cap * tanh(score / soft_cap)`, before the bias.
      sinks: `(N,)`, a logit for each query head that joins the softmax's sum and has no value.
      dropout_rate: the chance that a weight is zeroed. The others are scaled up to keep the mean.
      dropout_key: a random key, needed for a rate above 0. It draws the same in every form.
      return_residual: whether to give each row's logsumexp too.
      precision: as in `jax.lax.dot_general`.

    Returns:
      An array of shape `(*batch, T, N, V)`. With `return_residual` it comes in a pair with the
      logsumexp, `(*batch, T, N)`, which as in `jax.nn` has the same type and no derivative. It is
      -inf for a row with no key and no sink.

    Raises:
      ShapeError: if the shapes do not fit together.
      ValueError: if `scale`, `soft_cap` or `dropout_rate` is out of range, `dropout_key` is
        missing, or `local_window_size` has the wrong length.
      TypeError: if `mask` has floats, `bias` has booleans, the lengths, the window or the offset
        are not integers, or `dropout_key` is not one key.

    Examples:
      >>> value = jnp.array([1.0, 3.0, jnp.nan]).reshape(3, 1, 1)
      >>> query, key = jnp.zeros((2, 1, 1)), jnp.zeros((3, 1, 1))
      >>> print(jaxact.dot_product_attention(query, key, value, is_causal=True).ravel())
      [1. 2.]
      >>> print(jaxact.dot_product_attention(query[1:], key, value, is_causal=True, query_offset=1))
      [[[2.]]]
    """
    query, key, value = (as_array(NAME, x) for x in (query, key, value))
    check_heads(NAME, query, key, value)
    bias, mask, sinks = as_arrays(NAME, bias, mask, sinks)
    band, limits = read_limits(
        is_causal, local_window_size, query_offset, query_seq_lengths, key_value_seq_lengths
    )
    known_scale, traced_scale = _read_scale(scale, query)
    rate, dropout_key = _read_dropout(dropout_rate, dropout_key)
    options = AttentionOptions(
        known_scale, read_precision(NAME, precision), *band, _read_cap(soft_cap), rate
    )
    return programs.attention(
        Operands(query, key, value, mask=mask),
        bias,
        sinks,
        limits,
        traced_scale,
        dropout_key,
        options,
        flag(NAME, "return_residual", return_residual),
    )


def _read_cap(soft_cap: float | None) -> float | None:
    cap = None if soft_cap is None else real(NAME, "soft_cap", soft_cap)
    if cap is not None and (soft_cap is True or not 1 / LARGEST_CAP <= cap <= LARGEST_CAP):
        raise ValueError(
            f"{NAME}: soft_cap must be None or positive, from 1e-30 to 1e30, got {soft_cap}."
        )
    return cap


def _read_dropout(dropout_rate: float, key: Array | None) -> tuple[float, Array | None]:
    rate = real(NAME, "dropout_rate", dropout_rate)
    if not 0 <= rate <= 1:
        raise ValueError(f"{NAME}: dropout_rate must be from 0 to 1, got {rate}.")
    if rate == 0:
        return 0.0, None
    if key is None:
        raise ValueError(f"{NAME}: dropout_rate={rate} needs a dropout_key.")
    try:
        is_one_key = jax.eval_shape(jax.random.key_data, key).ndim == 1
    except (TypeError, ValueError):
        is_one_key = False
    if not is_one_key:
        raise TypeError(
            f"{NAME}: dropout_key must be one key, such as jax.random.key(0), got {key!r:.60}."
        )
    return rate, key


def _read_scale(scale: float | Array | None, query: Array) -> tuple[float, Array | None]:
    """As a known factor and a traced one."""
    width = query.shape[-1]
    if scale is None and is_static(width):
        return 1 / math.sqrt(max(width, 1)), None
    if scale is None:
        return 1.0, jnp.asarray(width) ** -0.5
    if isinstance(scale, jax.core.Tracer):
        if scale.shape:
            raise ShapeError(f"{NAME}: scale must be a scalar, got shape {scale.shape}.")
        return 1.0, scale
    known = real(NAME, "scale", scale)
    if math.isinf(known):
        raise ValueError(f"{NAME}: scale must be finite, got {known}.")
    return known, None
