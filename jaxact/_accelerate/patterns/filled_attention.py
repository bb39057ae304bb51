"""Attention as models spell it: a masked score is set to a low number, and so still counts.

In jaxact's, a masked key does not count at all. The two differ only for a query that has no key
with a score far above that number.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxact.lowering._attention.operands import sees_a_key
from jaxact.lowering._core.arrays import widen
from jaxact.primitives._attention.functions import dot_product_attention
from jaxact.primitives._core.avals import vary_together

# A block that is spelled out stays in the cache, if that leaves its products enough rows.
_SCORES_PER_BLOCK, _LEAST_QUERIES = 2**18, 32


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
    options: dict[str, Any] = {"fill": fill, "precision": precision}
    if bias is None or mask is None or fill == -np.inf:
        return _fused(query, key, value, bias, mask, scale, **options)
    # Devices may take different branches, so no gradient may be summed over them inside one.
    *arrays, factor = vary_together(*map(jnp.asarray, (query, key, value, bias, mask, scale)))
    options["scale"] = factor if isinstance(scale, Array) else scale
    fused, spelled = (partial(fn, *arrays, **options) for fn in (_fused, _spelled_out))
    # A bias that is itself a mask, as for padding on the left, can put all of a query's scores as
    # low as the masked ones. The checkpoint keeps `cond` from storing arrays for the other branch.
    is_sunk = mask.any(-1) & ~(mask & (bias > fill / 2)).any(-1)
    return lax.cond(_any_example(is_sunk.any()), jax.checkpoint(spelled), fused)


def _fused(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: float | Array,
    *,
    fill: float,
    precision: lax.Precision,
) -> Array:
    """jaxact's operator, with the model's result for a query that has no key."""
    y = dot_product_attention(query, key, value, bias, mask, scale=scale, precision=precision)
    if mask is not None and fill > -np.inf:
        mean, group = value.mean(-3, keepdims=True), query.shape[-2] // key.shape[-2]
        return jnp.where(sees_a_key(mask), y, mean if group == 1 else jnp.repeat(mean, group, -2))
    if bias is not None:
        mask = bias != -np.inf if mask is None else mask & (bias != -np.inf)
    # As a term of a sum, the NaN is seen by `checkify`.
    return y if mask is None else y + jnp.where(sees_a_key(mask), -0.0, np.nan).astype(y.dtype)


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
    scale: float | Array,
    *,
    fill: float,
    precision: lax.Precision,
) -> Array:
    """The formula itself, in blocks of queries, since its memory is reserved for every call."""
    *batch, _, heads, width = query.shape
    keys, key_heads = key.shape[-3:-1]
    product = partial(jnp.einsum, precision=precision)

    def of_query(row: Array, t: Array) -> Array:
        own_bias, own_mask = (x[..., 0 if x.shape[-2] == 1 else t, :] for x in (bias, mask))
        grouped = widen(row).reshape(*batch, key_heads, -1, width)
        scores = product("...kgh,...skh->...kgs", grouped, widen(key))
        scores = scores.reshape(*batch, heads, keys) * jnp.asarray(scale, scores.dtype)
        # How much of a score survives beside such a bias depends on the type of their sum.
        filled = jnp.where(own_mask, scores.astype(bias.dtype) + own_bias, fill)
        weights = jax.nn.softmax(widen(filled)).astype(scores.dtype)
        y = product(
            "...kgs,...skh->...kgh", weights.reshape(*batch, key_heads, -1, keys), widen(value)
        )
        return y.reshape(*batch, heads, -1).astype(query.dtype)

    rows = jnp.moveaxis(query, -3, 0), jnp.arange(query.shape[-3])
    block = max(_SCORES_PER_BLOCK // math.prod((*batch, heads, keys)), _LEAST_QUERIES)
    y = lax.map(jax.checkpoint(lambda pair: of_query(*pair)), rows, batch_size=block)
    return jnp.moveaxis(y, 0, -3)
