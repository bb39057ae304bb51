"""What a primitive's shape rule takes and returns.

A rule builds each result from the axes of its operands, and so states where every axis comes from:
a product's is `Abstract((*x.axes[:-1], kernel.axes[-1]), dtype)`. Under explicit sharding a result
axis is sharded like the axis that it comes from, and a new one is not sharded.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxact.shapes._core.operands import expect
from jaxact.shapes._core.sizes import Dim, Shape


class Source(NamedTuple):
    """An axis of one of the primitive's operands."""

    operand: int
    axis: int


class Axis(NamedTuple):
    size: Dim
    sources: tuple[Source, ...] = ()  # In order of preference.

    def resized(self, size: Dim) -> "Axis":
        """This axis at another size, which makes it a new one: its shards may no longer divide."""
        return self if size == self.size else Axis(size)


class Abstract(NamedTuple):
    """An operand or a result, as a shape rule sees it."""

    axes: tuple[Axis, ...]
    dtype: np.dtype

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)


# `(name, *operands, **params)`, which gives the result or a list of them.
ShapeRule: TypeAlias = Callable[..., Abstract | list[Abstract]]
# `(*operands, **params)`, which gives the axes along which a call may be cut into calls of the same
# primitive. Each comes from all the operands that have it.
SplitRule: TypeAlias = Callable[..., Sequence[Axis]]


def shared_axes(first: Sequence[Axis], *others: Sequence[Axis]) -> tuple[Axis, ...]:
    """The axes `first`, which also come from the `others` that broadcast against them."""
    axes = list(first)
    for other in others:
        for i in range(-len(other), 0):
            if other[i].size == axes[i].size:  # Otherwise it has size 1, and is broadcast.
                axes[i] = Axis(axes[i].size, axes[i].sources + other[i].sources)
    return tuple(axes)


def all_axes(*operands: Abstract, **_: object) -> Sequence[Axis]:
    """The split rule of operands that broadcast against the first, and are taken entry by entry."""
    return shared_axes(*(operand.axes for operand in operands))


def axes_but(axes: Sequence[Axis], whole: Sequence[int]) -> tuple[Axis, ...]:
    """`axes`, without those in the negative places `whole`."""
    return tuple(axes[i] for i in range(-len(axes), 0) if i not in whole)


def rows(*operands: Abstract, axes: Sequence[int], **_: object) -> Sequence[Axis]:
    """The same rule for a primitive that works along the negative `axes`."""
    return axes_but(all_axes(*operands), axes)


def reduced_axes(axes: Sequence[Axis], reduced: Sequence[int]) -> tuple[Axis, ...]:
    """`axes`, with a new one of size 1 in each of the negative places `reduced`."""
    return tuple(Axis(1) if i in reduced else axes[i] for i in range(-len(axes), 0))


def windowed_axes(axes: Sequence[Axis], spatial: Shape) -> tuple[Axis, ...]:
    """The axes of channels-last data, with the sizes `spatial`."""
    first = len(axes) - len(spatial) - 1
    return (*axes[:first], *map(Axis.resized, axes[first:-1], spatial), axes[-1])


def alike(name: str, **operands: Abstract) -> Abstract:
    """The result of an operation on operands that must all have one shape and type."""
    first = next(iter(operands.values()))
    for argument, operand in operands.items():
        expect(name, argument, operand, first.shape, first.dtype)
    return Abstract(shared_axes(*(operand.axes for operand in operands.values())), first.dtype)
