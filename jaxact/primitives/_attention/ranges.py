"""Turns causality, windows, offsets and lengths into the range of keys that each query sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.primitives._core.arguments import Operand, as_indices
from jaxact.shapes._core.arguments import flag, integer, is_sequence
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import check_broadcasts
from jaxact.shapes._core.sizes import INT32_MAX, Dim, Shape, is_static

NAME = "dot_product_attention"


class Band(NamedTuple):
    """The query at position p sees the keys from `p - left` to `p + right`. None is no limit."""

    left: Any = None
    right: Any = None


class Limits(NamedTuple):
    """Those that are arrays, so that a new value needs no new program."""

    band: Band = Band()
    query_offset: Array | None = None
    query_seq_lengths: Array | None = None
    key_value_seq_lengths: Array | None = None


def read_limits(
    is_causal: bool,
    window: int | Sequence[int | Array] | Array | None,
    offset: Operand | None,
    *lengths: Operand | None,
) -> tuple[Band, Limits]:
    """The part of the band that is known while tracing, and all else."""
    sides = _read_window(window)
    known = Band(*(side if isinstance(side, int) else None for side in sides))
    traced = Band(*(None if isinstance(side, int) else side for side in sides))
    if flag(NAME, "is_causal", is_causal):
        known = known._replace(right=min(known.right or 0, 0))
    if isinstance(offset, int | np.integer):
        offset = np.int32(_saturated(int(offset))) if offset else None
    arrays = (None if x is None else as_indices(NAME, x) for x in (offset, *lengths))
    return known, Limits(traced, *arrays)


def _read_window(size: Any) -> Band:
    argument = "local_window_size"

    def side(value: Any, least: int | None = None) -> int | Array:
        if isinstance(value, jax.core.Tracer):
            if value.shape:
                raise ShapeError(f"{NAME}: each side of {argument} is a scalar, got {value.shape}.")
            return value
        number = integer(NAME, argument, value, least=least)
        return _saturated(number) if is_static(number) else jnp.asarray(number)

    if size is None:
        return Band()
    if not is_sequence(size):
        return Band(*[side(size, least=0)] * 2)
    if len(size) != 2:
        raise ValueError(f"{NAME}: {argument} must be a number or (left, right), got {size}.")
    return Band(*map(side, size))


def _saturated(number: int) -> int:
    return min(max(number, -INT32_MAX), INT32_MAX)


def key_ranges(
    known: Band, limits: Limits, batch: Shape, queries: Dim
) -> tuple[Band, Array | None, Array | None]:
    """The primitive's band, in which positions count from 0, and its `starts` and `stops`."""
    traced = Band(*(_per_example("local_window_size", side, batch) for side in limits.band))
    offset, query_lengths, key_lengths = (
        _per_example(name, getattr(limits, name), batch) for name in Limits._fields[1:]
    )
    if offset is not None:
        known, traced = Band(), Band(*map(_least, known, traced))
    indices = jnp.arange(queries, dtype=np.int32).reshape(*[1] * len(batch), 1, queries, 1)

    def keys_at(distance: Array) -> Array:
        return _plus(indices, distance if offset is None else _plus(offset, distance))

    starts = None if traced.left is None else keys_at(-traced.left)
    stops = None if traced.right is None else _plus(keys_at(traced.right), np.int32(1))
    stops = _least(stops, key_lengths)
    if query_lengths is not None:
        stops = jnp.where(indices < query_lengths, _least(np.int32(INT32_MAX), stops), np.int32(0))
    return known, starts, stops


def within_rank(x: Array, rank: int) -> Array:
    """Without a batch axis in the query, `jax.nn` still takes one of size 1 elsewhere."""
    return x[0] if x.ndim == rank + 1 and x.shape[0] == 1 else x


# `jet` has no rules for `clip` and `minimum` on integers, so these use `where`.


def _per_example(argument: str, x: Array | None, batch: Shape) -> Array | None:
    """As int32, saturated, with the scores' rank."""
    if x is None:
        return None
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{NAME}: {argument} must be integers, got {x.dtype}.")
    x, info = within_rank(x, len(batch)), jnp.iinfo(x.dtype)
    check_broadcasts(NAME, argument, x.shape, batch)
    least, most = max(info.min, -INT32_MAX), min(info.max, INT32_MAX)
    x = jnp.where(x < least, least, jnp.where(x > most, most, x)).astype(np.int32)
    return x.reshape(*[1] * (len(batch) - x.ndim), *x.shape, 1, 1, 1)


def _least(a: Any, b: Any) -> Any:
    """Of those that are not None."""
    if a is None or b is None:
        return b if a is None else a
    return jnp.where(a < b, a, b)


def _plus(a: Array, b: Any) -> Array:
    """A sum that saturates, as with a window of the largest int32."""
    total = a + b
    total = jnp.where((b > 0) & (total < a), INT32_MAX, total)
    return jnp.where((b < 0) & (total > a), -INT32_MAX, total)
