"""Patterns: plain functions that spell a formula out for one row, and are compared with the graph.

Both are in the normal form of terms.py. Sums and products match in any order and grouping, and a
constant may differ by its rounding. The labels of the axes are solved once all arithmetic agrees.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive

from jaxact import _compat
from jaxact._accelerate import axes, calls
from jaxact._accelerate.axes import Labels
from jaxact._accelerate.context import Context
from jaxact._accelerate.graph import Graph, kind_of
from jaxact._accelerate.terms import PRODUCT, SUM, Term, flattened, is_close

_EITHER, _SHARED, _NAMED = Primitive("either"), Primitive("shared"), Primitive("named")
_EITHER.def_abstract_eval(lambda first, *_: first)
_SHARED.def_abstract_eval(lambda x, **_: x)
_NAMED.def_abstract_eval(lambda x, *_, name, shape: x.update(shape=shape))

_COMMUTATIVE = ("max", "min")
# No formula has more additions or multiplications in a row.
_LONGEST_RUN = 5


def either(*spellings: Array) -> Array:
    """Matches what any of them matches. They are tried in order."""
    return _EITHER.bind(*spellings)


def shared(name: str, x: Array) -> Array:
    """Marks a step that the program may read elsewhere too, if the swap can give it."""
    return _SHARED.bind(x, name=name)


def named(name: str, shape: tuple[int, ...], *operands: Array) -> Array:
    """Matches an operator that the first round has found, along its first operand's axis."""
    return _NAMED.bind(*operands, name=name, shape=shape)


class _Node(NamedTuple):
    """A pattern's expression."""

    kind: Hashable
    operands: tuple["_Node", ...] = ()
    value: Any = None  # A name, the constant of a sum or a product, or a call with a rule.
    weights: tuple[float, ...] = ()
    axis: int | None = None  # The size of the one that it reduces.


class Pattern:
    """Axes that play the same part have the same size in the arguments' types, and no others.

    An argument's type is a shape, for the program's float type, or a `ShapeDtypeStruct`.
    """

    def __init__(self, function: Callable[..., Array], **types: Any) -> None:
        self._function = function
        self._types = {name: types.get(name, ()) for name in inspect.signature(function).parameters}
        self.expression = functools.cache(self._expression)

    def kinds(self, dtype: np.dtype) -> set[Hashable]:
        """The primitives in it, other than those of sums and products."""
        nodes = [self.expression(dtype)]
        for node in nodes:
            nodes.extend(node.operands)
        return {node.kind[0] if isinstance(node.kind, tuple) else node.kind for node in nodes}

    def _expression(self, dtype: np.dtype) -> _Node:
        types = [
            jax.ShapeDtypeStruct(x, dtype) if isinstance(x, tuple) else x
            for x in self._types.values()
        ]
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return _expression_of(self._function, types, list(self._types))


def _expression_of(fn: Callable[..., Array], types: Sequence[Any], names: Sequence[Any]) -> _Node:
    jaxpr = _compat.open_jaxpr(jax.make_jaxpr(fn)(*types))
    graph = Graph(calls.opened(jaxpr.eqns, Context()), jaxpr.outvars, Context())
    result: Any = jaxpr.outvars[0]
    term = Term(graph, result, axes.fresh(result.aval.shape), result.aval.dtype)
    return _node(term, dict(zip(jaxpr.invars, names, strict=True)))


