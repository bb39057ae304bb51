"""Gives equal numbers to values that are the same expression, up to the order of a sum's terms."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.dtypes import float0
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, primitives

from jaxact import _compat

SUM = "sum"
# A longer sum, as of a residual stream's cotangents, counts as one term of the next.
_MOST_TERMS = 8


class Expression(NamedTuple):
    operation: Hashable
    operands: tuple[int, ...] = ()


class Numbering:
    def __init__(self) -> None:
        self.expressions: list[Expression] = []
        self._numbers: dict[Expression, int] = {}
        self._operations: dict[Hashable, int] = {}
        self._constants: dict[int, np.ndarray] = {}
        self._ruled: set[Expression] = set()  # The results of the program's `custom_jvp` calls.

    def unknown(self) -> int:
        """The number of a value that equals no other."""
        return self._number(Expression(object()))

    def of_atom(self, atom: Any, known: dict[Var, int]) -> int:
        if isinstance(atom, Literal):
            shape, dtype = _type_of(atom)
            return self._of_constant(np.asarray(atom.val, dtype), shape)
        if atom not in known:
            known[atom] = self.unknown()
        return known[atom]

    def add(self, equations: Iterable[JaxprEqn], known: dict[Var, int], *, repeats: bool) -> None:
        """Enters the equations' results in `known`.

        With `repeats`, a `custom_jvp` call among them is one that the program makes too.
        """
        for equation in equations:
            operands = [self.of_atom(atom, known) for atom in equation.invars]
            results = self._results(equation, operands, repeats)
            known.update(zip(equation.outvars, results, strict=True))

    def of_call(self, body: ClosedJaxpr, operands: Sequence[int], *, repeats: bool) -> list[int]:
        jaxpr = _compat.open_jaxpr(body)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        self.add(jaxpr.eqns, known, repeats=repeats)
        return [self.of_atom(atom, known) for atom in jaxpr.outvars]

    def terms(self, number: int) -> tuple[int, ...]:
        """The cotangents that a value is the sum of, or else just the value."""
        operation, operands = self.expressions[number]
        return operands if operation == SUM else (number,)

    def parts(self, numbers: Iterable[int], floor: int) -> Iterator[int]:
        """These values and all that they are made of. Those up to `floor` are not opened."""
        waiting, seen = list(numbers), set[int]()
        while waiting:
            if (number := waiting.pop()) not in seen:
                seen.add(number)
                yield number
                waiting += self.expressions[number].operands if number > floor else ()

    def substituted(self, number: int, floor: int, found: dict[int, int | None]) -> int | None:
        """The value with the replacements in `found`, which start at `floor`; None if it is new."""
        if number >= floor and number not in found:
            operation, operands = self.expressions[number]
            new = []
            for operand in operands:
                if (replaced := self.substituted(operand, floor, found)) is None:
                    found[number] = None
                    return None
                new.append(replaced)
            found[number] = self._numbers.get(self._expression(operation, new))
        return found.get(number, number)

    def _results(self, equation: JaxprEqn, operands: Sequence[int], repeats: bool) -> Sequence[int]:
        if _compat.has_effects(equation):
            return [self.unknown() for _ in equation.outvars]
        if (body := _compat.call_body(equation)) is not None:
            if _compat.is_custom_jvp(equation):
                return self._of_call_with_rule(equation, body, operands, repeats)
            return self.of_call(body, operands, repeats=repeats)
        if equation.primitive is primitives.add_jaxvals_p:
            return [self._number(self._expression(SUM, operands))]
        types = [_type_of(atom) for atom in equation.outvars]
        is_cast = equation.primitive in (primitives.convert_element_type_p, primitives.copy_p)
        if is_cast and types[0] == _type_of(equation.invars[0]):
            return operands
        if is_cast and operands[0] in self._constants:  # JAX folds this while it traces.
            with np.errstate(all="ignore"):
                value = self._constants[operands[0]].astype(equation.params["new_dtype"])
            return [self._of_constant(value, types[0][0])]
        # A `vmap` makes the zeros of a derivative rule in two steps.
        is_zero = bool(operands) and self._constants.get(operands[0]) == 0
        if is_zero and equation.primitive is primitives.broadcast_in_dim_p:
            return [self._of_constant(self._constants[operands[0]], types[0][0])]
        # A scatter's name says all that the jaxpr of its update does, which is traced anew.
        ignored = "update_jaxpr" if equation.primitive is primitives.scatter_add_p else None
        params = (pair for pair in equation.params.items() if pair[0] != ignored)
        try:
            key = (equation.primitive, frozenset(params), *types)
            operation = self._operations.setdefault(key, len(self._operations))
        except TypeError:  # A parameter cannot be hashed.
            return [self.unknown() for _ in types]
        return [self._number(self._expression((operation, i), operands)) for i in range(len(types))]

    def _of_call_with_rule(
        self, call: JaxprEqn, body: ClosedJaxpr, operands: Sequence[int], repeats: bool
    ) -> list[int]:
        """Equal numbers promise equal derivatives too, and rules cannot be compared.

        So no other value of the program shares the number of a `custom_jvp`'s result.
        """
        operation = ("custom_jvp", _compat.definition_of(call))
        values = self.of_call(body, operands, repeats=True)
        results = [Expression(operation, (value, *operands)) for value in values]
        if not repeats:
            if not self._ruled.isdisjoint(results):
                return [self.unknown() for _ in results]
            self._ruled.update(results)
        return list(map(self._number, results))

    def _of_constant(self, value: np.ndarray, shape: object) -> int:
        number = self._number(Expression((value.dtype, shape, value.tobytes())))
        if value.ndim == 0 and value.dtype != float0:
            self._constants[number] = value
        return number

    def _expression(self, operation: Hashable, operands: Sequence[int]) -> Expression:
        if operation == SUM:
            parts = ((x,) if len(self.terms(x)) > _MOST_TERMS else self.terms(x) for x in operands)
            operands = sorted(term for part in parts for term in part)
        return Expression(operation, tuple(operands))

    def _number(self, expression: Expression) -> int:
        if expression not in self._numbers:
            self._numbers[expression] = len(self.expressions)
            self.expressions.append(expression)
        return self._numbers[expression]


def _type_of(atom: Any) -> tuple[Any, Any]:
    return getattr(atom.aval, "shape", None), getattr(atom.aval, "dtype", None)
