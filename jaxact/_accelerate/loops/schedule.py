"""Which of a loop's work is done for all steps at once, before the loop or after it.

- Weights that the body only rearranges are rearranged once.
- A product of the scanned input with fixed weights comes before the loop.
- A sum of products over the steps, such as a weight's gradient, is one product after the loop.
- So is a product with fixed weights that no later step waits for.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxact import _compat
from jaxact._accelerate.graph import read_by
from jaxact._accelerate.loops.body import (
    ADDING,
    REARRANGING,
    SCOPE,
    Kind,
    Loop,
    Values,
    are_movable,
    bytes_of,
)

# A sum over the steps may be taken before these.
_LINEAR = {*REARRANGING, *ADDING, "neg", "reduce_sum"}


class Schedule:
    """It takes at most `room` bytes for the arrays that it adds."""

    def __init__(
        self, loop: Loop, room: float, around_step: Callable[..., Any] = lambda step: step
    ) -> None:
        self._loop, self._room, self._around_step = loop, room, around_step
        self._prepared: list[Var] = []  # Fixed values that are computed before the loop.
        self._early: list[Var] = []  # Those of each step that are.
        self._sums: dict[int, list[Var]] = {}  # By a carry's index, what each step adds to it.
        # The indices of the stacked results that come afterwards.
        self._late = {i for i, y in enumerate(loop.stacked) if loop.kind(y) == Kind.FIXED}
        self._kept: list[Var] = []  # What the loop stacks for those two.
        self._twins: dict[Var, Var] = {}  # Values that are in the stack of another.
        self._prepare_weights()
        self._defer_sums()
        self._advance_products()
        self._defer_products()

    @property
    def moves_anything(self) -> bool:
        return bool(self._prepared or self._early or self._sums or self._late)

    def _takes(self, count: int) -> bool:
        is_there = count <= self._room
        self._room -= count * is_there
        return is_there

    def _prepare_weights(self) -> None:
        loop = self._loop
        for weights in dict.fromkeys(layer.weights for layer in loop.layers):
            # The products' rule reads through any other rearrangement.
            is_joined = any(e.primitive is lax.concatenate_p for e in loop.between((), [weights]))
            if is_joined and loop.is_rearranged(weights) and self._takes(bytes_of(weights)):
                self._prepared.append(weights)

    def _advance_products(self) -> None:
        loop = self._loop
        for layer in loop.layers:
            if loop.kind(layer.data) != Kind.SLICED or layer.is_fast_in_a_step:
                continue
            steps = loop.between([*loop.fixed, *self._early], [layer.data])
            written = [layer.result, *([layer.data] if steps else [])]
            if are_movable(steps) and self._takes(loop.length * bytes_of(*written)):
                self._early.append(layer.result)

    def _at_hand(self) -> list[Var]:
        """The values of a step that are in a stack after the loop."""
        stacked = (y for i, y in enumerate(self._loop.stacked) if i not in self._late)
        return [*self._loop.sliced, *self._early, *self._kept, *stacked]

    def _keeps(self, values: Iterable[Var]) -> bool:
        """Has the loop stack these, or what they are moved from, if there is room."""
        graph, at_hand, new = self._loop.graph, self._at_hand(), list[Var]()
        for value in values:
            while value not in at_hand and _is_transposition(equation := graph.producer(value)):
                (value,) = read_by([equation])  # type: ignore[list-item]
            if twin := next((x for x in (*at_hand, *new) if self._are_twins(x, value)), None):
                self._twins[value] = twin
            else:
                new.append(value)
        is_kept = self._takes(self._loop.length * bytes_of(*new))
        self._kept += new if is_kept else []
        return is_kept

    def _are_twins(self, first: Var, second: Var) -> bool:
        """Whether they are the same, as are the gates' cotangents that two products each join."""
        a, b = map(self._loop.graph.producer, (first, second))
        if a is None or b is None or not a.primitive is b.primitive is lax.concatenate_p:
            return first is second
        return a.params == b.params and list(map(id, a.invars)) == list(map(id, b.invars))

    def _defer_sums(self) -> None:
        loop = self._loop
        found = {i: terms for i in range(len(loop.carried)) if (terms := self._added_to(i))}
        outer = set(map(id, loop.outer_products))
        ends = {i: [end for x in terms for end in self._ends(x)] for i, terms in found.items()}
        makers = {i: [loop.graph.producer(end) for end in each] for i, each in ends.items()}
        products = {i: each for i, each in makers.items() if outer.issuperset(map(id, each))}
        # A product that the loop has to compute anyway had better be added there.
        others = [y for i, y in enumerate(loop.updated) if i not in products]
        needed = set(map(id, loop.between((), [*others, *loop.stacked])))
        for i, each in products.items():
            if needed.isdisjoint(map(id, each)) and self._keeps(read_by(filter(None, each))):
                self._sums[i] = found[i]
        # A bias's gradient comes from the same stack as that of its weights.
        for i in found.keys() - products.keys():
            if self._sums and all(end in self._at_hand() for end in self._ends_at_hand(found[i])):
                self._sums[i] = found[i]

    def _added_to(self, index: int) -> list[Var]:
        """What a step adds to a carry that serves for nothing else, or else nothing."""
        loop, terms = self._loop, list[Any]()
        results = [*loop.updated, *loop.stacked]
        total, last = loop.carried[index], loop.updated[index]
        while total is not last:
            readers = loop.graph.readers(total)
            if len(readers) != 1 or readers[0].primitive.name not in ADDING or total in results:
                return []
            terms += [atom for atom in readers[0].invars if atom is not total] or [None]
            total = readers[0].outvars[0]
        is_alone = not loop.graph.readers(total) and results.count(total) == 1
        are_alike = all(isinstance(x, Var) and x.aval == total.aval for x in terms)
        return terms if is_alone and are_alike else []

    def _ends(self, value: Var, known: Sequence[Var] = ()) -> list[Var]:
        """The values that it is a linear function of."""
        equation = self._loop.graph.producer(value)
        if value in known or equation is None or not _is_linear(equation):
            return [value]
        return [end for x in read_by([equation]) for end in self._ends(x, known)]

    def _ends_at_hand(self, terms: Sequence[Var]) -> list[Var]:
        return [end for term in terms for end in self._ends(term, self._at_hand())]

    def _defer_products(self) -> None:
        loop = self._loop
        carried = [y for i, y in enumerate(loop.updated) if i not in self._sums]
        needed = set(map(id, loop.between(self._early, [*carried, *self._kept])))
        results = {layer.result for layer in loop.layers if id(layer.equation) not in needed}
        for i, y in enumerate(loop.stacked):
            if i in self._late or y in self._kept:
                continue
            stays = [x for e in loop.equations if id(e) in needed for x in e.outvars]
            known = [*loop.fixed, *loop.carried, *loop.sliced, *self._early, *stays]
            steps = loop.between(known, [y])
            if are_movable(steps) and any(e.outvars[0] in results for e in steps):
                made = {x for e in steps for x in e.outvars}
                read = (x for x in read_by(steps) if x not in made and loop.kind(x) != Kind.FIXED)
                self._late.add(i)
                if not self._keeps(read):
                    self._late.remove(i)

    def run(self, *operands: Array) -> list[Array]:
        """The results of the `scan` for its operands."""
        loop = self._loop
        fixed, given, stacks = loop.arguments(operands)
        fixed |= zip(self._prepared, loop.evaluate(fixed, self._prepared), strict=True)
        stacks |= zip(self._early, loop.for_all_steps(fixed, stacks, self._early), strict=True)
        staying = [i for i in range(len(loop.carried)) if i not in self._sums]
        carried = [loop.carried[i] for i in staying]
        written = [x for x in dict.fromkeys(self._at_hand()) if x not in stacks]

        @self._around_step
        def step(carry: Sequence[Array], slices: Sequence[Array]) -> Any:
            known = fixed | dict(zip([*carried, *stacks], [*carry, *slices], strict=True))
            results = loop.evaluate(known, [*(loop.updated[i] for i in staying), *written])
            return results[: len(staying)], results[len(staying) :]

        first = [given[x] for x in carried]
        with jax.named_scope(SCOPE):
            last, new = lax.scan(step, first, [*stacks.values()], loop.length, **loop.options)
        stacks |= zip(written, new, strict=True)
        stacks |= {x: stacks[twin] for x, twin in self._twins.items() if twin in stacks}
        results = loop.for_all_steps(fixed, stacks, loop.stacked)
        stacks |= {
            y: stack for y, stack in zip(loop.stacked, results, strict=True) if isinstance(y, Var)
        }
        totals = dict(zip(staying, last, strict=True))
        known_sums: dict[Var, Array] = {}
        for i, terms in self._sums.items():
            parts = (self._sum(term, fixed, stacks, known_sums) for term in terms)
            totals[i] = sum(parts, given[loop.carried[i]])
        return [*(totals[i] for i in sorted(totals)), *results]

    def _sum(self, value: Var, fixed: Values, stacks: Values, known: dict[Var, Array]) -> Array:
        """Its sum over the steps."""
        if value in stacks:
            return stacks[value].sum(0, dtype=stacks[value].dtype)
        if value not in known:
            equation = self._loop.graph.producer(value)
            assert equation is not None, "Any other sum is not deferred."
            changes = {}
            if equation.primitive is lax.dot_general_p:
                operands = self._loop.for_all_steps(fixed, stacks, equation.invars)
                summed, batch = equation.params["dimension_numbers"]
                summed = tuple((0, *(axis + 1 for axis in axes)) for axes in summed)
                changes = {"dimension_numbers": (summed, batch)}
            else:
                assert _is_linear(equation), "Only such steps lead from a stack to a deferred sum."
                operands = [self._sum(x, fixed, stacks, known) for x in read_by([equation])]
            results = _compat.bind_again(equation, operands, changes)
            known.update(zip(equation.outvars, results, strict=True))
        return known[value]


def _is_linear(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _LINEAR and len(read_by([equation])) == len(equation.invars)


def _is_transposition(equation: JaxprEqn | None) -> bool:
    return equation is not None and equation.primitive is lax.transpose_p
