"""Finds the groups of equations that one of jaxact's operators can compute together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate import activations
from jaxact._accelerate.context import Family, LeftToJax
from jaxact._accelerate.graph import Graph
from jaxact._accelerate.spelled import Spelled
from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.setting import chosen_at

# From a variable or a literal of the jaxpr to its value.
Read: TypeAlias = Callable[[Any], Array]


class Fusion(NamedTuple):
    """Equations, in order, whose other results nothing else reads."""

    family: Family
    equations: Sequence[JaxprEqn]
    results: Sequence[Var]
    place: JaxprEqn  # One before which all operands are there, and no result is needed.
    # Gives the results, or raises `LeftToJax` to have the equations computed one by one.
    run: Callable[[Read], Sequence[Array]]


Finder: TypeAlias = Callable[[JaxprEqn, Graph], Fusion | None]


def starting_at(equation: JaxprEqn, graph: Graph, finders: Sequence[Finder]) -> Iterator[Fusion]:
    for finder in finders:
        fusion = finder(equation, graph)
        if fusion is None or len(set(map(chosen_at, fusion.equations))) > 1:
            continue
        if reason := graph.context.objection(fusion.family, *fusion.equations):
            graph.context.leave(equation, reason)
        else:
            yield fusion


def find(
    equations: Sequence[JaxprEqn], graph: Graph, finders: Sequence[Finder]
) -> Iterator[Fusion]:
    """Those that start at each equation in turn, less any that overlaps an earlier one."""
    taken: set[int] = set()
    for equation in equations:
        for fusion in starting_at(equation, graph, finders):
            if taken.isdisjoint(map(id, fusion.equations)):
                taken.update(map(id, fusion.equations))
                yield fusion


def activation_after(equation: JaxprEqn, graph: Graph) -> JaxprEqn | None:
    """The sole reader of an equation's result, if that may be an activation."""
    reader = graph.sole_reader(equation.outvars[0])
    if reader is None or graph.context.objection("activation", reader):
        return None
    if isinstance(reader.primitive, Spelled):
        return None if reader.primitive.activation is None else reader
    return reader if activations.may_follow(reader) else None


def _following(activation: JaxprEqn) -> Following:
    stand_in = activation.primitive
    found = (
        stand_in.activation if isinstance(stand_in, Spelled) else activations.following(activation)
    )
    if found is None:
        raise LeftToJax("the activation is not jax.nn's")
    return found


def activated_at(equation: JaxprEqn, graph: Graph) -> Fusion | None:
    """The stand-in for a norm, and the activation after it."""
    norm = equation.primitive
    if not isinstance(norm, Spelled) or not norm.takes_activation:
        return None
    if (activation := activation_after(equation, graph)) is None:
        return None

    def run(read: Read) -> Sequence[Array]:
        return norm.bind(*map(read, equation.invars), activation=_following(activation))

    results = [*activation.outvars, *equation.outvars[1:]]
    return Fusion("norm", [equation, activation], results, equation, run)


def ending_in(
    family: Family,
    equations: Sequence[JaxprEqn],
    activation: JaxprEqn | None,
    compute: Callable[[Read, Following | None], Array],
) -> Fusion:
    """The fusion of equations that each read the one before, and of any activation after them."""

    def run(read: Read) -> list[Array]:
        return [compute(read, None if activation is None else _following(activation))]

    links = list(equations) if activation is None else [*equations, activation]
    return Fusion(family, links, links[-1].outvars, links[-1], run)
