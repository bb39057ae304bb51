"""A jaxpr as the matcher sees it: calls are entered, constants are known, and moves are skipped."""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jaxact import _compat
from jaxact._accelerate.patterns import axes
from jaxact._accelerate.patterns.axes import Labels

_SAME = ("copy", *_compat.CASTS_TO_VARYING)

# What keeps an array uniform, as a function of its operands' one value.
_FOLDS: dict[str, Any] = {
    **dict.fromkeys(
        ("broadcast_in_dim", "convert_element_type", "transpose", "reshape", *_SAME), np.asarray
    ),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "sqrt": np.sqrt,
    "lt": np.less,
    "gt": np.greater,
    "select_n": lambda which, *cases: cases[int(which)],
}


class Scope:
    """The equations of the program, or of one call in it."""

    def __init__(self, equations: Sequence[JaxprEqn], arguments: dict[Var, "Node"]) -> None:
        self.producers = {v: equation for equation in equations for v in equation.outvars}
        self.arguments = arguments
        self._calls: dict[int, Node | None] = {}
        self.constants = {v: node.constant for v, node in arguments.items()}
        for equation in equations:
            if (fold := _FOLDS.get(equation.primitive.name)) is not None:
                values = [Node(atom, self).constant for atom in equation.invars]
                if all(value is not None for value in values):
                    result: Any = equation.outvars[0]
                    with np.errstate(all="ignore"):
                        self.constants[result] = np.asarray(fold(*values)).astype(result.aval.dtype)
            elif (
                equation.primitive is primitives.jit_p
                and all(Node(atom, self).constant is not None for atom in equation.invars)
                and (inner := self.result_of(equation)) is not None
            ):
                self.constants[equation.outvars[0]] = inner.constant

    def starting_at(self, variables: Collection[Var]) -> "Scope":
        """The same scope, in which it is not known where these variables come from."""
        scope = copy.copy(self)
        scope.producers = {v: e for v, e in self.producers.items() if v not in variables}
        scope._calls = {}
        return scope

    def result_of(self, call: JaxprEqn) -> "Node | None":
        """The result inside a call, if it may be entered."""
        if id(call) not in self._calls:
            body, result = _compat.call_body(call), None
            # Any other derivative rule is its author's to keep.
            is_plain = call.primitive is primitives.jit_p or _compat.is_softmax_or_logsumexp(call)
            if body is not None and is_plain and len(call.outvars) == 1 and not call.effects:
                jaxpr = _compat.open_jaxpr(body)
                pairs = zip(jaxpr.invars, call.invars, strict=True)
                inner = Scope(jaxpr.eqns, {v: Node(atom, self) for v, atom in pairs})
                result = Node(jaxpr.outvars[0], inner)
            self._calls[id(call)] = result
        return self._calls[id(call)]


class Node(NamedTuple):
    atom: Any  # A variable or a literal.
    scope: Scope

    @property
    def constant(self) -> np.ndarray | None:
        """The one value of all entries, if it is known."""
        if not isinstance(self.atom, Literal):
            return self.scope.constants.get(self.atom)
        literal: Any = self.atom
        value = np.asarray(literal.val)
        return value.astype(literal.aval.dtype) if value.ndim == 0 else None

    @property
    def equation(self) -> JaxprEqn | None:
        return None if isinstance(self.atom, Literal) else self.scope.producers.get(self.atom)

    def operand(self, index: int) -> "Node":
        assert self.equation is not None
        return Node(self.equation.invars[index], self.scope)

    def is_same(self, other: "Node") -> bool:
        return self.atom is other.atom and self.scope is other.scope


class Step(NamedTuple):
    node: Node
    labels: Labels
    reshaped_to: Labels | None = None  # The labels of the step before, if they must be equated.


def moves(node: Node, labels: Labels, rounding_to: np.dtype | None = None) -> Iterator[Step]:
    """`node`, and in turn each node that it only moves, broadcasts or widens.

    A rounding to the type `rounding_to` counts as a move too.
    """
    step: Step | None = Step(node, labels)
    while step is not None:
        yield step
        step = _earlier(step.node, step.labels, rounding_to)


def _earlier(node: Node, labels: Labels, rounding_to: np.dtype | None) -> Step | None:
    if isinstance(node.atom, Literal):
        return None
    if (equation := node.equation) is None:
        argument = node.scope.arguments.get(node.atom)
        return None if argument is None else Step(argument, labels)
    name = equation.primitive.name
    if _compat.call_name(equation) is not None:
        inner = node.scope.result_of(equation)
        return None if inner is None else Step(inner, labels)
    if name == "select_n" and (which := node.operand(0).constant) is not None:
        return Step(node.operand(1 + int(which)), labels)
    if name == "broadcast_in_dim":
        return Step(node.operand(0), axes.of_broadcast(equation, labels))
    if name == "transpose":
        return Step(node.operand(0), axes.of_transpose(equation, labels))
    if name in _SAME or (name == "convert_element_type" and _keeps_values(node, rounding_to)):
        return Step(node.operand(0), labels)
    if (name == "reshape" and equation.params["dimensions"] is None) or _takes_all(node):
        before = axes.fresh(node.operand(0).atom.aval.shape)
        if axes.Atoms().equate(before, labels):
            return Step(node.operand(0), before, labels)
    return None


def _takes_all(node: Node) -> bool:
    """Whether it only drops axes of size 1: by `squeeze`, or by taking their entry 0."""
    equation = node.equation
    assert equation is not None
    if equation.primitive is primitives.gather_p:
        shape = node.operand(0).atom.aval.shape
        is_whole = equation.params["slice_sizes"] == shape and node.operand(1).atom.aval.size == 1
        return is_whole and node.operand(1).constant == 0
    return equation.primitive is primitives.squeeze_p


def _keeps_values(cast: Node, rounding_to: np.dtype | None) -> bool:
    old, new = cast.operand(0).atom.aval.dtype, cast.atom.aval.dtype
    if jnp.issubdtype(old, jnp.integer) and jnp.issubdtype(new, jnp.integer):
        return new in (old, np.int32, np.int64)  # As for an index. The operand is cast again.
    if not (jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.floating)):
        return old == new
    before, after = jnp.finfo(old), jnp.finfo(new)
    is_wider = after.nexp >= before.nexp and after.nmant >= before.nmant
    return is_wider or (rounding_to is not None and new == rounding_to)
