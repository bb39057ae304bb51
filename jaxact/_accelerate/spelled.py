"""Puts a stand-in in the place of each operator that is spelled out in loose arithmetic."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxact import _compat
from jaxact._accelerate.context import KEEPS_JAX_RULE, Context, LeftToJax
from jaxact._accelerate.graph import Forward, Graph, in_order, is_supported, read_by
from jaxact._accelerate.patterns import attention, gelus, norms, softmaxes
from jaxact._accelerate.patterns.language import Match, Pattern, rearranged
from jaxact._accelerate.patterns.matcher import Found, matches
from jaxact._accelerate.patterns.nodes import Scope
from jaxact._accelerate.stand_in import StandIn
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._core import avals
from jaxact.primitives._core.reduced import is_reduced

_PATTERNS = [*attention.PATTERNS, *softmaxes.PATTERNS, *norms.PATTERNS, *gelus.PATTERNS]
# The equations in which a pattern can end. Ending in a cast, it takes in that rounding.
_LAST_STEPS = {
    *("add", "sub", "mul", "div", "neg", "select_n", "dot_general"),
    *("jit", "custom_jvp_call", "CustomJVPTraced", "convert_element_type"),
}


class Spelled(StandIn):
    """Stands for the equations of a match. It gives the result, and then any shared steps."""

    def __init__(self, pattern: Pattern, match: Match, last: JaxprEqn) -> None:
        super().__init__(last, self._compute)
        self.pattern, result = pattern, last.outvars[0]
        self._swap = swap = pattern.swap(match)
        shared = [match.operands[name] for name in swap.shared]
        self._atoms = [match.result, *(step.atoms for step in shared)]
        self.results: list[Any] = [result, *(step.source for step in shared)]
        self.sources: list[Any] = list(dict.fromkeys(_sources(match)))
        self.takes_activation = swap.takes_activation
        # Another operator can apply it only if no data moves on the way in.
        is_in_place = [source.aval for source in self.sources] == [result.aval]
        self.activation = swap.activation if is_in_place else None

    def _compute(self, *operands: Array, **options: Following | None) -> Sequence[Array]:
        wanted = [variable.aval for variable in self.results]

        def compute(*operands: Array) -> list[Array]:
            values = self._swap.run(dict(zip(self.sources, operands, strict=True)).get, **options)
            parts = zip(values, self._swap.orders, self._atoms, wanted, strict=True)
            return [
                rearranged(y, order, atoms, aval.shape).astype(aval.dtype)
                for y, order, atoms, aval in parts
            ]

        is_sharded = any(avals.mesh_axes(*_compat.partitions(jax.typeof(x))) for x in operands)
        if self.activation is None and is_sharded and not _keeps_sharding(compute, operands):
            compute = avals.ignoring_explicit_axes(compute, wanted)  # type: ignore[assignment]
        return list(map(avals.conform, compute(*operands), wanted))


def _keeps_sharding(compute: Callable[..., list[Array]], operands: Sequence[Array]) -> bool:
    """Whether a swap and its gradient take the operands' explicit sharding, as kernels need."""

    def both_passes(*operands: Array) -> object:
        results, pullback = jax.vjp(compute, *operands)
        return pullback(results)

    try:
        jax.eval_shape(both_passes, *operands)
    except Exception:  # JAX refuses a sharding with many types. Any other error comes again.
        return False
    return True


def _sources(match: Match) -> list[Var]:
    arguments = (x for name, x in match.operands.items() if name not in match.shared)
    return [x.source for x in arguments if isinstance(x.source, Var)]


def with_stand_ins(
    equations: Sequence[JaxprEqn], results: Sequence[Any], context: Context
) -> list[JaxprEqn]:
    """Live equations, with a stand-in for each match. Later ones come first, as they are larger."""
    graph, scope = Graph(equations, results, context), Scope(equations, {})
    needed, given, kept = set(graph.results), set[Var](), []
    refused: dict[Pattern, list[_Refused]] = {pattern: [] for pattern in _PATTERNS}
    for equation in reversed(equations):
        if not _compat.has_effects(equation) and needed.isdisjoint(set(equation.outvars) - given):
            continue
        for pattern, found in _matches(equation, scope):
            own = set(map(id, found.equations))
            try:
                stand_in = _stand_in(pattern, found, equation, graph)
                _check_is_private(found, stand_in, equation, graph)
            except LeftToJax as reason:
                # The parts of a match are matches too, such as a norm without its bias.
                if all(own.isdisjoint(other.equations) for other in refused[pattern]):
                    refused[pattern].append(_Refused(equation, own, str(reason)))
                continue
            refused[pattern] = [r for r in refused[pattern] if own.isdisjoint(r.equations)]
            equation = stand_in.equation(stand_in.sources, stand_in.results)
            given.update(stand_in.results)
            break
        needed.update(read_by([equation]))
        kept.append(equation)
    for pattern, each in refused.items():
        for last, _, why in reversed(each):
            context.leave(last, why, pattern.name)
    return in_order(kept[::-1])


