"""Puts a stand-in in the place of each operator that is spelled out in loose arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxact import _compat
from jaxact._accelerate.graph import Graph, read_by
from jaxact._accelerate.patterns import attention, gelus, norms, softmaxes
from jaxact._accelerate.patterns.language import Match, Swap, rearranged
from jaxact._accelerate.patterns.matcher import Found, matches
from jaxact._accelerate.patterns.nodes import Scope
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._core import avals
from jaxact.primitives._core.reduced import is_reduced

_PATTERNS = [*attention.PATTERNS, *softmaxes.PATTERNS, *norms.PATTERNS, *gelus.PATTERNS]
# The equations in which a pattern can end. Ending in a cast, it takes in that rounding.
_LAST_STEPS = {
    *("add", "sub", "mul", "div", "neg", "select_n", "dot_general"),
    *("jit", "custom_jvp_call", "convert_element_type"),
}


class StandIn(Primitive):
    """Stands for the equations of a match. It gives the result, and then any shared steps."""

    multiple_results = True

    def __init__(self, match: Match, swap: Swap, result: Var) -> None:
        super().__init__("swapped_pattern")
        self._swap = swap
        shared = [match.operands[name] for name in swap.shared]
        self._atoms = [match.result, *(step.atoms for step in shared)]
        self.results: list[Any] = [result, *(step.source for step in shared)]
        self.sources: list[Any] = list(dict.fromkeys(_sources(match)))
        self.takes_activation = swap.takes_activation
        # Another operator can apply it only if no data moves on the way in.
        is_in_place = [source.aval for source in self.sources] == [result.aval]
        self.activation = swap.activation if is_in_place else None

    def bind(self, *operands: Array, **options: Following | None) -> Sequence[Array]:
        wanted = [variable.aval for variable in self.results]

        def compute(*operands: Array) -> list[Array]:
            values = self._swap.run(dict(zip(self.sources, operands, strict=True)).get, **options)
            parts = zip(values, self._swap.orders, self._atoms, wanted, strict=True)
            return [
                rearranged(y, order, atoms, aval.shape).astype(aval.dtype)
                for y, order, atoms, aval in parts
            ]

        if self.activation is None and any(
            avals.mesh_axes(*_compat.partitions(jax.typeof(x))) for x in operands
        ):
            compute = avals.ignoring_explicit_axes(compute, wanted)  # type: ignore[assignment]
        return list(map(avals.conform, compute(*operands), wanted))


def _sources(match: Match) -> list[Var]:
    arguments = (x for name, x in match.operands.items() if name not in match.shared)
    return [x.source for x in arguments if isinstance(x.source, Var)]


def live(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """The equations, less those that nothing needs."""
    needed, kept = {atom for atom in results if isinstance(atom, Var)}, []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(read_by([equation]))
            kept.append(equation)
    return kept[::-1]


def with_stand_ins(
    equations: Sequence[JaxprEqn], results: Sequence[Any], is_supported: Callable[[Any], bool]
) -> list[JaxprEqn]:
    """Live equations, with a stand-in for each match. Later ones come first, as they are larger."""
    graph, scope = Graph(equations, results), Scope(equations, {})
    needed, given, kept = set(graph.results), set[Var](), []
    for equation in reversed(equations):
        if not equation.effects and needed.isdisjoint(set(equation.outvars) - given):
            continue
        may_end = equation.primitive.name in _LAST_STEPS and len(equation.outvars) == 1
        may_end = may_end and is_supported(equation.outvars[0].aval)
        if may_end and (stand_in := next(_stand_ins(equation, scope, graph), None)):
            equation = equation.replace(
                primitive=stand_in, invars=stand_in.sources, outvars=stand_in.results, params={}
            )
            given.update(stand_in.results)
        needed.update(read_by([equation]))
        kept.append(equation)
    return _in_order(kept[::-1])


def _stand_ins(last: JaxprEqn, scope: Scope, graph: Graph) -> Iterator[StandIn]:
    result: Any = last.outvars[0]
    for pattern in _PATTERNS:
        for found in matches(pattern, result, scope):
            match = found.match
            sources: list[Any] = _sources(match)
            if not sources or any(is_reduced(source.aval) for source in sources):
                continue
            # A cast at the end belongs to the operator only if it undoes one at the start.
            data = match.operands[next(iter(pattern.arguments))]
            if last.primitive.name == "convert_element_type" and data.source_type != match.dtype:
                continue
            if (swap := pattern.swap(match)) is not None:
                stand_in = StandIn(match, swap, result)
                # An activation is cheap enough to compute twice.
                is_whole = swap.activation is not None or _is_private(found, stand_in, graph)
                if is_whole and _can_wait(found, stand_in, last, graph):
                    yield stand_in


def _is_private(found: Found, stand_in: StandIn, graph: Graph) -> bool:
    """Whether the rest of the program needs none of the match's arithmetic but what is given."""
    own = {id(equation): equation for equation in found.equations}
    needed = {*graph.results, *stand_in.sources}
    for equation in sorted(own.values(), key=graph.position, reverse=True):
        y: Any = equation.outvars[0]
        is_read = y in needed or any(id(reader) not in own for reader in graph.readers.get(y, []))
        if is_read and y not in stand_in.results:
            if y in found.computed and jnp.issubdtype(y.aval.dtype, jnp.floating):
                return False
            needed.update(read_by([equation]))
    return True


def _can_wait(found: Found, stand_in: StandIn, last: JaxprEqn, graph: Graph) -> bool:
    """Whether earlier readers of its shared steps may come after it, as running averages can."""
    own, waiting = set(map(id, found.equations)), stand_in.results[1:]
    if not all(isinstance(step, Var) for step in waiting) or len(set(waiting)) < len(waiting):
        return False
    size = max((step.aval.size for step in waiting), default=0)
    seen = set(waiting)
    while waiting:
        for reader in graph.readers.get(waiting.pop(), []):
            outputs: list[Any] = reader.outvars
            if graph.position(reader) >= graph.position(last):
                continue
            is_small = all(getattr(y.aval, "size", 0) == size for y in outputs)
            if id(reader) not in own and (reader.effects or not is_small):
                return False
            waiting.extend(set(outputs) - seen)
            seen.update(outputs)
    return seen.isdisjoint(stand_in.sources)


def _in_order(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Each equation waits until what it reads is there."""
    missing = {variable for equation in equations for variable in equation.outvars}
    ordered: list[JaxprEqn] = []
    waiting: list[JaxprEqn] = []

    def emit_if_ready(equation: JaxprEqn) -> bool:
        if is_ready := missing.isdisjoint(read_by([equation])):
            missing.difference_update(equation.outvars)
            ordered.append(equation)
        return is_ready

    for equation in equations:
        if emit_if_ready(equation):
            waiting = [earlier for earlier in waiting if not emit_if_ready(earlier)]
        else:
            waiting.append(equation)
    assert not waiting
    return ordered
