"""Which scores count, and which weights stay, for the forms in StableHLO. src/scores.h is alike."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import to_rank
from jaxact.shapes._attention import AttentionOptions, Operands

# Each weight has a draw of so many bits, as in `jax.random.uniform`.
_DRAWN_BITS = 24


def with_one_rank(x: Operands[Array]) -> Operands[Array]:
    return x._replace(**{name: to_rank(a, x.query.ndim) for name, a in x.optional().items()})


def _all_of(conditions: list[Array]) -> Array | None:
    return functools.reduce(operator.and_, conditions) if conditions else None


def allowed_pairs(
    x: Operands[Array], options: AttentionOptions, first_query: Array | int = 0
) -> Array | None:
    """Booleans of the scores' rank that broadcast against them, or None if all would be true."""
    x, rank = with_one_rank(x), x.query.ndim
    queries = to_rank(first_query + jnp.arange(x.query.shape[-3], dtype=np.int32)[:, None], rank)
    keys = to_rank(jnp.arange(x.key.shape[-3], dtype=np.int32), rank)
    conditions = []
    if x.bias is not None:
        conditions.append(x.bias != -np.inf)
    if x.mask is not None:
        conditions.append(x.mask)
    if x.starts is not None:
        conditions.append(keys >= x.starts)
    if x.stops is not None:
        conditions.append(keys < x.stops)
    if options.left is not None:
        conditions.append(queries - keys <= options.left)
    if options.right is not None:
        conditions.append(keys - queries <= options.right)
    return _all_of(conditions)


def sees_a_key(allowed: Array) -> Array:
    """For each query of each head, as booleans that broadcast against the result."""
    return jnp.swapaxes(allowed.any(-1, keepdims=True), -2, -3)


def with_sinks(scores: Array, sinks: Array | None) -> Array:
    """The scores, and any sinks as one more column."""
    if sinks is None:
        return scores
    column = jnp.broadcast_to(sinks.astype(scores.dtype), (*scores.shape[:-1], 1))
    return jnp.concatenate([scores, column], -1)


def least_kept_draw(rate: float) -> int:
    return round(rate * 2**_DRAWN_BITS)


def kept_factor(rate: float) -> float:
    """What keeps the weights' mean."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def _draws(seeds: Array, keys: Array) -> Array:
    """A hash of each row's seed and each key's position, with MurmurHash3's constants."""
    bits = seeds ^ (keys * np.uint32(0x9E3779B9))
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits >> (32 - _DRAWN_BITS)


def after_dropout(weights: Array, x: Operands[Array], options: AttentionOptions) -> Array:
    x, conditions = with_one_rank(x), []
    if x.kept is not None:
        conditions.append(x.kept)
    if x.seeds is not None:
        keys = to_rank(jnp.arange(weights.shape[-1], dtype=np.uint32), weights.ndim)
        conditions.append(_draws(x.seeds, keys) >= least_kept_draw(options.dropout_rate))
        weights = weights * kept_factor(options.dropout_rate)
    is_kept = _all_of(conditions)
    return weights if is_kept is None else jnp.where(is_kept, weights, 0)
