"""Compares the expression of a program's variable with a pattern's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate.patterns import axes
from jaxact._accelerate.patterns.axes import Labels
from jaxact._accelerate.patterns.language import EITHER, SHARED, Match, Operand, Pattern
from jaxact._accelerate.patterns.nodes import Node, Scope, Step, moves

_COMMUTATIVE = ("add", "mul", "max", "and")
_LABELS_OF = {
    "reduce_sum": axes.of_reduction,
    "reduce_max": axes.of_reduction,
    "dot_general": axes.of_product,
    "gather": axes.of_pick,
}


class _State(NamedTuple):
    """What a comparison has found so far. It is never changed, so that a choice can be undone."""

    operands: Mapping[str, Operand] = {}  # With labels in place of atoms.
    seen: Mapping[tuple[Var, Scope], Step] = {}  # For the pattern's steps.
    choices: Mapping[Var, int] = {}
    equal: Sequence[tuple[Labels, Labels]] = ()
    arrays: Sequence[Labels] = ()
    reductions: Sequence[tuple[int, Labels]] = ()
    steps: Sequence[Node] = ()  # The program's, with those that only move data.
    arithmetic: Sequence[Node] = ()

    def adding(self, **items: Any) -> "_State":
        """With more entries in some fields."""
        merged: dict[str, Any] = {
            field: {**getattr(self, field), **new}
            if isinstance(new, dict)
            else (*getattr(self, field), *new)
            for field, new in items.items()
        }
        return self._replace(**merged)

    def after(self, path: Sequence[Step]) -> "_State":
        return self.adding(
            equal=[(s.labels, s.reshaped_to) for s in path if s.reshaped_to is not None],
            arrays=[step.labels for step in path],
            steps=[step.node for step in path[:-1]],
        )


class Found(NamedTuple):
    match: Match
    equations: Sequence[JaxprEqn]  # All that it covers.
    computed: Sequence[Var]  # The results of those that do more than move data.


def matches(pattern: Pattern, result: Var, program: Scope) -> Iterator[Found]:
    """Each way in which the pattern gives a variable of the program."""
    aval: Any = result.aval
    root, labels = Node(result, program), axes.fresh(aval.shape)
    *_, (last, _, _) = moves(root, labels, aval.dtype)
    wanted, names = pattern.traced(last.atom.aval.dtype)
    matcher = _Matcher(names, program, aval.dtype)
    for state in matcher.compare(wanted, root, labels, _State()):
        if (match := _with_atoms(pattern, state, labels, aval.dtype)) is not None:
            own = [node for node in (*state.steps, *state.arithmetic) if node.scope is program]
            calls = [node for node in own if _computes(node, state)]
            equations = [node.equation for node in own if node.equation is not None]
            yield Found(match, equations, [node.atom for node in calls])


def _computes(node: Node, state: _State) -> bool:
    """Whether an equation of the program is arithmetic, or a call that holds some."""
    if node.equation is None:
        return False
    inner = node.scope.result_of(node.equation)
    scopes = [step.scope for step in state.arithmetic]
    return any(map(node.is_same, state.arithmetic)) or (inner is not None and inner.scope in scopes)


def _kind(equation: JaxprEqn) -> tuple[object, ...]:
    """What two equations must share besides their operands and axes."""
    name, params = equation.primitive.name, equation.params
    if name == "integer_pow" and params["y"] == 2:
        return ("square",)
    if name == "psum":  # Over the axis of a `vmap`, it has become a plain sum.
        is_local = all(isinstance(axis, int) for axis in params["axes"])
        return ("reduce_sum",) if is_local and len(equation.invars) == 1 else (name,)
    if name == "gather":
        return name, params["mode"], str(params["fill_value"])
    return (name,) if name in (*_LABELS_OF, "square") else (name, params)


class _Matcher:
    def __init__(self, names: Mapping[Var, str], program: Scope, dtype: np.dtype) -> None:
        self._names, self._program, self._dtype = names, program, dtype

    def compare(self, wanted: Node, found: Node, labels: Labels, state: _State) -> Iterator[_State]:
        """The states in which the program's `found`, whose axes have `labels`, is `wanted`."""
        if wanted.constant is not None:
            value = found.constant
            if value is not None and np.array_equal(value, wanted.constant, equal_nan=True):
                yield state
            return
        *_, (wanted, _, _) = moves(wanted, axes.fresh(wanted.atom.aval.shape), self._dtype)
        step = wanted.equation
        if step is None:
            yield from self._bind(self._names[wanted.atom], found, labels, state)
        elif step.primitive is SHARED:
            for bound in self._bind(step.params["name"], found, labels, state):
                yield from self.compare(wanted.operand(0), found, labels, bound)
        elif step.primitive is EITHER:
            chosen = state.choices.get(wanted.atom)
            for i in range(len(step.invars)) if chosen is None else [chosen]:
                trial = state.adding(choices={wanted.atom: i})
                yield from self.compare(wanted.operand(i), found, labels, trial)
        else:
            path = list(moves(found, labels, self._dtype))
            yield from self._compare_arithmetic(wanted, path, state)

    def _bind(self, name: str, found: Node, labels: Labels, state: _State) -> Iterator[_State]:
        """An operand is a constant, or the program's earliest variable that it is moved from."""
        dtype = found.atom.aval.dtype
        if found.constant is not None:
            operand = Operand(found.constant, (), dtype)
        else:
            path = list(moves(found, labels))
            while path and not (
                path[-1].node.scope is self._program and isinstance(path[-1].node.atom, Var)
            ):
                path.pop()
            if not path:
                return
            operand, state = Operand(path[-1].node.atom, path[-1].labels, dtype), state.after(path)
        if (known := state.operands.get(name)) is None:
            yield state.adding(operands={name: operand})
        elif known.source is operand.source or (
            known.constant is not None and known.constant == operand.constant
        ):
            yield state.adding(equal=[(known.atoms, operand.atoms)])

    def _compare_arithmetic(
        self, wanted: Node, path: Sequence[Step], state: _State
    ) -> Iterator[_State]:
        found, labels, _ = path[-1]
        step, equation = wanted.equation, found.equation
        if step is None or equation is None:
            return
        kind, pairs = _kind(equation), range(len(step.invars))
        # A square may be spelled as a product.
        if kind != _kind(step) and (_kind(step), kind[0]) != (("square",), "mul"):
            return
        state = state.after(path)
        if (earlier := state.seen.get(wanted)) is not None and earlier.node.is_same(found):
            yield state.adding(equal=[(earlier.labels, labels)])
            return
        operands = _LABELS_OF.get(str(kind[0]), axes.of_elementwise)(equation, labels)
        if operands is None or len(equation.invars) < len(pairs):
            return
        state = state.adding(seen={wanted: path[-1]}, arithmetic=[found])
        if kind[0] in _LABELS_OF:
            own = _LABELS_OF[str(kind[0])](step, axes.fresh(wanted.atom.aval.shape))
            assert own is not None
            state = state.adding(reductions=[(own.reduced[0].size, operands.reduced)])
        sides = [(found.operand(i), each) for i, each in enumerate(operands.labels)]
        goals = [wanted.operand(min(i, len(pairs) - 1)) for i in range(len(sides))]
        yield from self._compare_all(goals, sides, state)
        if step.primitive.name in (*_COMMUTATIVE, "dot_general"):
            yield from self._compare_all(goals, sides[::-1], state)

    def _compare_all(
        self, wanted: Sequence[Node], found: Sequence[tuple[Node, Labels]], state: _State
    ) -> Iterator[_State]:
        if not wanted:
            yield state
            return
        for first in self.compare(wanted[0], *found[0], state):
            yield from self._compare_all(wanted[1:], found[1:], first)


