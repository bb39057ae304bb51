"""Finds `jax.nn.gelu`, which traces to its bare arithmetic and not to a named call."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives

from jaxact._accelerate.graph import Graph, read_by
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._activations.registry import FOLLOWING


class StandIn(Primitive):
    """Stands for the equations of an activation that is not a call."""

    multiple_results = True

    def __init__(self, activation: Following) -> None:
        super().__init__(f"swapped_{activation}")
        self.activation = activation

    def bind(self, *operands: Array, **_: object) -> Sequence[Array]:
        return [self.activation(*operands)]


def with_stand_ins(
    equations: Sequence[JaxprEqn], graph: Graph, may_swap: Callable[[JaxprEqn], bool]
) -> list[JaxprEqn]:
    """The equations with a stand-in for each gelu, less its steps that nothing else reads."""
    needed, replaced, kept = set(graph.results), set[int](), []
    for equation in reversed(equations):
        if id(equation) in replaced and needed.isdisjoint(equation.outvars):
            continue
        if equation.primitive is primitives.mul_p and may_swap(equation):
            equation, steps = _as_gelu(equation, graph)
            replaced.update(map(id, steps))
        needed.update(read_by([equation]))
        kept.append(equation)
    return kept[::-1]


def _as_gelu(last: JaxprEqn, graph: Graph) -> tuple[JaxprEqn, list[JaxprEqn]]:
    """The stand-in and the equations that it replaces, or else `last` and none."""
    result: Any = last.outvars[0]
    for approximate in (True, False):
        matcher = _Matcher(_pattern(approximate, result.aval.dtype), graph)
        if matcher.matches_result(result):
            gelu = StandIn(replace(FOLLOWING["gelu"], options=(("approximate", approximate),)))
            return last.replace(primitive=gelu, invars=[matcher.x], params={}), matcher.equations
    return last, []


@functools.cache
def _pattern(approximate: bool, dtype: np.dtype) -> Jaxpr:
    gelu = functools.partial(jax.nn.gelu, approximate=approximate)
    return jax.make_jaxpr(gelu)(jax.ShapeDtypeStruct((2,), dtype)).jaxpr


class _Matcher:
    """Compares the expression of a variable with that of a pattern, which has one input."""

    def __init__(self, pattern: Jaxpr, graph: Graph) -> None:
        # The erf form ends in a copy, which can stay where it is.
        self._result = [e for e in pattern.eqns if e.primitive is primitives.mul_p][-1].outvars[0]
        self._steps = {equation.outvars[0]: equation for equation in pattern.eqns}
        self._graph = graph
        self.x: Any = None
        self.equations: list[JaxprEqn] = []

    def matches_result(self, result: Var) -> bool:
        return self._matches(self._result, result) and self.x.aval == result.aval

    def _matches(self, wanted: Any, found: Any) -> bool:
        if isinstance(wanted, Literal):
            return np.array_equal(self._graph.constant(found), wanted.val)
        if isinstance(found, Literal):
            return False
        if wanted not in self._steps:
            self.x = self.x or found
            return found is self.x
        step, equation = self._steps[wanted], self._graph.producers.get(found)
        if equation is None or equation.primitive is not step.primitive:
            return False
        if equation.params != step.params:
            return False
        self.equations.append(equation)
        return all(map(self._matches, step.invars, equation.invars))
