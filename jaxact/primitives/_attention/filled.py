"""Attention as models spell it: a masked score is set to a low number, and so still counts.

In jaxact's, a masked key does not count at all. The two differ only for a query that has no key
with a score far above that number.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from jaxact.lowering._attention.scores import sees_a_key
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.primitives._attention.functions import dot_product_attention
from jaxact.primitives._core.avals import vary_together
from jaxact.primitives._core.programs import jitted

# A block that is spelled out stays in the cache, if that leaves its products enough rows.
_SCORES_PER_BLOCK, _LEAST_QUERIES = 2**18, 32
# A scale that follows a mask shrinks its fill, as by the root of a head's width.
_SLACK = 32


def highest_fill(dtype: DTypeLike) -> float:
    """A score that is replaced by this or less has a weight of 0, unless all in its row are."""
    return max(-1e9, float(jnp.finfo(dtype).min) / 4)


class Scores(NamedTuple):
    """`where(mask, scale * product + bias, fill)`. Weights are zeroed where `kept` is false.

    Its arrays have the scores' rank. A scale or a fill that is known is a Python float. `kept` is
    the very object `mask` if the two are known to be equal.
    """

    scale: Any = 1.0
    bias: Array | None = None
    mask: Array | None = None
    fill: Any = -np.inf
    kept: Array | None = None

    def in_at_least(self, dtype: DTypeLike) -> "Scores":
        """For a step in that type, at which a narrower bias or fill could overflow."""
        if self.bias is None or not jnp.issubdtype(dtype, jnp.floating):
            return self
        return self._replace(bias=self.bias.astype(jnp.promote_types(self.bias.dtype, dtype)))

    def shifted(self, shift: Array) -> "Scores":
        is_unchanged = isinstance(self.fill, float) and self.fill == -np.inf
        bias = shift if self.bias is None else self.bias + shift
        return self._replace(bias=bias, fill=self.fill if is_unchanged else self.fill + shift)

    def scaled(self, factor: Any) -> "Scores":
        bias = None if self.bias is None else self.bias * factor
        fill = self.fill if self.mask is None else self.fill * factor
        return self._replace(scale=self.scale * factor, bias=bias, fill=fill)

    def masked(self, mask: Array, fill: Any) -> "Scores":
        if self.mask is None:
            return self._replace(mask=mask, fill=fill)
        is_same = isinstance(self.fill, float) and self.fill == fill
        fill = fill if is_same else jnp.where(mask, self.fill, fill)
        return self._replace(mask=self.mask & mask, fill=fill)


def filled_attention(
    query: Array, key: Array, value: Array, scores: Scores, precision: lax.Precision
) -> Array:
    """`where(kept, softmax(scores), 0) @ value`."""
    scale, bias, mask, fill, kept = scores
    if not isinstance(scale, float):
        query, key, value = map(widen, (query, key, value))
        query, scale = query * jnp.swapaxes(scale, -2, -3).astype(query.dtype), 1.0
    heads, options = (query, key, value), {"scale": scale, "precision": precision}
    is_low = isinstance(fill, float) and fill <= highest_fill(query.dtype) / _SLACK
    if is_low and (bias is None or fill == -np.inf) and (kept is None or kept is mask):
        keyless = "zero" if kept is not None else "mean" if fill > -np.inf else "nan"
        return _fused(*heads, bias, mask, keyless=keyless, **options)
    ones = (1,) * query.ndim
    options["zeroes_only_masked"] = kept is None or kept is mask
    bias = jnp.zeros(ones, widen(query).dtype) if bias is None else bias
    mask = jnp.ones(ones, bool) if mask is None else mask
    fill = to_rank(jnp.asarray(fill, bias.dtype), query.ndim)
    return _checked(*heads, bias, mask, fill, kept, **options)


@jitted("zeroes_only_masked", "scale", "precision")
def _checked(
    *arrays: Array, zeroes_only_masked: bool, scale: float, precision: lax.Precision
) -> Array:
    """`_fused`, or the formula itself if a hidden key has any weight."""
    # Devices may take different branches, so no gradient may be summed over them inside one.
    leaves, tree = jax.tree.flatten(arrays)
    *heads, bias, mask, fill, kept = arrays = jax.tree.unflatten(tree, vary_together(*leaves))
    visible = mask if zeroes_only_masked else mask & kept
    hidden = fill if zeroes_only_masked else jnp.where(mask, bias, fill)
    top = jnp.where(visible, -np.inf, hidden).max(-1, keepdims=True)
    # A bias that is itself a mask, as for padding on the left, can put all of a query's scores as
    # low as the hidden ones.
    is_clear = (visible & (bias > top / 2) & (top <= highest_fill(bias.dtype) / _SLACK)).any(-1)
    if kept is None:
        # A fill that differs between the keys has a gradient, even where rounding evens it out.
        is_keyless = ~mask.any(-1) & jnp.isfinite(fill[..., 0]) & (fill.shape[-1] == 1)
    else:
        is_keyless = ~kept.any(-1)
    options: dict[str, Any] = {"scale": scale, "precision": precision}
    fused = partial(_fused, *heads, bias, visible, keyless="mean" if kept is None else "zero")
    # The checkpoint keeps `cond` from storing arrays for the other branch.
    spelled = jax.checkpoint(partial(_spelled_out, *arrays, **options))
    is_sunk = ~(is_clear | is_keyless).all()
    return lax.cond(_any_example(is_sunk), spelled, partial(fused, **options))


@jitted("keyless", "scale", "precision")
def _fused(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    *,
    keyless: str,
    scale: float,
    precision: lax.Precision,
) -> Array:
    """jaxact's operator, with the model's result for a query that has no key."""
    y = dot_product_attention(query, key, value, bias, mask, scale=scale, precision=precision)
    if keyless == "zero":
        return y
    if keyless == "mean" and mask is not None:
        return _with_means(y, value, sees_a_key(mask))
    if bias is not None:
        mask = bias != -np.inf if mask is None else mask & (bias != -np.inf)
    # As a term of a sum, the NaN is seen by `checkify`.
    return y if mask is None else y + jnp.where(sees_a_key(mask), -0.0, np.nan).astype(y.dtype)


def _with_means(y: Array, value: Array, sees: Array) -> Array:
    """`y`, with the mean of the values for each query that sees no key."""
    group = y.shape[-2] // value.shape[-2]
    # In the shape that it is stored in, XLA need not copy a cache for the branch.
    keys = value.ndim - 3
    units = [axis for axis in range(1, value.ndim) if value.shape[axis] == 1 and axis != keys]
    stored = jnp.squeeze(value, units)
    y, stored, sees = vary_together(y, stored, sees)

    def mended(y: Array) -> Array:
        mean = stored.mean(keys - sum(axis < keys for axis in units), keepdims=True)
        mean = jnp.expand_dims(mean, units)
        return jnp.where(sees, y, mean if group == 1 else jnp.repeat(mean, group, -2))

    if y.shape[-3] >= _LEAST_QUERIES:
        return mended(y)
    # In decoding, a second pass over the values would take as long as the first.
    return lax.cond(_any_example(~sees.all()), mended, lambda y: y, y)


@custom_vmap
def _any_example(flag: Array) -> Array:
    """The same for all examples of a `vmap`, under which `cond` would else run both branches."""
    return flag


@_any_example.def_vmap
def _any_of_batch(size: int, has_axis: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_example(flags.any()), False


def _spelled_out(
    query: Array, key: Array, value: Array, *others: Any, scale: float, precision: lax.Precision
) -> Array:
    """The formula itself, in blocks of queries, since its memory is reserved for every call."""
    *batch, _, heads, width = query.shape
    keys, key_heads = key.shape[-3:-1]
    product = partial(jnp.einsum, precision=precision)

    def of_query(row: Array, t: Array) -> Array:
        bias, mask, fill, kept = jax.tree.map(
            lambda x: x[..., 0 if x.shape[-2] == 1 else t, :], others
        )
        grouped = widen(row).reshape(*batch, key_heads, -1, width)
        scores = product("...kgh,...skh->...kgs", grouped, widen(key))
        scores = scores.reshape(*batch, heads, keys) * jnp.asarray(scale, scores.dtype)
        # How much of a score survives beside such a bias depends on the type of their sum.
        filled = jnp.where(mask, scores.astype(bias.dtype) + bias, fill)
        weights = jax.nn.softmax(widen(filled)).astype(scores.dtype)
        weights = weights if kept is None else jnp.where(kept, weights, 0)
        y = product(
            "...kgs,...skh->...kgh", weights.reshape(*batch, key_heads, -1, keys), widen(value)
        )
        return y.reshape(*batch, heads, -1).astype(query.dtype)

    rows = jnp.moveaxis(query, -3, 0), jnp.arange(query.shape[-3])
    block = max(_SCORES_PER_BLOCK // math.prod((*batch, heads, keys)), _LEAST_QUERIES)
    y = lax.map(jax.checkpoint(lambda pair: of_query(*pair)), rows, batch_size=block)
    return jnp.moveaxis(y, 0, -3)
