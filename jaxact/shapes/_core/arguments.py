"""Reads static arguments as people write them. `name` is the operator's, for messages."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
from jax import dtypes
from jax.core import Tracer
from jax.typing import DTypeLike

from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.sizes import INT64_MAX, Dim, Shape, is_static, known_less

Axes: TypeAlias = int | Sequence[int] | None
_Choice = TypeVar("_Choice", bound=str)


def checked_shape(name: str, shape: Iterable[Dim]) -> Shape:
    """`shape` as Python ints, if int64 holds each dimension and the element count."""
    dims = tuple(integer(name, "a dimension", size, least=0) for size in shape)
    if any(known_less(INT64_MAX, size) for size in (*dims, math.prod(dims))):
        raise ShapeError(
            f"{name}: shape {dims} is too large: a dimension or an element count may be at most "
            "2**63 - 1."
        )
    return dims


def integer(name: str, argument: str, value: Any, *, least: int | None = None) -> Dim:
    """`value` as a Python int; symbolic dimensions pass through."""
    if is_static(value):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(
                f"{name}: {argument} must be an int that is known while tracing, got {value!r}."
            ) from None
    if least is not None and known_less(value, least):
        raise ShapeError(f"{name}: {argument} must be at least {least}, got {value}.")
    return value


def real(name: str, argument: str, value: Any) -> float:
    """`value` as a Python float that is not NaN."""
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except TypeError:
        raise TypeError(
            f"{name}: {argument} must be a number that is known while tracing, got {value!r}."
        ) from None
    if math.isnan(number):
        raise ValueError(f"{name}: {argument} must be a number, got {value!r}.")
    return number


def flag(name: str, argument: str, value: object) -> bool:
    """`value` as a Python bool. A string is refused, since even "False" would be true."""
    if isinstance(value, str | Tracer):
        raise TypeError(
            f"{name}: {argument} must be True or False, known while tracing, got {value!r}."
        )
    return bool(value)


def read_type(name: str, argument: str, value: DTypeLike) -> np.dtype:
    """`value` as a type that arrays can have, given the x64 setting."""
    try:
        return np.dtype(dtypes.canonicalize_dtype(value))
    except TypeError:
        raise TypeError(f"{name}: {argument} must be an array type, got {value!r}.") from None


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def one_of(name: str, argument: str, value: object, choices: Iterable[_Choice]) -> _Choice:
    """The one of `choices` that `value` spells, in any letter case."""
    for choice in choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    error = ValueError if isinstance(value, str) else TypeError
    raise error(
        f"{name}: unknown {argument} {value!r}. Expected one of {', '.join(map(repr, choices))}."
    )


def axis_from_end(name: str, axis: object, shape: Shape) -> int:
    """`axis` as a negative number, which stays right when `vmap` adds leading axes."""
    index, rank = integer(name, "axis", axis), len(shape)
    if not -rank <= index < rank:
        raise ShapeError(f"{name}: axis {index} is out of range for x of shape {shape}.")
    return index % rank - rank


def axes_from_end(name: str, axis: Axes, shape: Shape) -> tuple[int, ...]:
    """An int, a sequence of them, or None for all, as sorted negative axes."""
    if axis is None:
        return tuple(range(-len(shape), 0))
    axes = sorted(axis_from_end(name, a, shape) for a in (axis if is_sequence(axis) else [axis]))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name}: axis {axis} repeats an axis of x, whose shape is {shape}.")
    return tuple(axes)
