"""Dimensions and shapes. They may be symbolic, and never pass through int32."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from jax import export
from jax.extend.core import InconclusiveDimensionOperation

# A Python int, or one of JAX's symbolic dimensions, whose class is not public.
Dim: TypeAlias = int | Any
Shape: TypeAlias = tuple[Dim, ...]

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def is_static(*dims: Dim) -> bool:
    return not any(map(export.is_symbolic_dim, dims))


def known_less(a: Dim, b: Dim) -> bool:
    """Whether a < b for certain. A symbolic dimension gets the benefit of the doubt."""
    try:
        return bool(a < b)
    except InconclusiveDimensionOperation:
        return False


def is_empty(shape: Shape) -> bool:
    return any(size == 0 for size in shape)


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    """`shape` with size 1 along the negative `axes`."""
    return tuple(1 if axis in axes else shape[axis] for axis in range(-len(shape), 0))


def other_axes(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    """The negative axes of an array of that rank that are not among the negative `axes`."""
    return tuple(axis for axis in range(-rank, 0) if axis not in axes)
