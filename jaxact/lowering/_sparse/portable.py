"""Sparse products as JAX's own gathers and scatters."""

from functools import reduce
from operator import mul

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.shapes._core.sizes import Dim, is_empty, known_less
from jaxact.shapes._sparse import Fill, Fills


def _mode(fill: Fill) -> str:
    """XLA reads the nearest row where this promise is broken, and writes to none."""
    return "promise_in_bounds" if fill == "nearest" else "fill"


def narrowed(index: Array, count: Dim) -> Array:
    """In 32 bits if it can be, and still out of range if it was. JAX would cut off the others."""
    info = np.iinfo(np.int32)
    if known_less(info.max, count):
        return index
    if not np.can_cast(index.dtype, np.int32):
        index = jnp.clip(index, max(jnp.iinfo(index.dtype).min, info.min), info.max)
    return index.astype(np.int32)


def _rows(x: Array, index: Array, fill: Fill) -> Array:
    value = np.nan if fill == "nan" else 0
    if is_empty(x.shape):
        return jnp.full((*index.shape, x.shape[1]), value, x.dtype)
    at = x.at[narrowed(index, x.shape[0])]
    return at.get(mode=_mode(fill), fill_value=value, wrap_negative_indices=fill == "skip")


def _is_kept(sources: Array, targets: Array, *counts: Dim) -> Array:
    """A column with a flag for each entry of a sparse array."""
    ends = ((narrowed(i, n), n) for i, n in zip((sources, targets), counts, strict=True))
    first, second = ((index >= -count) & (index < count) for index, count in ends)
    return (first & second)[:, None]


def edge_sum(
    x: Array,
    sources: Array,
    targets: Array,
    weights: Array | None = None,
    starts: Array | None = None,
    *,
    rows: Dim,
    fills: Fills,
) -> Array:
    factors = [_rows(x, sources, fills.source), *([] if weights is None else [weights[:, None]])]
    if skips := fills.target == "skip":
        is_kept = _is_kept(sources, targets, x.shape[0], rows)
        factors = [jnp.where(is_kept, factor, 0) for factor in factors]
    at = jnp.zeros((rows, x.shape[1]), x.dtype).at[narrowed(targets, rows)]
    return at.add(reduce(mul, factors), mode=_mode(fills.target), wrap_negative_indices=skips)


def edge_dots(x: Array, y: Array, sources: Array, targets: Array, *, fills: Fills) -> Array:
    factors = [_rows(x, sources, fills.source), _rows(y, targets, fills.target)]
    if fills.target == "skip":
        is_kept = _is_kept(sources, targets, x.shape[0], y.shape[0])
        factors = [jnp.where(is_kept, rows, 0) for rows in factors]
    return reduce(mul, factors).sum(1, dtype=x.dtype)


def entry_rows(starts: Array, *, entries: Dim) -> Array:
    counts = jnp.zeros(entries, starts.dtype)
    counts = counts.at[narrowed(starts, entries)].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(counts, dtype=starts.dtype) - 1
