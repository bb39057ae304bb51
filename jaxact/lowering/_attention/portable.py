"""Attention in JAX's operations, for one block of queries at a time. JAX differentiates it.

A weight of 0 must hide a NaN, which a matrix product would pass on. So wherever a pair can be ruled
out, the products get zeros in place of entries that are not finite, and those are put back for the
queries that see them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact import _compat
from jaxact.lowering._attention.scores import (
    after_dropout,
    allowed_pairs,
    sees_a_key,
    with_one_rank,
    with_sinks,
)
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._softmax.portable import shift
from jaxact.shapes._attention import AttentionOptions, Operands, scores_shape
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.sizes import is_static

# With fewer queries in a block, its products wait for the keys and values to be read.
_LEAST_QUERIES = 64

_SCORES = "...tkgh,...skh->...kgts"
_MEANS = "...kgts,...skh->...tkgh"


_Product: TypeAlias = Callable[[str, Array, Array], Array]


class Parts(NamedTuple):
    """The operators that attention is made of, with jaxact's conventions and derivatives."""

    softmax: Callable[[Array], Array]  # Along the last axis.
    tanh: Callable[[Array], Array]


class Form(NamedTuple):
    parts: Parts
    most_scores: int  # In one block.
    on_gpu: bool  # Where products take half precision as it is, unless `precision` asks for more.


def attention(form: Form, x: Operands[Array], *, options: AttentionOptions) -> list[Array]:
    """The results of the shape rule."""
    dtype, wide = x.query.dtype, accumulator_type(x.query.dtype)
    own = dtype if form.on_gpu and options.precision == lax.Precision.DEFAULT else wide
    x = with_one_rank(x)._replace(
        query=x.query.astype(own), key=x.key.astype(own), value=x.value.astype(own)
    )
    x = x if x.bias is None else x._replace(bias=x.bias.astype(wide))
    *leading, queries, keys = scores_shape(x.query, x.key)
    per_query = math.prod(size for size in (*leading, keys) if is_static(size))
    size = max(form.most_scores // max(per_query, 1), _LEAST_QUERIES)
    if is_static(queries) and queries > size:
        y, top, total = _in_blocks(partial(_block, form, options), x, size)
    else:
        y, top, total = _block(form, options, x, 0)
    return [y.astype(dtype), top, total, y]


def _in_blocks(
    block: Callable[[Operands[Array], Array], list[Array]], x: Operands[Array], size: int
) -> list[Array]:
    """The backward pass computes each block again, and so holds one block's scores at a time."""
    queries, axis = x.query.shape[-3], x.query.ndim - 3
    count = -(-queries // size)
    size = -(-queries // count)

    def split(a: Array, axis: int) -> Array:
        padding = [(0, count * size - queries if i == axis else 0) for i in range(a.ndim)]
        a = jnp.pad(a, padding).reshape(*a.shape[:axis], count, size, *a.shape[axis + 1 :])
        return jnp.moveaxis(a, axis, 0)

    def join(a: Array) -> Array:
        return lax.slice_in_dim(
            lax.collapse(jnp.moveaxis(a, 0, axis), axis, axis + 2), 0, queries, axis=axis
        )

    parts = {"query": split(x.query, axis)}
    for name, a in x.optional().items():
        if a.shape[-2] != 1:
            parts[name] = split(a, a.ndim - 2)

    @partial(jax.checkpoint, prevent_cse=False)
    def step(part: tuple[dict[str, Array], Array]) -> list[Array]:
        return block(x._replace(**part[0]), part[1])

    return list(map(join, lax.map(step, (parts, size * jnp.arange(count, dtype=np.int32)))))


def _block(
    form: Form, options: AttentionOptions, x: Operands[Array], first_query: Array | int
) -> list[Array]:
    allowed = allowed_pairs(x, options, first_query)
    *batch, heads, queries, keys = shape = scores_shape(x.query, x.key)
    key_heads = x.key.shape[-2]
    groups = (key_heads, heads // key_heads if key_heads != 0 else 0)
    query = x.query.reshape(*batch, queries, *groups, x.query.shape[-1])
    product = partial(_product, form, options)
    if allowed is None:
        scores = product(_SCORES, query, x.key)
    else:
        scores = _maskable_scores(product, query, x.key)
    scores = scores.reshape(shape) * options.scale
    if options.soft_cap is not None:
        if allowed is not None:  # The slope at a hidden NaN would be NaN.
            scores = jnp.where(allowed, scores, 0)
        scores = options.soft_cap * form.parts.tanh(scores / options.soft_cap)
    if x.bias is not None:
        scores += x.bias
    if allowed is not None:
        scores = jnp.where(allowed, scores, -np.inf)

    scores = with_sinks(scores, x.sinks)
    weights = after_dropout(form.parts.softmax(scores)[..., :keys], x, options)
    weights = weights.reshape(*batch, *groups, queries, keys)
    hides_values = not (allowed is None and x.kept is None and x.seeds is None)
    means = _maskable_means if hides_values else _means
    y = means(product, weights, x.value).reshape(*x.query.shape[:-1], x.value.shape[-1])
    if allowed is not None:  # For a cotangent that is not finite.
        y = jnp.where(sees_a_key(allowed), y, 0)
    return [y, *_top_and_total(lax.stop_gradient(scores))]


def _top_and_total(scores: Array) -> list[Array]:
    top = scores.max(-1, initial=jnp.finfo(scores.dtype).min)
    total = jnp.exp(shift(scores, top[..., None])).sum(-1)
    return [jnp.swapaxes(a, -1, -2) for a in (top, total)]


def _product(form: Form, options: AttentionOptions, subscripts: str, a: Array, b: Array) -> Array:
    wide = accumulator_type(a.dtype)
    y = jnp.einsum(subscripts, a, b, precision=options.precision, preferred_element_type=wide)
    return y if form.on_gpu else _compat.fence_product(y)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


@partial(jax.custom_jvp, nondiff_argnums=[0])
def _maskable_scores(product: _Product, query: Array, key: Array) -> Array:
    return product(_SCORES, query, key)


@_maskable_scores.defjvp
def _maskable_scores_jvp(
    product: _Product, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    (query, key), (dquery, dkey) = primals, tangents
    by_query = product(_SCORES, dquery, _finite(key))
    by_key = product(_SCORES, _finite(query), dkey)
    return _maskable_scores(product, query, key), by_query + by_key


def _means(product: _Product, weights: Array, value: Array) -> Array:
    return product(_MEANS, weights.astype(value.dtype), value)


def _maskable_means(product: _Product, weights: Array, value: Array) -> Array:
    """A query that sees any value that is not finite gets all such entries of its head."""
    fixed = lax.stop_gradient(widen(value))
    is_bad = jnp.moveaxis(~jnp.isfinite(fixed).all(-1), -2, -1)[..., None, None, :]
    bad_weight = jnp.moveaxis(jnp.where(is_bad, weights, 0).sum(-1), -1, -3)[..., None]
    bad_entries = jnp.where(jnp.isfinite(fixed), 0, fixed).sum(-3, keepdims=True)[..., None, :]
    y = _means(product, weights, _finite(value))
    return y + bad_weight * jnp.where(bad_weight > 0, bad_entries, 0)
