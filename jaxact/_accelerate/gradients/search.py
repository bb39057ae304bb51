"""Finds the backward pass that JAX has derived for a swap's equations.

JAX is asked for the gradient of those very equations. Wherever the program holds that same
expression, for any cotangent, the swap's own pullback gives the same value. So no gradient needs a
pattern, and a match is a proof.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxact import _compat
from jaxact._accelerate.gradients.numbering import Numbering
from jaxact._accelerate.graph import Forward, Graph, read_by
from jaxact.primitives._core.derivatives import along


class _Gradient(NamedTuple):
    """A variable of the program that is one operand's cotangent, plus any other terms."""

    variable: Var
    others: Sequence[Any]


class Backward(NamedTuple):
    cotangent: Any  # Of the swap's first result.
    gradients: Mapping[int, _Gradient]  # By the operands' indices.


class Program:
    """The values of a jaxpr, by their numbers."""

    def __init__(self, equations: Sequence[JaxprEqn], graph: Graph) -> None:
        self._graph, self._numbering = graph, Numbering()
        self._numbers: dict[Var, int] = {}
        self._numbering.add(equations, self._numbers, repeats=False)
        self._claimed: set[Var] = set()
        self._atoms: dict[int, Any] = {}  # The earliest of each number.
        for equation in equations:
            for atom in (*equation.invars, *equation.outvars):
                self._atoms.setdefault(self._number(atom), atom)
        self._sums: dict[int, list[int]] = {}  # By each of their terms, the earliest first.
        for number in self._atoms:
            for term in self._numbering.terms(number):
                self._sums.setdefault(term, []).append(number)
        self._read_by: dict[Hashable, dict[int, None]] = {}  # Each operation's operands.
        for operation, operands in self._numbering.expressions:
            self._read_by.setdefault(operation, {}).update(dict.fromkeys(operands))

    def _number(self, atom: Any) -> int:
        return self._numbering.of_atom(atom, self._numbers)

    def claim_backwards(self, forward: Forward) -> list[Backward]:
        """The backward passes of a swap, if the program then needs none of its intermediates."""
        found = self._backwards(forward)
        given = {gradient.variable for each in found for gradient in each.gradients.values()}
        if len(given) < sum(len(each.gradients) for each in found):  # Two are terms of one sum.
            return []
        others = [x for each in found for one in each.gradients.values() for x in one.others]
        kept = [*others, *(each.cotangent for each in found), *forward.stand_in.invars]
        if not found or self._graph.needs(
            forward.intermediates, {*given, *forward.stand_in.outvars}, kept
        ):
            return []
        self._claimed |= given
        return found

    def _backwards(self, forward: Forward) -> list[Backward]:
        """One for each of the cotangents that give the most of the operands' gradients."""
        numbering, stand_in = self._numbering, forward.stand_in
        try:
            gradient, inputs, indices = _jax_gradient(stand_in, self._graph)
        except NotImplementedError:  # Then the program cannot hold it either.
            return []
        operands, unknown = list(map(self._number, inputs)), numbering.unknown()
        results = numbering.of_call(gradient, [unknown, *operands], repeats=True)
        parts = {y: set(numbering.parts([y], unknown)) for y in results}
        pairs = zip(indices, results, strict=True)
        wanted = {index: y for index, y in pairs if unknown in parts[y] - {y}}
        # A gradient that reads nothing but the cotangent, as a bias's does, may be any layer's.
        telling = {i for i, y in wanted.items() if any(map(self._is_variable, parts[y]))}

        best: list[Backward] = []
        for cotangent in self._cotangents(wanted.values(), unknown, stand_in.outvars[0].aval):
            gradients = self._gradients(wanted, unknown, cotangent, forward)
            if gradients and (not telling or not telling.isdisjoint(gradients)):
                if best and len(gradients) > len(best[0].gradients):
                    best = []
                if not best or gradients.keys() == best[0].gradients.keys():
                    best.append(Backward(self._atoms[cotangent], gradients))
        return best

    def _is_variable(self, number: int) -> bool:
        return isinstance(self._atoms.get(number), Var)

    def _gradients(
        self, wanted: Mapping[int, int], unknown: int, cotangent: int, forward: Forward
    ) -> dict[int, _Gradient]:
        """Those of `wanted` that the program has, with `cotangent` for the unknown."""
        numbering, found = self._numbering, dict[int, _Gradient]()
        replaced: dict[int, int | None] = {unknown: cotangent}
        for index, number in wanted.items():
            terms = [numbering.substituted(n, unknown, replaced) for n in numbering.terms(number)]
            gradient = self._holding(terms, forward)
            if gradient and all(gradient.variable is not other for other, _ in found.values()):
                found[index] = gradient
        return found

    def _cotangents(self, gradients: Iterable[int], unknown: int, aval: Any) -> list[int]:
        """The values that the program reads as some step of the gradients reads the unknown."""
        expressions = (
            self._numbering.expressions[n] for n in self._numbering.parts(gradients, unknown)
        )
        operations = {operation for operation, operands in expressions if unknown in operands}
        numbers = {n for operation in operations for n in self._read_by.get(operation, ())}
        atoms = {n: self._atoms[n].aval for n in sorted(numbers) if n in self._atoms}
        return [n for n, x in atoms.items() if (x.shape, x.dtype) == (aval.shape, aval.dtype)]

    def _holding(self, terms: Sequence[int | None], forward: Forward) -> _Gradient | None:
        """The earliest sum that has all these terms, if it comes after the forward pass."""
        numbering, graph = self._numbering, self._graph
        known = [term for term in terms if term is not None]
        if len(known) < len(terms):
            return None
        wanted = Counter(part for term in known for part in numbering.terms(term))
        for number in self._sums.get(next(iter(wanted)), []):
            held, variable = Counter(numbering.terms(number)), self._atoms[number]
            others = list((held - wanted).elements())
            if wanted <= held and all(other in self._atoms for other in others):
                producer = None if isinstance(variable, Literal) else graph.producers.get(variable)
                last = max(map(graph.position, forward.equations))
                if producer is None or graph.position(producer) <= last:
                    return None
                is_free = variable not in self._claimed
                return _Gradient(variable, [self._atoms[n] for n in others]) if is_free else None
        return None


