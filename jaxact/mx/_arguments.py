"""Reads arguments as MXNet does."""

from collections.abc import Sequence
from typing import TypeVar

from jaxact.shapes._core.arguments import integer, is_sequence, one_of
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.sizes import Shape

Sizes = int | Sequence[int] | None

_T = TypeVar("_T")

_SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


def required(name: str, argument: str, value: _T | None) -> _T:
    if value is None:
        raise TypeError(f"{name}: the argument {argument} is required.")
    return value


def as_tuple(name: str, argument: str, value: Sizes, least: int) -> Shape:
    """A bare int is a tuple of one entry, and None is an empty one."""
    entries = () if value is None else value if is_sequence(value) else (value,)
    return tuple(integer(name, argument, entry, least=least) for entry in entries)


def per_axis(name: str, argument: str, value: Sizes, rank: int, default: int) -> Shape:
    """One entry per spatial axis, none below `default`, which is also what an empty value means."""
    entries = as_tuple(name, argument, value, default) or (default,) * rank
    if len(entries) != rank:
        raise ShapeError(
            f"{name}: {argument} must have {rank} entries, one per spatial axis, got {value}. "
            f"MXNet does not repeat a bare int: pass {entries[:1] * rank}."
        )
    return entries


def spatial_rank(name: str, data: Shape) -> int:
    if len(data) - 2 not in _SPATIAL:
        raise ShapeError(
            f"{name}: data must have a batch axis, a channel axis and 1 to 3 spatial axes, got "
            f"shape {data}."
        )
    return len(data) - 2


def kernel_sizes(name: str, kernel: Sizes, data: Shape) -> Shape:
    sizes, rank = as_tuple(name, "kernel", kernel, 1), spatial_rank(name, data)
    if len(sizes) != rank:
        raise ShapeError(
            f"{name}: kernel must have {rank} entries, one per spatial axis of data {data}, got "
            f"{kernel}."
        )
    return sizes


def is_channels_first(name: str, layout: str | None, rank: int) -> bool:
    first, last = f"NC{_SPATIAL[rank]}", f"N{_SPATIAL[rank]}C"
    return layout is None or one_of(name, "layout", layout, (first, last)) == first
