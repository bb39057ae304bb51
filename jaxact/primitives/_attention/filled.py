"""Attention as models spell it: a masked score is set to a low number, and so still counts.

In jaxact's, a masked key does not count at all. The two differ only for a query that has no key
with a score far above that number.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from jaxact.lowering._attention.native import as_stored
from jaxact.lowering._attention.scores import sees_a_key, with_sinks
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.primitives._attention import operators
from jaxact.primitives._core.avals import vary_together
from jaxact.primitives._core.programs import jitted
from jaxact.shapes._attention import AttentionOptions, Operands
from jaxact.shapes._core.sizes import Shape

# A block that is spelled out stays in the cache, if that leaves its products enough rows.
_SCORES_PER_BLOCK, _LEAST_QUERIES = 2**18, 32
# A scale that follows a mask shrinks its fill, as by the root of a head's width.
_SLACK = 32


def highest_fill(dtype: DTypeLike) -> float:
    """A score that is replaced by this or less has a weight of 0, unless all in its row are."""
    return max(-1e9, float(jnp.finfo(dtype).min) / 4)


class Scores(NamedTuple):
    """`where(mask, capped(scale * product) + bias, fill)`, and what else makes the weights.

    Its arrays have the scores' rank. A scale or a fill that is known is a Python float.
    """

    scale: Any = 1.0
    soft_cap: float | None = None
    bias: Array | None = None
    mask: Array | None = None
    fill: Any = -np.inf
    sinks: Array | None = None
    zeroes_masked: bool = False  # Whether the weights are zeroed where `mask` is false.
    kept: Array | None = None  # They are also where this is false, as by dropout.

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
        cap = None if self.soft_cap is None else self.soft_cap * abs(factor)
        return self._replace(scale=self.scale * factor, soft_cap=cap, bias=bias, fill=fill)

    def capped(self) -> "Scores":
        """Their tanh. They have only been scaled so far, and any later factor is known."""
        return self._replace(soft_cap=1.0)

    def masked(self, mask: Array, fill: Any) -> "Scores":
        if self.mask is None:
            return self._replace(mask=mask, fill=fill)
        is_same = isinstance(self.fill, float) and self.fill == fill
        fill = fill if is_same else jnp.where(mask, self.fill, fill)
        return self._replace(mask=self.mask & mask, fill=fill)


def filled_attention(
    query: Array,
    key: Array,
    value: Array,
    scores: Scores,
    precision: lax.Precision,
    stored: tuple[Shape, Shape],
) -> Array:
    """The weights that `scores` describes, times the values."""
    scale, soft_cap, bias, mask, fill, sinks, zeroes_masked, kept = scores
    if not isinstance(scale, float):
        query = widen(query)
        query, scale = query * jnp.swapaxes(scale, -2, -3).astype(query.dtype), 1.0
    x = Operands(query, key, value, bias, mask, kept, sinks=sinks)
    options = AttentionOptions(scale, precision, soft_cap=soft_cap, stored=stored)
    if isinstance(fill, float) and fill == -np.inf:
        return _fused(x, options, "zero" if zeroes_masked else "nan")
    is_low = isinstance(fill, float) and fill <= highest_fill(query.dtype) / _SLACK
    if is_low and bias is None and sinks is None:
        return _fused(x, options, "zero" if zeroes_masked else "mean")
    ones = (1,) * query.ndim
    bias = jnp.zeros(ones, widen(query).dtype) if bias is None else bias
    x = x._replace(bias=bias, mask=jnp.ones(ones, bool) if mask is None else mask)
    return _checked(x, to_rank(jnp.asarray(fill, bias.dtype), query.ndim), options, zeroes_masked)


@jitted("options", "zeroes_masked")
def _checked(
    x: Operands[Array], fill: Array, options: AttentionOptions, zeroes_masked: bool
) -> Array:
    """`_fused`, or the formula itself if a masked key has any weight."""
    # Devices may take different branches, so no gradient may be summed over them inside one.
    leaves, tree = jax.tree.flatten((x, fill))
    x, fill = jax.tree.unflatten(tree, vary_together(*leaves))
    assert x.bias is not None and x.mask is not None
    top = jnp.where(x.mask, -np.inf, fill).max(-1, keepdims=True)
    is_low = top <= highest_fill(x.bias.dtype) / _SLACK
    # A bias that is itself a mask, as for padding on the left, can put all of a query's scores as
    # low as the masked ones.
    is_fine = (x.mask & (x.bias > top / 2) & is_low).any(-1)
    if x.sinks is not None:
        is_fine |= ((x.sinks > top / 2) & is_low)[..., 0]
    if zeroes_masked:
        is_fine |= ~x.mask.any(-1)
    # A fill that differs between the keys has a gradient, even where rounding evens it out.
    elif fill.shape[-1] == 1 and x.sinks is None:
        is_fine |= ~x.mask.any(-1) & jnp.isfinite(fill[..., 0])
    keyless = "zero" if zeroes_masked or x.sinks is not None else "mean"
    fused = partial(_fused, x, options, keyless)
    # The checkpoint keeps `cond` from storing arrays for the other branch.
    spelled = jax.checkpoint(partial(_spelled_out, x, fill, options, zeroes_masked))
    return lax.cond(_any_example(~is_fine.all()), spelled, fused)


@jitted("options", "keyless")
def _fused(x: Operands[Array], options: AttentionOptions, keyless: str) -> Array:
    """jaxact's operator, with the model's result for a query that has no key."""
    if keyless == "mean" and x.mask is not None and x.kept is not None:
        return operators.attention(_with_level_rows(x, x.mask), options=options)
    y, mask = operators.attention(x, options=options), x.mask
    if keyless == "zero":
        return y
    if keyless == "mean" and mask is not None:
        return _with_means(y, x, sees_a_key(mask), options)
    if x.bias is not None:
        mask = x.bias != -np.inf if mask is None else mask & (x.bias != -np.inf)
    if mask is None:
        return y
    is_number = sees_a_key(mask)
    if x.sinks is not None:
        is_number |= sees_a_key(x.sinks != -np.inf)
    if x.kept is not None:
        is_number = _unless_all(is_number, lambda kept: is_number | ~sees_a_key(kept), x.kept)
    # As a term of a sum, the NaN is seen by `checkify`.
    return y + jnp.where(is_number, -0.0, np.nan).astype(y.dtype)


def _unless_all(flags: Array, mended: Callable[[Array], Array], kept: Array) -> Array:
    """Spares a pass over `kept`, which is as large as the scores."""
    result = jax.eval_shape(mended, kept)
    flags, kept = vary_together(jnp.broadcast_to(flags, result.shape), kept)
    return lax.cond(_any_example(~flags.all()), mended, lambda _: flags, kept)


def _with_level_rows(x: Operands[Array], mask: Array) -> Operands[Array]:
    """A query that sees no key now has a score of 0 with each, for dropout to choose from."""
    has_key = mask.any(-1, keepdims=True)
    is_seen = mask.any((-3, -2))[..., None, None]  # Any other key may be NaN.
    return x._replace(
        query=jnp.where(sees_a_key(mask), x.query, 0),
        key=jnp.where(is_seen, x.key, 0),
        bias=None if x.bias is None else jnp.where(has_key, x.bias, 0),
        mask=mask | ~has_key,
    )


def _with_means(y: Array, x: Operands[Array], sees: Array, options: AttentionOptions) -> Array:
    """`y`, with the mean of the values for each query that sees no key."""
    group = y.shape[-2] // x.value.shape[-2]

    def mended(y: Array, value: Array) -> Array:
        mean = value.astype(y.dtype).mean(-3, keepdims=True)
        return jnp.where(sees, y, mean if group == 1 else jnp.repeat(mean, group, -2))

    if y.shape[-3] >= _LEAST_QUERIES:
        return mended(y, x.value)
    # In decoding, a second pass over the values would take as long as the first. The branch gets a
    # cache in its stored shape, and the barrier keeps XLA from moving the reshape out of it.
    y, stored, sees = vary_together(y, as_stored(x, options)[1], sees)

    def mended_later(y: Array) -> Array:
        return mended(y, lax.optimization_barrier(stored).reshape(x.value.shape))

    return lax.cond(_any_example(~sees.all()), mended_later, lambda y: y, y)


@custom_vmap
def _any_example(flag: Array) -> Array:
    """The same for all examples of a `vmap`, under which `cond` would else run both branches."""
    return flag


@_any_example.def_vmap
def _any_of_batch(size: int, has_axis: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_example(flags.any()), False


def _spelled_out(
    x: Operands[Array], fill: Array, options: AttentionOptions, zeroes_masked: bool
) -> Array:
    """The formula itself, in blocks of queries, since its memory is reserved for every call."""
    query, key, value = x.query, x.key, x.value
    *batch, _, heads, width = query.shape
    keys, key_heads = key.shape[-3:-1]
    product, cap = partial(jnp.einsum, precision=options.precision), options.soft_cap
    others = x.bias, x.mask, fill, x.sinks, x.kept

    def of_query(row: Array, t: Array) -> Array:
        bias, mask, fill, sinks, kept = jax.tree.map(
            lambda a: a[..., 0 if a.shape[-2] == 1 else t, :], others
        )
        grouped = widen(row).reshape(*batch, key_heads, -1, width)
        scores = product("...kgh,...skh->...kgs", grouped, key.astype(grouped.dtype))
        scores = scores.reshape(*batch, heads, keys) * jnp.asarray(options.scale, scores.dtype)
        scores = scores if cap is None else cap * jnp.tanh(scores / cap)
        # How much of a score survives beside such a bias depends on the type of their sum.
        filled = with_sinks(widen(jnp.where(mask, scores.astype(bias.dtype) + bias, fill)), sinks)
        weights = jax.nn.softmax(filled)[..., :keys].astype(scores.dtype)
        weights = jnp.where(mask, weights, 0) if zeroes_masked else weights
        weights = weights if kept is None else jnp.where(kept, weights, 0)
        weights = weights.reshape(*batch, key_heads, -1, keys)
        y = product("...kgs,...skh->...kgh", weights, value.astype(weights.dtype))
        return y.reshape(*batch, heads, -1).astype(query.dtype)

    rows = jnp.moveaxis(query, -3, 0), jnp.arange(query.shape[-3])
    block = max(_SCORES_PER_BLOCK // math.prod((*batch, heads, keys)), _LEAST_QUERIES)
    y = lax.map(jax.checkpoint(lambda pair: of_query(*pair)), rows, batch_size=block)
    return jnp.moveaxis(y, 0, -3)
