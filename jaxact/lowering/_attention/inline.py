"""The formula for `implementation("inline")`. It holds all scores, and hides no NaN."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._attention.scores import (
    after_dropout,
    allowed_pairs,
    with_one_rank,
    with_sinks,
)
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._softmax.inline import softmax
from jaxact.shapes._attention import AttentionOptions, Operands


def attention(x: Operands[Array], *, options: AttentionOptions) -> Array:
    x, query = with_one_rank(x), widen(x.query)
    group = x.query.shape[-2] // x.key.shape[-2]
    key, value = (
        (a if group == 1 else jnp.repeat(a, group, -2)).astype(query.dtype)
        for a in (x.key, x.value)
    )
    scores = jnp.einsum("...tnh,...snh->...nts", query, key, precision=options.precision)
    scores = scores * options.scale
    if options.soft_cap is not None:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    if x.bias is not None:
        scores += x.bias.astype(scores.dtype)
    if (allowed := allowed_pairs(x, options)) is not None:
        scores = jnp.where(allowed, scores, -np.inf)
    weights = softmax(with_sinks(scores, x.sinks), axes=(-1,))[..., : key.shape[-3]]
    weights = after_dropout(weights, x, options)
    y = jnp.einsum("...nts,...snh->...tnh", weights, value, precision=options.precision)
    return y.astype(x.query.dtype)