def _node(term: Term, names: Mapping[Any, Any]) -> _Node:
    if term.constant is not None:
        return _Node("constant", value=term.constant)
    term = term.origin()
    if (equation := term.equation) is None or (operation := term.operation()) is None:
        return _Node("argument", value=names.get(term.atom))
    for kind in (PRODUCT, SUM) if not term.is_mean else ():
        if term.parts(kind):
            parts = list(flattened(term, kind, lambda part: not part.is_mean))
            constant = float(kind == PRODUCT)
            for part, weight in parts:
                if part.constant is not None:
                    constant = _combined(kind, constant, part.constant, weight)
            weighted = [(_node(x, names), weight) for x, weight in parts if x.constant is None]
            return _Node(
                kind, tuple(x for x, _ in weighted), constant, tuple(w for _, w in weighted)
            )
    operands = tuple(_node(x, names) for x in operation.operands)
    value = equation if _compat.is_custom_jvp(equation) else equation.params.get("name")
    if equation.primitive is _NAMED:
        return _Node("named", operands, value, axis=_compat.operand_avals(equation)[0].size)
    axis = None if operation.reduced is None else axes.size_of(operation.reduced)
    return _Node(operation.kind, operands, value, axis=axis)


def _combined(kind: str, constant: float, value: float, weight: float) -> float:
    with np.errstate(all="ignore"):
        return float(
            constant + weight * value if kind == SUM else constant * np.power(value, weight)
        )


class Found(NamedTuple):
    """What a comparison has found so far. It is never changed, so that a choice can be undone."""

    stops: list[tuple[int, JaxprEqn]]  # Shared by all choices: their progress, and what ended it.
    uses: Mapping[str, tuple[Term, ...]] = {}
    steps: frozenset[str] = frozenset()  # The names among those that are no operands.
    reductions: tuple[tuple[int, Labels], ...] = ()
    progress: int = 0

    @classmethod
    def nothing(cls) -> "Found":
        return cls([])

    @property
    def stop(self) -> JaxprEqn | None:
        """Where the comparison that got furthest failed."""
        # A sum that is not what was wanted has been opened, and one of its terms is to blame.
        ranked = [((n, kind_of(e) not in ("add", "sub")), e) for n, e in self.stops]
        return max(ranked, key=lambda stop: stop[0])[1] if ranked else None

    def like(self, pattern: Pattern, term: Term) -> "Found | None":
        """With the term's uses of the pattern's arguments, if it has that formula."""
        dtype = term.origin().atom.aval.dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            return None
        return next(_compare(pattern.expression(dtype), term, self), None)

    def binding(self, name: str, term: Term, *, is_step: bool = False) -> "Found | None":
        """With a use of an operand, unless an earlier use of that name is of another value."""
        earlier = self.uses.get(name, ())
        if earlier and not _is_same(earlier[0], term):
            return None
        uses = {**self.uses, name: (*earlier, term)}
        return self._replace(uses=uses, steps=self.steps | {name} if is_step else self.steps)

    def adding(self, terms: Mapping[str, Term], *, is_step: bool = False) -> "Found":
        """With the first uses of some names."""
        uses = {**self.uses, **{name: (term,) for name, term in terms.items()}}
        return self._replace(uses=uses, steps=self.steps.union(terms if is_step else ()))

    def reducing(self, axis: int | None, labels: Labels | None) -> "Found":
        more = () if axis is None or labels is None else ((axis, labels),)
        return self._replace(reductions=self.reductions + more, progress=self.progress + 1)


def _is_same(a: Term, b: Term) -> bool:
    a, b = (term.moves(may_round=False)[-1] for term in (a, b))
    return a.atom is b.atom or (a.constant is not None and a.constant == b.constant)


def _compare(wanted: _Node, term: Term, found: Found) -> Iterator[Found]:
    """Each way in which the term is the pattern's expression."""
    kind = wanted.kind
    if kind == "constant":
        if is_close(term.constant, wanted.value, term.atom.aval.dtype):
            yield found
    elif kind == "either":
        for spelling in wanted.operands:
            yield from _compare(spelling, term, found)
    elif kind in ("argument", "shared"):
        if (bound := found.binding(wanted.value, term, is_step=kind == "shared")) is not None:
            yield from _compare_all(wanted.operands, [term], bound)
    elif kind in (SUM, PRODUCT):
        collection = _Collection(
            wanted, term.origin().atom.aval.dtype, wanted.weights, kind == PRODUCT
        )
        yield from _collect(collection, [(term, 1)], found)
    else:
        yield from _compare_operation(wanted, term, found)


