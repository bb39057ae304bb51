"""Finds the axis of a step's values that has its rows, and checks that no two rows meet.

The products tell the rows of their data, and all other operations hand that axis on. Besides it, a
value may have one more axis that is longer than 1, its columns.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate.graph import read_by, shape_of
from jaxact._accelerate.loops.body import ADDING, REARRANGING, Kind, Loop, Product
from jaxact.lowering._recurrence.program import Strides

# A variable and one of its axes.
_Axis: TypeAlias = tuple[Any, int]

# A result of these has rows only if its operands have.
_MOVING = {*REARRANGING, "reduce_sum", "dot_general"}
# These may come after a sum over the rows, because they may just as well come before it.
_LINEAR = {*ADDING, *REARRANGING, "neg", "reduce_sum", "broadcast_in_dim", "convert_element_type"}


class NoKernel(Exception):
    """Says why the kernel cannot run a loop."""


def product_of(equation: JaxprEqn, loop: Loop) -> Product:
    is_fixed = [loop.kind(x) == Kind.FIXED for x in equation.invars]
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    if any(is_fixed) and len(summed) == 1 and not batch:
        product = Product(equation, is_fixed.index(True))
        if product.weights.aval.ndim == 2:
            return product
    raise NoKernel("a product is not one with a fixed matrix")


class Rows:
    """Those of the equations that a loop has to repeat."""

    def __init__(self, loop: Loop, equations: Sequence[JaxprEqn]) -> None:
        products = [product_of(e, loop) for e in equations if e.primitive.name == "dot_general"]
        links = [link for product in products for link in _free_axes(product)]
        seeds = [data for data, _ in links if _length(data) > 1]
        if not products or len(set(map(_length, seeds))) > 1:
            raise NoKernel("its products do not all have the same rows")
        self.count = _length(seeds[0]) if seeds else 1
        links += [link for equation in equations for link in _links(equation)]
        for carried, updated in zip(loop.carried, loop.updated, strict=True):
            links += _same_places([carried], [updated])
        self._axes = _spread(seeds, links)
        if seeds and not all(self.has_rows(product.data) for product in products):
            raise NoKernel("its products do not all have the same rows")
        # Sums over the rows, such as a bias's gradient. Each row holds its own term of them.
        self.sums = self._find_sums(loop, equations)
        for equation in equations:
            self._check(equation)
        if any(isinstance(y, Var) and y in self.sums for y in loop.stacked):
            raise NoKernel("it stacks a sum over its rows")

    def has_rows(self, atom: Any) -> bool:
        return isinstance(atom, Var) and atom in self._axes

    def axis(self, atom: Any) -> int | None:
        return self._axes[atom] if self.has_rows(atom) else None

    def width(self, atom: Any) -> int:
        return math.prod(shape_of(atom)[axis] for axis in self._column_axes(atom))

    def strides(self, atom: Any, *, is_stack: bool) -> Strides:
        """Those of an array that holds the value, or the values of all steps."""
        shape, row = shape_of(atom), self.axis(atom)
        return Strides(
            step=math.prod(shape) if is_stack else 0,
            row=0 if row is None else math.prod(shape[row + 1 :]),
            column=math.prod(math.prod(shape[axis + 1 :]) for axis in self._column_axes(atom)),
        )

    def _column_axes(self, atom: Any) -> list[int]:
        axes = [axis for axis in _long_axes(atom) if axis != self.axis(atom)]
        if len(axes) > 1:
            raise NoKernel("a row's value is more than a vector")
        return axes

    def _sums_rows(self, equation: JaxprEqn) -> bool:
        is_sum = equation.primitive.name == "reduce_sum"
        return is_sum and self.axis(equation.invars[0]) in equation.params["axes"]

    def _find_sums(self, loop: Loop, equations: Sequence[JaxprEqn]) -> set[Var]:
        waiting = [e.outvars[0] for e in equations if self._sums_rows(e)]
        sums: set[Var] = set()
        while waiting:
            if (value := waiting.pop()) not in sums:
                sums.add(value)
                waiting += [y for reader in loop.graph.readers(value) for y in reader.outvars]
                waiting += [
                    x for x, y in zip(loop.carried, loop.updated, strict=True) if y is value
                ]
        return sums

    def _check(self, equation: JaxprEqn) -> None:
        name, operands = equation.primitive.name, read_by([equation])
        if summed := [x for x in operands if x in self.sums]:
            is_linear = name in _LINEAR and len(summed) == len(equation.invars)
            if not is_linear or any(map(self.has_rows, equation.outvars)):
                raise NoKernel("a step needs a sum over its rows")
        given = any(map(self.has_rows, operands)) and not self._sums_rows(equation)
        for has_rows in map(self.has_rows, equation.outvars):
            if has_rows != given and (given or name in _MOVING):
                raise NoKernel("an operation mixes its rows")


def _length(axis: _Axis) -> int:
    return shape_of(axis[0])[axis[1]]


def _long_axes(atom: Any) -> list[int]:
    return [axis for axis, length in enumerate(shape_of(atom)) if length > 1]


def _free_axes(product: Product) -> Iterator[tuple[_Axis, _Axis]]:
    free = (axis for axis in range(product.data.aval.ndim) if axis != product.summed_axes[0])
    for place, axis in enumerate(free, start=1 - product.side):
        yield (product.data, axis), (product.result, place)


def _same_places(operands: Sequence[Any], results: Sequence[Any]) -> list[tuple[_Axis, _Axis]]:
    pairs = ((x, y) for x in operands for y in results if x.aval.ndim == y.aval.ndim)
    return [((x, axis), (y, axis)) for x, y in pairs for axis in _long_axes(x)]


def _links(equation: JaxprEqn) -> list[tuple[_Axis, _Axis]]:
    """Pairs of an operand's and a result's axes that are the same one, if they are equally long."""
    x, y, params = equation.invars[0], equation.outvars[0], equation.params
    axes = range(len(shape_of(x)))
    match equation.primitive.name:
        case "dot_general":
            return []
        case "transpose":
            pairs = zip(params["permutation"], axes, strict=True)
        case "broadcast_in_dim":
            pairs = zip(axes, params["broadcast_dimensions"], strict=True)
        case "reduce_sum":
            pairs = zip((axis for axis in axes if axis not in params["axes"]), axes, strict=False)
        case "reshape" | "squeeze":
            before, after = ([n for n in shape_of(atom) if n > 1] for atom in (x, y))
            if before != after or (equation.primitive.name == "reshape" and params["dimensions"]):
                raise NoKernel("a reshape cuts or joins its axes")
            pairs = zip(_long_axes(x), _long_axes(y), strict=True)
        case _:
            return _same_places(equation.invars, equation.outvars)
    return [((x, before), (y, after)) for before, after in pairs]


def _spread(seeds: Sequence[_Axis], links: Sequence[tuple[_Axis, _Axis]]) -> dict[Var, int]:
    """For each variable that has one, the axis that is linked to one of the seeds."""
    neighbours: dict[_Axis, list[_Axis]] = {}
    for first, second in links:
        if _length(first) == _length(second) > 1:
            neighbours.setdefault(first, []).append(second)
            neighbours.setdefault(second, []).append(first)
    found, waiting = dict[Var, int](), list(seeds)
    while waiting:
        variable, axis = waiting.pop()
        if found.setdefault(variable, axis) != axis:
            raise NoKernel("an operation mixes its rows")
        waiting += neighbours.pop((variable, axis), [])
    return found