class _Refused(NamedTuple):
    last: JaxprEqn
    equations: set[int]  # Their `id`s.
    reason: str


def forwards(equations: Sequence[JaxprEqn], graph: Graph) -> Iterator[Forward]:
    """The matches in a program whose backward pass may still read their intermediates."""
    scope = Scope(equations, {})
    for last in reversed(equations):
        for pattern, found in _matches(last, scope):
            yield from _as_forward(pattern, found, last, graph)
            # Where a moved operand has another reader, JAX adds its cotangents there.
            if shared := _shared_moves(found, last, graph):
                for again in matches(pattern, last.outvars[0], scope.starting_at(shared)):
                    yield from _as_forward(pattern, again, last, graph)


def _as_forward(pattern: Pattern, found: Found, last: JaxprEqn, graph: Graph) -> Iterator[Forward]:
    with contextlib.suppress(LeftToJax):
        stand_in = _stand_in(pattern, found, last, graph)
        if _can_wait(found, stand_in, last, graph, only_small=False):
            computed: list[Any] = list(found.computed)
            floats = [y for y in computed if jnp.issubdtype(y.aval.dtype, jnp.floating)]
            equation = stand_in.equation(stand_in.sources, stand_in.results)
            yield Forward(equation, found.equations, pattern.name, floats)


def _shared_moves(found: Found, last: JaxprEqn, graph: Graph) -> list[Var]:
    """The moved operands of a match that the forward pass reads elsewhere too."""
    own, moved = (
        {id(equation): equation for equation in found.equations},
        set(_sources(found.match)),
    )
    shared = []
    for equation in sorted(own.values(), key=graph.position):
        y = equation.outvars[0]
        if equation is not last and y not in found.computed and set(read_by([equation])) <= moved:
            moved.add(y)
            others = (reader for reader in graph.readers.get(y, []) if id(reader) not in own)
            if not all(graph.context.at(reader).is_backward for reader in others):
                shared.append(y)
    return shared


def _matches(last: JaxprEqn, scope: Scope) -> Iterator[tuple[Pattern, Found]]:
    if _compat.kind(last) not in _LAST_STEPS or len(last.outvars) != 1:
        return
    result: Any = last.outvars[0]
    for pattern in _PATTERNS if is_supported(result.aval) else ():
        for found in matches(pattern, result, scope):
            # A cast at the end belongs to the operator only if it undoes one at the start.
            data = found.match.operands[next(iter(pattern.arguments))]
            is_cast = last.primitive.name == "convert_element_type"
            if _sources(found.match) and (not is_cast or data.source_type == found.match.dtype):
                yield pattern, found


def _stand_in(pattern: Pattern, found: Found, last: JaxprEqn, graph: Graph) -> Spelled:
    if reason := graph.context.objection(pattern.family, *found.equations):
        raise LeftToJax(reason)
    sources: list[Any] = _sources(found.match)
    if any(is_reduced(source.aval) for source in sources):
        raise LeftToJax("an operand is reduced")
    return Spelled(pattern, found.match, last)


def _check_is_private(found: Found, stand_in: Spelled, last: JaxprEqn, graph: Graph) -> None:
    # An activation is cheap enough to compute twice.
    is_whole = stand_in.pattern.family == "activation" or _is_private(found, stand_in, graph)
    if not is_whole or not _can_wait(found, stand_in, last, graph, only_small=True):
        is_differentiated = graph.context.at(last).order > 0
        raise LeftToJax(
            KEEPS_JAX_RULE if is_differentiated else "one of its intermediates is used elsewhere"
        )


def _is_private(found: Found, stand_in: Spelled, graph: Graph) -> bool:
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


def _can_wait(
    found: Found, stand_in: Spelled, last: JaxprEqn, graph: Graph, *, only_small: bool
) -> bool:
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
            if id(reader) not in own and (
                _compat.has_effects(reader) or (only_small and not is_small)
            ):
                return False
            waiting.extend(set(outputs) - seen)
            seen.update(outputs)
    return seen.isdisjoint(stand_in.sources)