def _jax_gradient(stand_in: JaxprEqn, graph: Graph) -> tuple[ClosedJaxpr, list[Any], list[int]]:
    """The program from a cotangent and some atoms to the gradients of some operands.

    Returns it with those atoms, and with the indices of those operands.
    """
    result: Any = stand_in.outvars[0]
    equations = graph.between(stand_in.invars, result)
    # A scalar argument of the wrapped function is a literal, and has a gradient all the same.
    variables = {id(x): Var(x.aval) if isinstance(x, Literal) else x for x in stand_in.invars}
    operands: list[Any] = [variables[id(x)] for x in stand_in.invars]
    atoms = dict(zip(operands, stand_in.invars, strict=True))
    equations = [e.replace(invars=[variables.get(id(x), x) for x in e.invars]) for e in equations]
    own = {variable for equation in equations for variable in equation.outvars}
    inputs: list[Any] = [x for x in dict.fromkeys([*operands, *read_by(equations)]) if x not in own]
    # An operand that is there twice has one gradient, which the swap could not give in one piece.
    moving = [i for i, x in enumerate(inputs) if operands.count(x) == 1 and _is_float(x)]

    def original(*values: Array) -> Array:
        known = dict(zip(inputs, values, strict=True))
        _compat.evaluate(equations, known)
        return known[result]

    def gradient(cotangent: Array, *values: Array) -> Sequence[Array]:
        _, pullback = jax.vjp(along(original, values, moving), *(values[i] for i in moving))
        return pullback(cotangent)

    types = [result.aval.to_ct_aval(), *(x.aval for x in inputs)]
    indices = [operands.index(inputs[i]) for i in moving]
    return jax.make_jaxpr(gradient)(*types), [atoms.get(x, x) for x in inputs], indices


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)
