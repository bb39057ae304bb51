"""Finds the backward pass that JAX has derived for a swap's equations.

JAX is asked for the gradient of those very equations. Wherever the program holds that same
expression, for any cotangent, the swap's own pullback gives the same value. So no gradient needs a
pattern, and a match is a proof.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, primitives

from jaxact import _compat
from jaxact._accelerate.gradients.numbering import SUM, Numbering
from jaxact._accelerate.graph import MOVES, Graph, is_float
from jaxact._accelerate.matches import Swap
from jaxact._accelerate.misses import KEEPS_JAX_RULE, LeftToJax
from jaxact.primitives._core.derivatives import along

_ADDING = (primitives.add_jaxvals_p, primitives.copy_p)
# The terms of an operand's cotangent are never further apart in their sum.
_FURTHEST = 8
# A step that the program has more often tells no layer from another. It is linear, as a product
# with shared weights is, and so has a rule of its own.
_MOST_ALIKE = 32


class _Gradient(NamedTuple):
    """A variable of the program that is one operand's cotangent, plus any other terms."""

    variable: Var
    others: Sequence[Any]


class Backward(NamedTuple):
    cotangent: Any  # Of the swap's first result.
    gradients: Mapping[int, _Gradient]  # By the operands' indices.

    @property
    def variables(self) -> list[Var]:
        return [gradient.variable for gradient in self.gradients.values()]


class _Derivative(NamedTuple):
    """JAX's gradient of a swap's equations, in the program's numbers."""

    unknown: int  # The cotangent.
    gradients: Mapping[int, int]  # By the operands' indices.
    moving: set[int]  # The values in them that depend on the cotangent.
    fixed: set[int]  # The others that those read.


