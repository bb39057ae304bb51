"""Attention as models spell it: a masked score is set to a low number, and so still counts.

In jaxact's, a masked key does not count at all. The two differ only for a query that has no key
with a score far above that number.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxact.lowering._attention.operands import sees_a_key
from jaxact.lowering._core.arrays import widen
from jaxact.primitives._attention.functions import dot_product_attention


def filled_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    fill: float,
    scale: float | Array,
    precision: lax.Precision,
) -> Array:
    """`softmax(where(mask, scale * query @ key.T + bias, fill)) @ value`."""

    def fused() -> Array:
        y = dot_product_attention(query, key, value, bias, mask, scale=scale, precision=precision)
        if mask is not None and fill > -np.inf:
            group = query.shape[-2] // key.shape[-2]
            mean = jnp.repeat(value.mean(-3, keepdims=True), group, -2)
            return jnp.where(sees_a_key(mask), y, mean)
        if bias is None:
            return y if mask is None else jnp.where(sees_a_key(mask), y, np.nan)
        is_finite = bias != -np.inf
        return jnp.where(sees_a_key(is_finite if mask is None else mask & is_finite), y, np.nan)

    if bias is None or mask is None or fill == -np.inf:
        return fused()
    # A bias that is itself a mask, as for padding on the left, can put all of a query's scores as
    # low as the masked ones. The checkpoint keeps `cond` from storing scores for the other branch.
    is_sunk = mask.any(-1) & ~(mask & (bias > fill / 2)).any(-1)
    spelled = partial(_spelled_out, query, key, value, bias, mask, fill, scale, precision)
    return lax.cond(_any_example(is_sunk.any()), jax.checkpoint(spelled), fused)


@custom_vmap
def _any_example(flag: Array) -> Array:
    """The same for all examples of a `vmap`, under which `cond` would else run both branches."""
    return flag


@_any_example.def_vmap
def _any_of_batch(size: int, has_axis: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_example(flags.any()), False


def _spelled_out(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array,
    fill: float,
    scale: float | Array,
    precision: lax.Precision,
) -> Array:
    *batch, queries, heads, width = query.shape
    keys, key_heads = key.shape[-3:-1]
    product = partial(jnp.einsum, precision=precision)
    grouped = widen(query).reshape(*batch, queries, key_heads, -1, width)
    scores = product("...tkgh,...skh->...kgts", grouped, widen(key))
    scores = scores.reshape(*batch, heads, queries, keys) * jnp.asarray(scale, scores.dtype)
    # How much of a score survives beside such a bias depends on the type in which they are added.
    weights = jax.nn.softmax(widen(jnp.where(mask, scores.astype(bias.dtype) + bias, fill)))
    weights = weights.astype(scores.dtype).reshape(*batch, key_heads, -1, queries, keys)
    y = product("...kgts,...skh->...tkgh", weights, widen(value))
    return y.reshape(*batch, queries, heads, -1).astype(query.dtype)
