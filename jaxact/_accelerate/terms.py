"""The normal form in which rules see the graph.

- Moves are skipped: transpositions, reshapes, broadcasts and casts that keep values. What they do
  to the axes is kept in labels, so a product has one form for all its layouts.
- Subtraction and negation are sums with signs.
- Division, negation, squares, roots and constant powers are products with exponents.
- A sum over axes, divided by the number of its entries, is a mean.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jaxact import _compat
from jaxact._accelerate import axes
from jaxact._accelerate.axes import Labels
from jaxact._accelerate.graph import SAME, Graph, Way, kind_of
from jaxact.shapes._core.sizes import is_static

SUM, PRODUCT = "sum", "product"
# For each primitive, the signs or the exponents of its operands.
_WEIGHTS: dict[str, dict[str, tuple[float, ...]]] = {
    SUM: {"add": (1, 1), "sub": (1, -1), "neg": (-1,)},
    PRODUCT: {"mul": (1, 1), "div": (1, -1), "square": (2,), "sqrt": (0.5,), "rsqrt": (-0.5,)},
}
_MINUS_ONE = Literal(np.float32(-1), ShapedArray((), np.float32))
_LABELS_OF = {
    "reduce_sum": axes.of_reduction,
    "reduce_max": axes.of_reduction,
    "dot_general": axes.of_product,
    "gather": axes.of_pick,
}


class Operation(NamedTuple):
    kind: Hashable  # All that matters of it besides its operands and axes.
    operands: Sequence["Term"]
    reduced: Labels | None = None  # What it sums or picks along.


@dataclass(eq=False, slots=True)
class Term:
    """One use of a variable or a literal. Two uses of it may have different labels."""

    graph: Graph
    atom: Any
    labels: Labels
    rounding: np.dtype | None  # A cast to this type, the operator's own, counts as a move.
    reader: "Term | None" = None
    equal: tuple[Labels, Labels] | None = None  # What the step from the reader has equated.

    @classmethod
    def of_result(cls, graph: Graph, equation: JaxprEqn) -> "Term":
        result: Any = equation.outvars[0]
        return cls(graph, result, axes.fresh(result.aval.shape), result.aval.dtype)

    @property
    def constant(self) -> float | None:
        value = self.graph.constant(self.atom)
        return None if value is None else float(value)

    @property
    def equation(self) -> JaxprEqn | None:
        return self.graph.producer(self.atom)

    @property
    def is_mean(self) -> bool:
        return (
            self.equation is not None
            and kind_of(self.equation) in ("mul", "div")
            and self._mean() is not None
        )

    def _reading(self, atom: Any, labels: Labels) -> "Term":
        return Term(self.graph, atom, labels, self.rounding, self)

    def _reshaped(self, atom: Any, labels: Labels) -> "Term":
        """The use of an array whose entries are in the order of `labels`, in its own shape."""
        own = axes.fresh(atom.aval.shape)
        return Term(self.graph, atom, own, self.rounding, self, (own, labels))

    def operand(self, index: int, axis: int, label: axes.Label) -> "Term":
        """The use of an operand of its equation that has its own axes, but for one."""
        assert self.equation is not None
        labels = (*self.labels[:axis], label, *self.labels[axis + 1 :])
        return self._reading(self.equation.invars[index], labels)

    def moves(self, *, may_round: bool = True) -> list["Term"]:
        """Itself, and in turn each term that it is moved from."""
        path = [self]
        while (earlier := path[-1].moved_from(may_round=may_round)) is not None:
            path.append(earlier)
        return path

    def origin(self) -> "Term":
        return self.moves()[-1]

    def moved_from(self, *, may_round: bool = True) -> "Term | None":
        if (equation := self.equation) is None or not equation.invars:
            return None
        name, first = equation.primitive.name, equation.invars[0]
        if name == "broadcast_in_dim":
            return self._reading(first, axes.of_broadcast(equation, self.labels))
        if name == "transpose":
            return self._reading(first, axes.of_transpose(equation, self.labels))
        if name == "select_n" and (which := self.graph.constant(first)) is not None:
            return self._reading(equation.invars[1 + int(which)], self.labels)
        if name == "convert_element_type":
            is_move = _keeps_values(equation, self.rounding if may_round else None)
            return self._reading(first, self.labels) if is_move else None
        if name in SAME or (name == "reduce_sum" and not equation.params["axes"]):
            return self._reading(first, self.labels)
        if _only_reshapes(equation, self.graph):
            earlier = self._reshaped(first, self.labels)
            return earlier if axes.Atoms().equate(earlier.labels, self.labels) else None
        return None

    def _operands(self, equation: JaxprEqn) -> list["Term"]:
        is_product = equation.primitive.name == "dot_general"
        labels = (axes.of_product if is_product else axes.of_elementwise)(equation, self.labels)
        return list(map(self._reading, equation.invars, labels.labels))

    def parts(self, kind: str) -> list[tuple["Term", float]] | None:
        """As a sum or a product, the operands with their signs or exponents."""
        if (equation := self.equation) is None:
            return None
        name = kind_of(equation)
        if name in _WEIGHTS[kind]:
            return list(zip(self._operands(equation), _WEIGHTS[kind][name], strict=True))
        if kind != PRODUCT or name not in ("neg", "integer_pow", "pow"):
            return None
        base, *others = self._operands(equation)
        if name == "neg":
            return [(base, 1), (self._reading(_MINUS_ONE, ()), 1)]
        exponent = others[0].constant if others else equation.params["y"]
        return None if exponent is None else [(base, exponent)]

    def operation(self) -> Operation | None:
        if (equation := self.equation) is None or self.atom is not equation.outvars[0]:
            return None
        if not all(isinstance(atom.aval, ShapedArray) for atom in equation.invars):
            return None
        name, kind = _kind(equation)
        if name in ("mul", "div") and (mean := self._mean()) is not None:
            return mean
        if name not in _LABELS_OF:
            return Operation(kind, self._operands(equation))
        if (found := _LABELS_OF[name](equation, self.labels)) is None:
            return None
        operands = list(map(self._reading, equation.invars, found.labels))
        return Operation(kind, operands, found.reduced)

    def _mean(self) -> Operation | None:
        parts = sorted(self.parts(PRODUCT) or [], key=lambda part: part[0].constant is not None)
        (total, own), (count, power) = parts
        if own == 1 and count.constant == 1:  # Of a scalar, as in a `vmap`.
            return Operation("mean", [total], ())
        if own != 1 or not count.constant or (term := total.origin()).equation is None:
            return None
        operation = term.operation() if _kind(term.equation)[0] == "reduce_sum" else None
        if operation is None or not is_static(entries := axes.size_of(operation.reduced or ())):
            return None
        is_mean = is_close(entries * count.constant**power, 1, self.atom.aval.dtype)
        return operation._replace(kind="mean") if is_mean else None

    def named(self) -> Operation | None:
        """The operator that the first round has found here, on its data and any mask."""
        for term in self.moves():
            swap = None if isinstance(term.atom, Literal) else self.graph.named.get(term.atom)
            if swap is not None and (match := swap.match) is not None:
                result = term._reading(term.atom, match.result)
                result.equal = term.labels, match.result
                given = [match.operands[name] for name in ("x", "where") if name in match.operands]
                operands = [result._reshaped(x.source, x.atoms) for x in given]
                return Operation(swap.name, operands, next(iter(match.reduced.values()), None))
        return None


def is_close(value: float | None, wanted: float, dtype: np.dtype) -> bool:
    """Whether they differ only by the roundings of a constant that is spelled another way."""
    if value is None or value == wanted or not jnp.issubdtype(dtype, jnp.floating):
        return value == wanted
    return math.isclose(value, wanted, rel_tol=1.5 * float(jnp.finfo(dtype).eps))


def _kind(equation: JaxprEqn) -> tuple[str, Hashable]:
    name, params = kind_of(equation), equation.params
    if name == "custom_jvp":
        return name, (name, _compat.definition_of(equation))
    # Over the axis of a `vmap`, it has become a plain sum.
    if name == "psum" and len(equation.invars) == 1 and {*map(type, params["axes"])} == {int}:
        name = "reduce_sum"
    if name == "gather":
        return name, (name, params["mode"], str(params["fill_value"]))
    return name, name if params.get("accuracy") is None else (name, params["accuracy"])


def _only_reshapes(equation: JaxprEqn, graph: Graph) -> bool:
    name = equation.primitive.name
    if name == "gather":  # It may drop axes of size 1, by taking their entry 0.
        data, index = _compat.operand_avals(equation)
        is_whole = equation.params["slice_sizes"] == data.shape and index.size == 1
        return is_whole and graph.constant(equation.invars[1]) == 0
    return name == "squeeze" or (name == "reshape" and equation.params["dimensions"] is None)


def _keeps_values(cast: JaxprEqn, rounding: np.dtype | None) -> bool:
    old, new = _compat.operand_avals(cast)[0].dtype, cast.params["new_dtype"]
    if jnp.issubdtype(old, jnp.integer) and jnp.issubdtype(new, jnp.integer):
        return new in (old, np.int32, np.int64)  # As for an index. The operand is cast again.
    if not (jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.floating)):
        return old == new
    before, after = jnp.finfo(old), jnp.finfo(new)
    is_wider = after.nexp >= before.nexp and after.nmant >= before.nmant
    return is_wider or (rounding is not None and new == rounding)


class Step(NamedTuple):
    """What an equation does to the value that runs through it."""

    kind: str  # "shift", "factor", "power", "mask", "tanh" or "other".
    equation: JaxprEqn
    term: Term | None = None  # What is added or multiplied, or the mask.
    weight: float = 1  # Its sign or exponent. For a mask, -1 if the value stays where it is false.
    fill: Term | None = None  # What a mask puts in the value's place.


def run_along(way: Way, last: Term) -> tuple[Term, list[Step]]:
    """The result of the way's first equation, and the steps from it to `last`, the way's result.

    Nothing is known of what comes before a step of the kind "other".
    """
    steps: list[Step] = []
    for before, equation in reversed(list(zip(way, way[1:], strict=False))):
        earlier = last.moved_from()
        if earlier is None or earlier.atom is not before.outvars[0]:
            if (found := _steps_of(last, equation, before.outvars[0])) is None:
                return last, [Step("other", equation), *steps]
            earlier, steps = found[0], [*found[1], *steps]
        last = earlier
    return last, steps


def _steps_of(term: Term, equation: JaxprEqn, value: Any) -> tuple[Term, list[Step]] | None:
    if sum(atom is value for atom in equation.invars) != 1:
        return None
    if equation.primitive.name == "select_n" and len(equation.invars) == 3:
        mask, *cases = term._operands(equation)
        if mask.atom is value or mask.atom.aval.dtype != bool:
            return None
        (fill, own), sign = (cases, 1) if cases[1].atom is value else (cases[::-1], -1)
        return own, [Step("mask", equation, mask, sign, fill)]
    if _kind(equation)[1] == "tanh":
        return term._operands(equation)[0], [Step("tanh", equation)]
    is_product = (parts := term.parts(PRODUCT)) is not None
    if (parts := parts or term.parts(SUM)) is None or all(x.atom is not value for x, _ in parts):
        return None
    ((own, weight),) = (part for part in parts if part[0].atom is value)
    kind = "factor" if is_product else "shift"
    steps = [Step(kind, equation, *part) for part in parts if part[0] is not own]
    if weight == 1:
        return own, steps
    negation = Step("factor", equation, term._reading(_MINUS_ONE, ()))
    return own, [Step("power", equation, weight=weight) if is_product else negation, *steps]


def flattened(
    term: Term, kind: str, opens: Callable[[Term], bool], weight: float = 1
) -> Iterator[tuple[Term, float]]:
    """The parts of a sum or a product, and of those among them that `opens` accepts."""
    origin = term.origin()
    parts = origin.parts(kind) if weight % 1 == 0 and opens(origin) else None
    if parts is None:
        yield term, weight
    for part, own in parts or ():
        yield from flattened(part, kind, opens, weight * own)
