"""Shape rules of the products with a sparse matrix, which is a list of edges.

An edge leads from a row of x, its source, to a row of the result, its target.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxact.shapes._core.axes import Abstract, Axis, shared_axes
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import expect, expect_kind
from jaxact.shapes._core.sizes import Dim

# What is read for an index that is out of range: the nearest row, or one of zeros or of NaNs. To
# such an index nothing is written. "skip" is for both ends of a sparse array's entry: a negative
# index counts from the end, and an edge with a bad one is left out, whatever its weight.
Fill: TypeAlias = Literal["nearest", "zeros", "nan", "skip"]


class Fills(NamedTuple):
    """One for each end of an edge. Only a gradient reads at the targets."""

    source: Fill
    target: Fill

    def reversed(self) -> "Fills":
        return Fills(self.target, self.source)

    def of_tangent(self) -> "Fills":
        """For when the sources' rows are tangents. A constant has none."""
        return self._replace(source="zeros") if self.source == "nan" else self


def _expect_rank(name: str, rank: int, **operands: Abstract) -> None:
    for argument, operand in operands.items():
        if len(operand.shape) != rank:
            raise ShapeError(f"{name}: {argument} must have rank {rank}, got {operand.shape}.")


def _expect_edges(name: str, x: Abstract, sources: Abstract, targets: Abstract) -> None:
    _expect_rank(name, 2, x=x)
    _expect_rank(name, 1, sources=sources)
    expect(name, "targets", targets, sources.shape)
    expect_kind(name, np.integer, sources=sources, targets=targets)


def edge_sum(
    name: str,
    x: Abstract,
    sources: Abstract,
    targets: Abstract,
    weights: Abstract | None = None,
    starts: Abstract | None = None,
    *,
    rows: Dim,
    fills: Fills,
) -> Abstract:
    _expect_edges(name, x, sources, targets)
    if weights is not None:
        expect(name, "weights", weights, sources.shape, x.dtype)
    if starts is not None:
        expect(name, "starts", starts, (rows + 1,), targets.dtype)
    return Abstract((Axis(rows), x.axes[1]), x.dtype)


def edge_dots(
    name: str, x: Abstract, y: Abstract, sources: Abstract, targets: Abstract, *, fills: Fills
) -> Abstract:
    _expect_edges(name, x, sources, targets)
    expect(name, "y", y, (*y.shape[:1], x.shape[1]), x.dtype)
    return Abstract(shared_axes(sources.axes, targets.axes), x.dtype)


def features(*operands: Abstract, **_: object) -> Sequence[Axis]:
    """The axis along which either of those may be split. The dots are then added up."""
    return shared_axes(*(x.axes[1:] for x in operands if len(x.axes) == 2))


def entry_rows(name: str, starts: Abstract, *, entries: Dim) -> Abstract:
    _expect_rank(name, 1, starts=starts)
    expect_kind(name, np.integer, starts=starts)
    return Abstract((Axis(entries),), starts.dtype)
