"""Finds the groups of equations that one of jaxact's operators can compute together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate import activations, inline
from jaxact._accelerate.graph import Graph
from jaxact.lowering._activations.epilogue import Following

# From a variable or a literal of the jaxpr to its value.
Read: TypeAlias = Callable[[Any], Array]


class Fusion(NamedTuple):
    """Equations, in order, whose other results nothing else reads."""

    equations: Sequence[JaxprEqn]
    results: Sequence[Var]
    place: JaxprEqn  # One before which all operands are there, and no result is needed.
    # Gives the results, or None to leave the equations to be computed one by one.
    run: Callable[[Read], Sequence[Array] | None]


Finder: TypeAlias = Callable[[JaxprEqn, Graph], Fusion | None]


def find(
    equations: Sequence[JaxprEqn], graph: Graph, finders: Sequence[Finder]
) -> Iterator[Fusion]:
    """Those that start at each equation in turn, less any that overlaps an earlier one."""
    taken: set[int] = set()
    for equation in equations:
        for finder in finders:
            fusion = finder(equation, graph)
            if fusion is not None and taken.isdisjoint(map(id, fusion.equations)):
                taken.update(map(id, fusion.equations))
                yield fusion


def activation_after(equation: JaxprEqn, graph: Graph) -> JaxprEqn | None:
    """The sole reader of an equation's result, if that may be an activation."""
    reader = graph.sole_reader(equation.outvars[0])
    if reader is None or isinstance(reader.primitive, inline.StandIn):
        return reader
    return reader if activations.may_follow(reader) else None


def ending_in(
    equations: Sequence[JaxprEqn],
    activation: JaxprEqn | None,
    compute: Callable[[Read, Following | None], Array | None],
) -> Fusion:
    """The fusion of equations that each read the one before, and of any activation after them."""

    def run(read: Read) -> list[Array] | None:
        following = None
        if activation is not None and isinstance(activation.primitive, inline.StandIn):
            following = activation.primitive.activation
        elif activation is not None and (following := activations.following(activation)) is None:
            return None
        y = compute(read, following)
        return None if y is None else [y]

    links = list(equations) if activation is None else [*equations, activation]
    return Fusion(links, links[-1].outvars, links[-1], run)
