"""The activations. The pattern of each is the installed `jax.nn` function itself."""

import dataclasses
import functools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxact._accelerate.graph import Graph, Way, is_float, kind_of
from jaxact._accelerate.matches import Match, Read, Swap, check_spanning
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found, Pattern
from jaxact._accelerate.terms import Term
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._activations.registry import FOLLOWING, REPLACEMENTS


class _Spelling(NamedTuple):
    pattern: Pattern
    ours: Following  # With the default value of any parameter.


@functools.cache
def _spellings() -> list[_Spelling]:
    def plain(theirs: Callable[[Array], Array]) -> Pattern:
        return Pattern(lambda x: theirs(x))

    def with_parameter(theirs: Callable[[Array, Array], Array]) -> Pattern:
        return Pattern(lambda x, parameter: theirs(x, parameter))

    exact_gelu = dataclasses.replace(FOLLOWING["gelu"], options=(("approximate", False),))
    found = [
        _Spelling(plain(partial(jax.nn.gelu, approximate=False)), exact_gelu),
        _Spelling(plain(lambda x: x * (1 + lax.erf(x / math.sqrt(2))) / 2), exact_gelu),
    ]
    for ours in FOLLOWING.values():
        if (name := ours.declaration.replaces) is not None:
            found.append(_Spelling(plain(getattr(jax.nn, name)), ours))
            if ours.declaration.parameter is not None:
                found.append(_Spelling(with_parameter(getattr(jax.nn, name)), ours))
    return found


@functools.cache
def _holding(kind: str, dtype: np.dtype) -> list[_Spelling]:
    return [spelling for spelling in _spellings() if kind in spelling.pattern.kinds(dtype)]


def activation(way: Way, graph: Graph) -> Swap | None:
    y = Term.of_result(graph, way[-1])
    if len(way) == 1 and way[0].params.get("accuracy") is not None:
        raise LeftToJax("the call asks the compiler for a given accuracy")
    if way[-1].primitive in (lax.tanh_p, lax.logistic_p) and not is_float(y.atom):
        raise LeftToJax("only real numbers are swapped")
    for pattern, ours in _holding(kind_of(way[0]), y.atom.aval.dtype) if is_float(y.atom) else ():
        if (found := Found.nothing().like(pattern, y)) is not None:
            make = _with_parameter if "parameter" in found.uses else _plain
            return make(ours, Match(found, y))._replace(name=ours.declaration.name)
    return None


def _plain(ours: Following, match: Match) -> Swap:
    x, alone = match.operands["x"], ours
    if ours.declaration.jax_is_as_good:
        alone = dataclasses.replace(ours, options=(("like_jax", "still"),))
    # It comes before any moves, so that a broadcast is not written out.
    swap = match.swap(lambda read: alone(x.value(read).astype(match.widest_type("x"))), x.atoms)
    return swap._replace(activation=ours) if x.source_type == match.dtype else swap


def _with_parameter(ours: Following, match: Match) -> Swap:
    x, parameter = match.operands["x"], match.operands["parameter"]
    function, axes = (
        REPLACEMENTS[ours.declaration.replaces or ""],
        [(atom,) for atom in match.result],
    )
    check_spanning(x.atoms, axes)
    if parameter.constant is not None:
        try:
            jax.eval_shape(lambda: function(0.0, parameter.constant))
        except ValueError as error:  # jax.nn takes values that jaxact refuses, as celu's 0.
            raise LeftToJax(str(error)) from None

    def run(read: Read) -> Array:
        dtype, given = match.widest_type("x"), parameter.constant
        if given is None:
            return function(
                x.spanning(read, axes, dtype), parameter.within(read, axes).astype(dtype)
            )
        return function(x.spanning(read, axes, dtype), given)

    return match.swap(run, match.result)
