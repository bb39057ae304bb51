"""Finds `jax.nn.gelu`, which traces to its bare arithmetic and not to a named call."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._activations.registry import FOLLOWING


class Match(NamedTuple):
    activation: Following
    x: Var
    equations: list[JaxprEqn]  # Those between x and the result, which come first.


def gelu_ending_in(equation: JaxprEqn, producers: Mapping[Var, JaxprEqn]) -> Match | None:
    """`equation` must have one floating-point result."""
    if equation.primitive is not primitives.mul_p:
        return None
    (result,) = equation.outvars
    for approximate in (True, False):
        matcher = _Matcher(_pattern(approximate, result.aval.dtype), producers)
        if matcher.matches_result(result):
            activation = FOLLOWING["gelu"]._replace(options=(("approximate", approximate),))
            return Match(activation, matcher.x, matcher.equations)
    return None


@functools.cache
def _pattern(approximate: bool, dtype: np.dtype) -> Jaxpr:
    gelu = functools.partial(jax.nn.gelu, approximate=approximate)
    return jax.make_jaxpr(gelu)(jax.ShapeDtypeStruct((2,), dtype)).jaxpr


class _Matcher:
    """Compares the expression of a variable with that of a pattern, which has one input."""

    def __init__(self, pattern: Jaxpr, producers: Mapping[Var, JaxprEqn]) -> None:
        self._result = pattern.outvars[0]
        self._steps = {equation.outvars[0]: equation for equation in pattern.eqns}
        self._producers = producers
        self.x: Any = None
        self.equations: list[JaxprEqn] = []

    def matches_result(self, result: Var) -> bool:
        return self._matches(self._result, result) and self.x.aval == result.aval

    def _matches(self, wanted: Any, found: Any) -> bool:
        if isinstance(wanted, Literal) or isinstance(found, Literal):
            both = isinstance(wanted, Literal) and isinstance(found, Literal)
            return both and np.array_equal(wanted.val, found.val)
        if wanted not in self._steps:
            self.x = self.x or found
            return found is self.x
        step, equation = self._steps[wanted], self._producers.get(found)
        if equation is None or (equation.primitive, equation.params) != (
            step.primitive,
            step.params,
        ):
            return False
        self.equations.append(equation)
        return all(map(self._matches, step.invars, equation.invars))