class Gradients:
    """The values of a graph, by their numbers."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._numbering = graph, Numbering()
        self._numbers: dict[Var, int] = {}
        self._atoms: dict[int, list[Any]] = {}  # Those of each number, the earliest first.
        # The program's values by their operation and an operand, and by the operation alone.
        self._made_by: dict[tuple[Hashable, int | None], list[int]] = {}
        self._traced: dict[Hashable, tuple[ClosedJaxpr, list[int]] | None] = {}
        self._placeholder = functools.cache(lambda *_: self._numbering.unknown())

    def _read_graph(self) -> None:
        self._numbering.add(self._graph.equations, self._numbers, repeats=False)
        atoms = {id(x): x for e in self._graph.equations for x in (*e.invars, *e.outvars)}
        for atom in atoms.values():
            self._atoms.setdefault(self._number(atom), []).append(atom)
        for number, (operation, operands) in enumerate(self._numbering.expressions):
            for operand in {None, *operands}:
                self._made_by.setdefault((operation, operand), []).append(number)

    def _number(self, atom: Any) -> int:
        return self._numbering.of_atom(atom, self._numbers)

    def backwards(
        self, swap: Swap, equations: Sequence[JaxprEqn]
    ) -> tuple[list[Backward], Sequence[JaxprEqn]]:
        """Its backward passes, and its equations together with theirs.

        Raises:
          LeftToJax: if the program holds a derivative of the swap that is none of those.
        """
        if not self._numbers:
            self._read_graph()
        if (derivative := self._derivative(swap, equations)) is None:
            return [], equations
        # A gradient that reads nothing but the cotangent, as a bias's does, may be any layer's.
        telling = {i for i, y in derivative.gradients.items() if self._reads_data(y, derivative)}
        best: list[Backward] = []
        for cotangent in self._cotangents(derivative, telling, swap.results[0].aval):
            gradients = self._gradients(derivative, cotangent, equations[-1])
            if gradients and (not telling or not telling.isdisjoint(gradients)):
                if best and len(gradients) > len(best[0].gradients):
                    best = []
                if not best or gradients.keys() == best[0].gradients.keys():
                    best.append(Backward(self._atoms[cotangent][0], gradients))
        found = [x for backward in best for x in backward.gradients.values()]
        if not found or len({x.variable for x in found}) < len(found):  # Two are terms of one sum.
            if self._has_residuals(derivative, swap, equations):
                raise LeftToJax(KEEPS_JAX_RULE)
            return [], equations
        known = [
            *swap.operands,
            *(b.cotangent for b in best),
            *(y for x in found for y in x.others),
        ]
        return best, self._graph.between(known, [*swap.results, *(x.variable for x in found)])

    def _derivative(self, swap: Swap, equations: Sequence[JaxprEqn]) -> _Derivative | None:
        numbering, result = self._numbering, swap.results[0]
        if len(swap.results) > 1:
            equations = self._graph.between(swap.operands, [result])
        # A scalar argument of the wrapped function is a literal, and has a gradient all the same.
        variables = {id(x): Var(x.aval) if isinstance(x, Literal) else x for x in swap.operands}
        if any(isinstance(x, Literal) for x in swap.operands):
            equations = [
                e.replace(invars=[variables.get(id(x), x) for x in e.invars]) for e in equations
            ]
        inputs: list[Any] = [variables[id(x)] for x in swap.operands]
        # Layers that are alike give the same expression of placeholders, and share a trace.
        known = {x: self._placeholder(i, x.aval) for i, x in enumerate(inputs)}
        numbering.add(equations, known, repeats=True)
        if (key := (known[result], *(known[x] for x in inputs))) not in self._traced:
            self._traced[key] = _jax_gradient(equations, inputs, result)
        if (traced := self._traced[key]) is None:
            return None
        operands, unknown = list(map(self._number, swap.operands)), numbering.unknown()
        results = numbering.of_call(traced[0], [unknown, *operands], repeats=True)
        moving, fixed = {unknown}, set[int]()
        for number in range(unknown + 1, len(numbering.expressions)):
            if not moving.isdisjoint(read := numbering.expressions[number].operands):
                moving.add(number)
                fixed.update(read)
        pairs = zip(traced[1], results, strict=True)
        gradients = {index: y for index, y in pairs if y in moving and y != unknown}
        return _Derivative(unknown, gradients, moving, fixed - moving)

    def _reads_data(self, gradient: int, derivative: _Derivative) -> bool:
        parts = self._numbering.parts([gradient], derivative.unknown)
        atoms = (self._atoms[number][0] for number in parts if number in self._atoms)
        return any(self._graph.constant(atom) is None for atom in atoms)

    def _has_residuals(self, derivative: _Derivative, swap: Swap, own: Sequence[JaxprEqn]) -> bool:
        """Whether the program keeps an intermediate or a factor that JAX's rule needs."""
        graph, inside = self._graph, set(map(id, own))
        ends = {self._number(atom) for atom in (*swap.operands, *swap.results)}
        for atom in (x for number in derivative.fixed - ends for x in self._atoms.get(number, ())):
            while (equation := graph.producer(atom)) and equation.primitive.name in (*MOVES, "rev"):
                atom = equation.invars[0]
            if equation is None or self._number(atom) in ends or graph.constant(atom) is not None:
                continue
            outside = (id(e) for e in graph.readers(atom) if id(e) not in inside)
            if atom in graph.results or not graph.live.isdisjoint(outside):
                return True
        return False

    def _cotangents(self, derivative: _Derivative, telling: set[int], aval: Any) -> list[int]:
        """The values that might be in the unknown's place, by each gradient's rarest step."""
        expressions, found = self._numbering.expressions, set[int]()
        for index in telling or derivative.gradients:
            # From each step down to the unknown, the operations and which operand to follow.
            paths: dict[int, tuple[tuple[Hashable, int], ...]] = {derivative.unknown: ()}
            options = []
            parts = self._numbering.parts([derivative.gradients[index]], derivative.unknown)
            for number in sorted(parts):
                operation, operands = expressions[number]
                side = next((i for i, x in enumerate(operands) if x in paths), None)
                if side is not None and operation != SUM:
                    paths[number] = ((operation, side), *paths[operands[side]])
                    for known in {None, *operands} - derivative.moving:
                        options.append((self._made_by.get((operation, known), []), paths[number]))
            alike, path = min(options, key=lambda option: len(option[0]), default=([], ()))
            alike = alike if len(alike) <= _MOST_ALIKE else []
            for operation, side in path:
                steps = (expressions[number] for number in alike)
                alike = [step.operands[side] for step in steps if step.operation == operation]
            found.update(alike)
        types = {n: self._atoms[n][0].aval for n in sorted(found) if n in self._atoms}
        return [n for n, x in types.items() if (x.shape, x.dtype) == (aval.shape, aval.dtype)]

    def _gradients(
        self, derivative: _Derivative, cotangent: int, last: JaxprEqn
    ) -> dict[int, _Gradient]:
        """Those that the program has after `last`, with `cotangent` for the unknown."""
        numbering, graph, found = self._numbering, self._graph, dict[int, _Gradient]()
        replaced: dict[int, int | None] = {derivative.unknown: cotangent}
        for index, number in derivative.gradients.items():
            terms = [
                numbering.substituted(n, derivative.unknown, replaced)
                for n in numbering.terms(number)
            ]
            if (gradient := self._holding(terms)) is None:
                continue
            producer = graph.producer(gradient.variable)
            is_new = all(gradient.variable is not other for other, _ in found.values())
            if is_new and producer is not None and graph.position(producer) > graph.position(last):
                found[index] = gradient
        return found

    def _holding(self, terms: Sequence[int | None]) -> _Gradient | None:
        """The earliest sum that has all these terms."""
        if not all(term in self._atoms for term in terms):
            return None
        variable = self._atoms[max(term for term in terms if term is not None)][0]
        for _ in range(_FURTHEST):
            missing = Counter(terms)
            others = self._without(missing, variable, _FURTHEST)
            if not +missing:
                return _Gradient(variable, others)
            sums = [e for e in self._graph.readers(variable) if e.primitive in _ADDING]
            if not sums:
                return None
            variable = sums[0].outvars[0]
        return None

    def _without(self, terms: Counter[int | None], atom: Any, depth: int) -> list[Any]:
        """The other terms of a sum. Those that it does have are taken off `terms`."""
        if terms[self._number(atom)] > 0:
            terms[self._number(atom)] -= 1
            return []
        equation, before = self._graph.producer(atom), terms.total()
        if depth == 0 or before == 0 or equation is None or equation.primitive not in _ADDING:
            return [atom]
        others = [y for x in equation.invars[::-1] for y in self._without(terms, x, depth - 1)]
        return others if terms.total() < before else [atom]


def _jax_gradient(
    equations: Sequence[JaxprEqn], inputs: Sequence[Any], result: Any
) -> tuple[ClosedJaxpr, list[int]] | None:
    """The program from a cotangent and the inputs to the gradients of some, and their indices."""
    # An operand that is there twice has one gradient, which the swap could not give in one piece.
    moving = [i for i, x in enumerate(inputs) if inputs.count(x) == 1 and is_float(x)]

    def original(*values: Array) -> Array:
        known = dict(zip(inputs, values, strict=True))
        _compat.evaluate(equations, known)
        return known[result]

    def gradient(cotangent: Array, *values: Array) -> Sequence[Array]:
        _, pullback = jax.vjp(along(original, values, moving), *(values[i] for i in moving))
        return pullback(cotangent)

    try:
        return jax.make_jaxpr(gradient)(result.aval.to_ct_aval(), *(x.aval for x in inputs)), moving
    except (NotImplementedError, ValueError):  # Then the program cannot hold it either.
        return None
