"""The way from attention's arguments to its primitive's operands, and back from its results."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.primitives._attention import operators
from jaxact.primitives._attention.ranges import NAME, Band, Limits, key_ranges, within_rank
from jaxact.primitives._core.arguments import as_boolean, as_float
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced, spread
from jaxact.shapes._attention import AttentionOptions, Operands, scores_shape
from jaxact.shapes._core.dtypes import float_type, is_float8, is_half
from jaxact.shapes._core.operands import check_broadcasts
from jaxact.shapes._core.sizes import Shape


@jitted("options", "return_residual")
@accepts_reduced(NAME, as_they_are=["bias", "sinks"], like_data=False)
def attention(
    x: Operands[Array],
    bias: Array | None,
    sinks: Array | None,
    limits: Limits,
    scale: Array | None,
    dropout_key: Array | None,
    options: AttentionOptions,
    return_residual: bool,
) -> Array | tuple[Array, Array]:
    """The parameters come apart from `x`, since they may stay reduced."""
    heads = x.query, x.key, x.value
    dtype = float_type(NAME, jnp.result_type(*heads))
    *batch, _, queries, _ = scores = scores_shape(x.query, x.key)
    band, starts, stops = key_ranges(Band(options.left, options.right), limits, (*batch,), queries)
    operands = Operands(
        *_typed_heads(*heads, dtype, scale),
        bias=None if bias is None else _bias(bias, x.query, scores),
        mask=None if x.mask is None else _mask(x.mask, scores),
        starts=starts,
        stops=stops,
        sinks=None if sinks is None else _sinks(sinks, x.query, scores),
        seeds=None if dropout_key is None else _seeds(dropout_key, scores),
    )
    options = options._replace(left=band.left, right=band.right)
    if not return_residual:
        return weak_like(operators.attention(operands, options=options).astype(dtype), *heads)
    y, top, total = operators.attention.with_saved(2, operands, options=options)
    y, logsumexp = (weak_like(a.astype(dtype), *heads) for a in (y, top + jnp.log(total)))
    return y, logsumexp


def _typed_heads(
    query: Array, key: Array, value: Array, dtype: np.dtype, scale: Array | None
) -> tuple[Array, Array, Array]:
    """A cache in half precision stays so, and is not copied."""
    query = query.astype(dtype)
    if scale is not None:
        query = widen(query)
        query *= as_float(NAME, scale).astype(query.dtype)
    key, value = (a if is_half(a.dtype) else a.astype(dtype) for a in (key, value))
    return query, key, value


def _parameter(x: Array, query: Array) -> Array:
    x = spread(x, jnp.swapaxes(query, -2, -3).sum(-1, keepdims=True))
    return to_rank(widen(x) if is_float8(x.dtype) else x, query.ndim)


def _bias(bias: Array, query: Array, scores: Shape) -> Array:
    if bias.dtype == bool:
        raise TypeError(f"{NAME}: bias is added to the scores. Pass booleans as `mask=`.")
    bias = within_rank(as_float(NAME, bias), len(scores))
    check_broadcasts(NAME, "bias", bias.shape, scores)
    return _parameter(bias, query)


def _sinks(sinks: Array, query: Array, scores: Shape) -> Array:
    check_broadcasts(NAME, "sinks", sinks.shape, scores[:-2])
    return _parameter(jnp.expand_dims(as_float(NAME, sinks), (-2, -1)), query)


def _mask(mask: Array, scores: Shape) -> Array:
    return to_rank(as_boolean(NAME, "mask", within_rank(mask, len(scores)), scores), len(scores))


def _seeds(key: Array, scores: Shape) -> Array:
    """With one for each row, a shard or a block of rows draws as it does in the whole."""
    return jax.random.bits(key, (*scores[:-1], 1), np.uint32)