def _compare_operation(wanted: _Node, term: Term, found: Found) -> Iterator[Found]:
    origin, is_named = term.origin(), wanted.kind == "named"
    operation = term.named() if is_named else origin.operation()
    if (
        operation is None
        or operation.kind != (wanted.value if is_named else wanted.kind)
        or len(operation.operands) != len(wanted.operands)
    ):
        if origin.equation is not None:
            found.stops.append((found.progress, origin.equation))
        return
    found, operands = found.reducing(wanted.axis, operation.reduced), operation.operands
    for order in (operands, operands[::-1]) if wanted.kind in _COMMUTATIVE else (operands,):
        for whole in _compare_all(wanted.operands, order, found):
            if not isinstance(wanted.value, JaxprEqn) or _has_same_rule(wanted.value, origin):
                yield whole


def _compare_all(wanted: Sequence[_Node], terms: Sequence[Term], found: Found) -> Iterator[Found]:
    if not wanted:
        yield found
        return
    for first in _compare(wanted[0], terms[0], found):
        yield from _compare_all(wanted[1:], terms[1:], first)


class _Collection(NamedTuple):
    """A sum or a product of a pattern, while the program's parts are matched with its own."""

    wanted: _Node
    dtype: np.dtype
    missing: tuple[float, ...]  # Of each part's weight.
    constant: float
    opened: int = 0


def _collect(
    collection: _Collection, waiting: Sequence[tuple[Term, float]], found: Found
) -> Iterator[Found]:
    """Each term is a constant, or one of the pattern's parts, or is made of parts itself."""
    wanted, dtype, missing, constant, opened = collection
    if not waiting:
        if not any(missing) and is_close(constant, wanted.value, dtype):
            yield found
        return
    (term, weight), *rest = waiting
    if term.constant is not None:
        constant = _combined(str(wanted.kind), constant, term.constant, weight)
        yield from _collect(collection._replace(constant=constant), rest, found)
    for i, part in enumerate(wanted.operands):
        if missing[i] and 0 < weight / missing[i] <= 1:
            less = (*missing[:i], missing[i] - weight, *missing[i + 1 :])
            for more in _compare(part, term, found):
                yield from _collect(collection._replace(missing=less), rest, more)
    # The root of a square is not its base.
    may_open = term.constant is None and opened < _LONGEST_RUN and weight % 1 == 0
    if may_open and (parts := term.origin().parts(str(wanted.kind))):
        inner = [(part, own * weight) for part, own in parts]
        yield from _collect(collection._replace(opened=opened + 1), [*inner, *rest], found)


def _has_same_rule(call: JaxprEqn, term: Term) -> bool:
    """A function's source does not tell its derivative rule, which a user may have replaced."""
    assert term.equation is not None
    try:
        return _tangent(term.equation) == _tangent(call)
    except Exception:  # Only a user's own rule is new here, and it may raise anything.
        return False


_tangents: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def _tangent(call: JaxprEqn) -> object:
    """The expression of its derivative by its first operand."""

    def tangent(dx: Array, x: Array, *others: Array) -> Array:
        return jax.jvp(lambda x: _compat.bind_again(call, [x, *others])[0], (x,), (dx,))[1]

    def without_calls(node: _Node) -> object:
        value = None if isinstance(node.value, JaxprEqn) else repr(node.value)
        return node.kind, value, node.weights, tuple(map(without_calls, node.operands))

    if (body := next(_compat.inner_jaxprs(call))) not in _tangents:
        avals = _compat.operand_avals(call)
        expression = _expression_of(tangent, [avals[0], *avals], range(1 + len(avals)))
        _tangents[body] = without_calls(expression)
    return _tangents[body]
