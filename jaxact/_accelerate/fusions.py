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
    if reader is None:
        return None
    if isinstance(reader.primitive, inline.StandIn):
        return None if reader.primitive.activation is None else reader
    return reader if activations.may_follow(reader) else None


def _following(activation: JaxprEqn) -> Following | None:
    if isinstance(activation.primitive, inline.StandIn):
        return activation.primitive.activation
    return activations.following(activation)


def activated_at(equation: JaxprEqn, graph: Graph) -> Fusion | None:
    """The stand-in for a norm, and the activation after it."""
    stand_in = equation.primitive
    if not isinstance(stand_in, inline.StandIn) or not stand_in.takes_activation:
        return None
    if (activation := activation_after(equation, graph)) is None:
        return None

    def run(read: Read) -> Sequence[Array] | None:
        if (following := _following(activation)) is None:
            return None
        return stand_in.bind(*map(read, equation.invars), activation=following)

    results = [*activation.outvars, *equation.outvars[1:]]
    return Fusion([equation, activation], results, equation, run)


def ending_in(
    equations: Sequence[JaxprEqn],
    activation: JaxprEqn | None,
    compute: Callable[[Read, Following | None], Array | None],
) -> Fusion:
    """The fusion of equations that each read the one before, and of any activation after them."""

    def run(read: Read) -> list[Array] | None:
        following = None if activation is None else _following(activation)
        if activation is not None and following is None:
            return None
        y = compute(read, following)
        return None if y is None else [y]

    links = list(equations) if activation is None else [*equations, activation]
    return Fusion(links, links[-1].outvars, links[-1], run)
