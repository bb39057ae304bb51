"""Finds out which axes of a program's arrays are the same axis.

Every axis has a label, as in `einsum`. Going from an equation's result to its operands, labels are
handed on, and summed axes get new ones. Labels that turn out to be the same are then equated. A
reshape can split a label into parts, and the parts that are not split further are called atoms.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

from jaxact.shapes._core.sizes import Dim, is_static


@dataclass(frozen=True, eq=False)
class Label:
    size: Dim


Labels: TypeAlias = tuple[Label, ...]


def fresh(shape: Iterable[Dim]) -> Labels:
    return tuple(map(Label, shape))


def size_of(labels: Iterable[Label]) -> Dim:
    return math.prod(label.size for label in labels)


class Atoms:
    """The solution of equalities between sequences of labels, each in row-major order."""

    def __init__(self) -> None:
        self._parts: dict[Label, Labels] = {}

    def of(self, labels: Iterable[Label]) -> Labels:
        """The atoms of some labels, in order. An axis of size 1 has none."""
        return tuple(
            atom
            for label in labels
            if label.size != 1
            for atom in (self.of(self._parts[label]) if label in self._parts else [label])
        )

    def equate(self, left: Labels, right: Labels) -> bool:
        """False if no split of the labels can make the two sides the same."""
        while (left := self.of(left)) and (right := self.of(right)):
            a, b = left[0], right[0]
            if a.size == b.size:
                if a is not b:
                    self._parts[a] = (b,)
                left, right = left[1:], right[1:]
                continue
            if not is_static(a.size, b.size):
                return False
            small, large = sorted((a, b), key=lambda label: label.size)
            if small.size == 0 or large.size % small.size:
                return False
            self._parts[large] = fresh((small.size, large.size // small.size))
        return not left and not self.of(right)


class OperandLabels(NamedTuple):
    """The labels of an equation's operands, and those among them that it sums or picks along."""

    labels: Sequence[Labels]
    reduced: Labels = ()


def _placed(shape: Sequence[Dim], known: Iterable[tuple[int, Label]]) -> Labels:
    """Labels for a shape. An axis is new unless it has the size of the label that it is given."""
    given = {axis: label for axis, label in known if label.size == shape[axis]}
    return tuple(given.get(axis) or Label(size) for axis, size in enumerate(shape))


def _others(rank: int, *taken: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(*taken))


def _shapes(equation: JaxprEqn) -> list[Any]:
    return [atom.aval.shape for atom in equation.invars]  # type: ignore[attr-defined]


def of_elementwise(equation: JaxprEqn, result: Labels) -> OperandLabels:
    return OperandLabels([_placed(s, enumerate(result[: len(s)])) for s in _shapes(equation)])


def of_broadcast(equation: JaxprEqn, result: Labels) -> Labels:
    kept = (result[axis] for axis in equation.params["broadcast_dimensions"])
    return _placed(_shapes(equation)[0], enumerate(kept))


def of_transpose(equation: JaxprEqn, result: Labels) -> Labels:
    return _placed(_shapes(equation)[0], zip(equation.params["permutation"], result, strict=True))


def of_reduction(equation: JaxprEqn, result: Labels) -> OperandLabels:
    (shape,), axes = _shapes(equation), equation.params["axes"]
    labels = _placed(shape, zip(_others(len(shape), axes), result, strict=True))
    return OperandLabels([labels], tuple(labels[axis] for axis in axes))


def of_product(equation: JaxprEqn, result: Labels) -> OperandLabels:
    contracted, batch = equation.params["dimension_numbers"]
    shapes, rest = _shapes(equation), iter(result[len(batch[0]) :])
    reduced = fresh(shapes[0][axis] for axis in contracted[0])
    sides = []
    for shape, own_contracted, own_batch in zip(shapes, contracted, batch, strict=True):
        free = [(axis, next(rest)) for axis in _others(len(shape), own_contracted, own_batch)]
        shared = zip([*own_contracted, *own_batch], [*reduced, *result], strict=False)
        sides.append(_placed(shape, [*shared, *free]))
    return OperandLabels(sides, reduced)


def of_pick(equation: JaxprEqn, result: Labels) -> OperandLabels | None:
    """A gather that takes one entry along one axis for each index, as `take_along_axis` does."""
    (shape, index_shape), numbers = _shapes(equation), equation.params["dimension_numbers"]
    picked = numbers.start_index_map
    if len(picked) != 1 or picked[0] not in numbers.collapsed_slice_dims:
        return None
    by_index = [result[axis] for axis in _others(len(result), numbers.offset_dims)]
    sliced = _others(len(shape), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    known = [
        *zip(sliced, (result[axis] for axis in numbers.offset_dims), strict=True),
        *zip(
            numbers.operand_batching_dims,
            (by_index[axis] for axis in numbers.start_indices_batching_dims),
            strict=True,
        ),
    ]
    labels = _placed(shape, known)
    if any(
        label.size != 1 and label not in result
        for label in labels
        if label is not labels[picked[0]]
    ):
        return None
    return OperandLabels([labels, _placed(index_shape, enumerate(by_index))], (labels[picked[0]],))