def _with_atoms(pattern: Pattern, state: _State, result: Labels, dtype: np.dtype) -> Match | None:
    """The match, if the axes play the parts that they have in the pattern."""
    atoms = axes.Atoms()
    if not all(atoms.equate(*pair) for pair in state.equal):
        return None
    # Two axes of one array are equated where it meets its own sums along the wrong axis.
    for each in map(atoms.of, state.arrays):
        if len(set(each)) < len(each) or any(atom.size == 0 for atom in each):
            return None
    reduced: dict[int, Labels] = {}
    for part, labels in state.reductions:
        if set(reduced.setdefault(part, atoms.of(labels))) != set(atoms.of(labels)):
            return None
    operands = {name: x._replace(atoms=atoms.of(x.atoms)) for name, x in state.operands.items()}
    for name in operands.keys() & pattern.arguments.keys():
        foreign = [reduced[part] for part in reduced if part not in pattern.arguments[name].shape]
        if any(set(each) & set(operands[name].atoms) for each in foreign):
            return None
    products = [node.equation for node in state.arithmetic if node.equation is not None]
    precisions = [e.params["precision"] for e in products if e.primitive.name == "dot_general"]
    return Match(
        operands,
        operands.keys() - pattern.arguments.keys(),
        reduced,
        atoms.of(result),
        dtype,
        precisions,
    )
