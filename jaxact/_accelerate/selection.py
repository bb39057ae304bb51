"""Asks the rules about a graph, and checks which of their swaps may be made."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate.context import Family
from jaxact._accelerate.gradients.search import Backward, Gradients
from jaxact._accelerate.graph import Graph, Way, is_float, kind_of, read_by
from jaxact._accelerate.layouts import ImageLayer, best_channels_last
from jaxact._accelerate.matches import Swap
from jaxact._accelerate.misses import KEEPS_JAX_RULE, LeftToJax, Miss
from jaxact._accelerate.rules import FUSING, JOINING, NAMING, Rule
from jaxact.primitives._core.reduced import is_reduced

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


class Selected(NamedTuple):
    swap: Swap
    equations: Sequence[JaxprEqn]  # Those that it covers.
    arithmetic: set[int]  # The `id`s of those among them that no other swap may cover.
    place: JaxprEqn  # After it, all operands are there, and no result has been needed.
    backwards: Sequence[Backward]
    backward_equations: set[int]


class _Refused(NamedTuple):
    miss: Miss
    way: Way
    whole: set[int] | None  # Its arithmetic, if its rule had found all of it.


def select(graph: Graph, misses: list[Miss]) -> list[Selected]:
    """The swaps to make, in their order. What is left to JAX is added to `misses`."""
    gradients = Gradients(graph)
    named = _Round(graph, gradients, NAMING, {})
    fused = _Round(graph, gradients, FUSING, named.taken)
    taken = named.taken | fused.taken
    graph.selected = {i: one.swap for i, one in taken.items()}
    joined = _Round(graph, gradients, JOINING, taken)
    taken = taken | joined.taken
    largest = [
        one
        for one in (*joined.selected, *fused.selected, *named.selected)
        if all(taken[i] is one for i in one.arithmetic)
    ]
    # A gradient that has a rule of its own is better swapped with its forward pass.
    backward = {i for one in largest for i in one.backward_equations}
    selected, given = list[Selected](), set[Var]()
    for one in largest:
        if id(one.equations[-1]) not in backward:
            # Two gradients may be terms of one sum, or two swaps may have the same pullback.
            free = [each for each in one.backwards if given.isdisjoint(each.variables)]
            selected.append(one._replace(backwards=free))
            given.update(y for each in free for y in each.variables)
    late = list(fused.misses(backward))
    # The products of an attention that is reported are not reported again.
    ends = {id(equation) for refused in late for equation in (refused.way[0], refused.way[-1])}
    found = [refused.miss for refused in (*named.misses({*backward, *fused.taken, *ends}), *late)]
    misses += sorted(found, key=lambda miss: graph.position(miss.equation))
    selected.sort(key=lambda one: graph.position(one.equations[-1]))
    layers = [
        ImageLayer(swap.images, swap.results[0], equations)
        for swap, equations, *_ in selected
        if swap.images is not None
    ]
    graph.channels_last = best_channels_last(layers, graph)
    return selected


class _Round:
    """Tries the ways that end last first, since those cover the most."""

    def __init__(
        self,
        graph: Graph,
        gradients: Gradients,
        rules: Sequence[Rule],
        earlier: dict[int, Selected],
    ) -> None:
        self._graph, self._gradients, self._earlier = graph, gradients, earlier
        self._names_operators = rules is NAMING
        self.selected: list[Selected] = []
        self.taken: dict[int, Selected] = {}  # By the `id`s of their arithmetic.
        self._refused: list[_Refused] = []
        self._complete: set[int] = set()  # What is taken, and needs no further word.
        for rule, way in sorted(self._ways(rules), key=lambda pair: -graph.position(pair[1][-1])):
            if self.taken.keys().isdisjoint(map(id, way)):
                self._try(rule, way)

    def _ways(self, rules: Sequence[Rule]) -> Iterator[tuple[Rule, Way]]:
        graph, starts = self._graph, dict[str | None, list[JaxprEqn]]()
        for equation in graph.equations:
            # Under `grad` alone, the last steps of the forward pass are dead.
            if equation.outvars and (
                id(equation) in graph.live or graph.context.at(equation).order
            ):
                for kind in {kind_of(equation), graph.name(equation)}:
                    starts.setdefault(kind, []).append(equation)
        for rule in rules:
            ends = (rule.ends or rule.starts).split()
            for start in (start for kind in rule.starts.split() for start in starts.get(kind, ())):
                ways = graph.ways_from(start, rule.reach) if rule.ends else [(start,)]
                yield from ((rule, way) for way in ways if kind_of(way[-1]) in ends)

    def _try(self, rule: Rule, way: Way) -> None:
        graph, name, is_reported = self._graph, rule.name or "", rule.name is not None
        arithmetic = None  # Until the rule has found all of its operator.
        try:
            if (swap := rule.find(way, graph)) is None:
                return
            swap = swap._replace(name=(name := swap.name or name))
            equations = graph.between(swap.operands, swap.results)
            own = (
                graph.between([*swap.operands, swap.shares], swap.results)
                if swap.shares
                else equations
            )
            arithmetic = {id(e) for e in own if graph.computes(e) or e is way[-1]}
            if rule.family == "attention":  # Its softmax may end in a cast to half precision.
                arithmetic |= {id(e) for e in own if id(e) in self._earlier}
            if self._names_operators:
                graph.named.setdefault(swap.results[0], swap)
            parts = [self._earlier[i] for i in arithmetic if i in self._earlier]
            if arithmetic & self.taken.keys() or not all(x.arithmetic <= arithmetic for x in parts):
                return
            selected = self._checked(rule.family, swap, equations, arithmetic)
            if not selected.backwards and any(part.backwards for part in parts):
                raise LeftToJax(KEEPS_JAX_RULE)
        except LeftToJax as refusal:
            # A product in a backward pass is no layer.
            if is_reported and not (
                rule.family == "dense" and graph.context.at(way[0]).is_backward
            ):
                miss = Miss(name, way[-1], refusal.reason, refusal.stop)
                self._refused.append(_Refused(miss, way, arithmetic))
            return
        self.selected.append(selected)
        self.taken.update(dict.fromkeys(arithmetic, selected))
        is_linear = rule.family in ("conv", "dense", "pool", "sparse")
        if (
            is_reported
            and selected.backwards
            and graph.context.at(way[-1]).order > 1
            and not is_linear
        ):
            self._refused.append(_Refused(Miss(name, way[-1], KEEPS_JAX_RULE), way, arithmetic))
        elif is_reported or is_linear or not self._names_operators:
            self._complete |= arithmetic

    def _checked(
        self, family: Family, swap: Swap, equations: Sequence[JaxprEqn], arithmetic: set[int]
    ) -> Selected:
        graph, context = self._graph, self._graph.context.at(equations[-1])
        objection = graph.context.objection(family, *(e for e in equations if id(e) in arithmetic))
        if reason := objection or _why_not_its_types(swap, family) or swap.no_gain:
            raise LeftToJax(reason)
        backwards, own = list[Backward](), equations
        # The body of a `checkpoint` is one backward pass that holds the forward pass too.
        is_differentiated = context.order > 0 and family != "random"
        if is_differentiated and context.is_backward == graph.context.is_backward:
            backwards, own = self._gradients.backwards(swap, equations)
        given = [*swap.results, *(y for backward in backwards for y in backward.variables)]
        if (reader := _outside_reader(graph, own, given, arithmetic)) is not None:
            if context.order > 1:
                raise LeftToJax(KEEPS_JAX_RULE)
            raise LeftToJax("one of its intermediates is used elsewhere", reader)
        place = _place(graph, swap, own)
        backward = set(map(id, own)).difference(map(id, equations))
        graph.live -= backward.difference(id(graph.producer(y)) for y in given)
        return Selected(swap, equations, arithmetic, place, backwards, backward)

    def misses(self, explained: Iterable[int]) -> Iterator[_Refused]:
        """One for each operator: a whole match if there is any, or else the shortest way."""
        covered = self._complete.union(explained)
        for refused in sorted(self._refused, key=lambda x: 0 if x.whole else len(x.way)):
            if covered.isdisjoint(region := refused.whole or set(map(id, refused.way))):
                covered |= region
                yield refused


def _why_not_its_types(swap: Swap, family: Family) -> str | None:
    if family == "random":
        return None
    floats: list[Any] = [*swap.results, *filter(is_float, swap.operands)]
    # float64 from a local `enable_x64` block would be narrowed here, outside that block.
    for dtype in {atom.aval.dtype for atom in floats}:
        is_known = dtype in _FLOATS or family == "dense"
        if not is_known or dtype != jax.dtypes.canonicalize_dtype(dtype):
            return "only float16, bfloat16, float32 and, under jax_enable_x64, float64 are swapped"
    data = swap.operands[:1] if family in ("activation", "conv") else swap.operands
    if any(is_reduced(atom.aval) for atom in data):
        return "for reduced data, a swap could change the result's type or add an all-reduce"
    return None


def _outside_reader(
    graph: Graph, own: Sequence[JaxprEqn], given: Sequence[Var], arithmetic: set[int]
) -> JaxprEqn | None:
    """An equation that would still need some of the arithmetic, or that gives it as a result."""
    inside, needed = set(map(id, own)), dict[Var, JaxprEqn]()
    for equation in reversed(own):
        for y in (y for y in equation.outvars if y not in given):
            outside = (e for e in graph.readers(y) if id(e) not in inside and id(e) in graph.live)
            if reader := next(outside, equation if y in graph.results else needed.get(y)):
                if id(equation) in arithmetic:
                    return reader
                needed.update(dict.fromkeys(read_by([equation]), reader))
    return None


def _place(graph: Graph, swap: Swap, own: Sequence[JaxprEqn]) -> JaxprEqn:
    """The equation of its earliest result, unless an operand comes later than that."""
    first = min(filter(None, map(graph.producer, swap.results)), key=graph.position)
    place = max([first, *filter(None, map(graph.producer, swap.operands))], key=graph.position)
    inside = set(map(id, own))
    for reader in (reader for y in swap.results for reader in graph.readers(y)):
        if id(reader) not in inside and graph.position(reader) <= graph.position(place):
            raise LeftToJax("its statistics are needed before all its operands are there", reader)
    return place
