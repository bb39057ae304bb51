"""The formula for `implementation("inline")`. It holds all scores, and hides no NaN."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._attention.operands import Operands, allowed_pairs
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._softmax.inline import softmax
from jaxact.shapes._attention import AttentionOptions, is_given


def attention(*operands: Array, options: AttentionOptions) -> Array:
    x = Operands(*operands)
    group = x.query.shape[-2] // x.key.shape[-2]
    key, value = (widen(a if group == 1 else jnp.repeat(a, group, -2)) for a in (x.key, x.value))
    scores = jnp.einsum("...tnh,...snh->...nts", widen(x.query), key, precision=options.precision)
    scores = scores * options.scale
    if is_given(x.bias):
        scores += to_rank(x.bias.astype(scores.dtype), scores.ndim)
    if (allowed := allowed_pairs(x, options)) is not None:
        scores = jnp.where(allowed, scores, -np.inf)
    weights = softmax(scores, axes=(-1,))
    y = jnp.einsum("...nts,...snh->...tnh", weights, value, precision=options.precision)
    return y.astype(x.query.dtype)
