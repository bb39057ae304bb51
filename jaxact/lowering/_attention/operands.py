"""The operands of attention by name, and the pairs of a query and a key that they allow."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import to_rank
from jaxact.shapes._attention import AttentionOptions, is_given


class Operands(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array
    mask: Array
    query_lengths: Array
    key_lengths: Array


def allowed_pairs(
    x: Operands, options: AttentionOptions, first_query: Array | int = 0
) -> Array | None:
    """Booleans of the scores' rank that broadcast against them, or None if all would be true."""
    rank = x.query.ndim
    queries = to_rank(first_query + jnp.arange(x.query.shape[-3], dtype=np.int32)[:, None], rank)
    keys = to_rank(jnp.arange(x.key.shape[-3], dtype=np.int32), rank)
    conditions = []
    if is_given(x.bias):
        conditions.append(to_rank(x.bias, rank) != -np.inf)
    if is_given(x.mask):
        conditions.append(to_rank(x.mask, rank))
    if is_given(x.query_lengths):
        conditions.append(queries < to_rank(x.query_lengths, rank))
    if is_given(x.key_lengths):
        conditions.append(keys < to_rank(x.key_lengths, rank))
    if options.left is not None:
        conditions.append(queries - keys <= options.left)
    if options.right is not None:
        conditions.append(keys - queries <= options.right)
    return functools.reduce(operator.and_, conditions) if conditions else None


def sees_a_key(allowed: Array) -> Array:
    """For each query of each head, as booleans that broadcast against the result."""
    return jnp.swapaxes(allowed.any(-1, keepdims=True), -2, -3)
