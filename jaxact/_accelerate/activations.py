"""Recognises `jax.nn`'s activations in a jaxpr.

A call's name only says which activation to compare it with. It is swapped if it computes the same
expression as the installed `jax.nn` function, and has the same derivative rule.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, primitives

from jaxact import _compat, primitives as jaxact_primitives
from jaxact._accelerate.context import Family, LeftToJax
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._activations.glu import glu
from jaxact.primitives._activations.registry import FOLLOWING, REPLACEMENTS
from jaxact.primitives._activations.sigmoid import sigmoid
from jaxact.primitives._activations.tanh import tanh
from jaxact.primitives._softmax.functions import log_softmax


class _Pair(NamedTuple):
    theirs: Callable[..., Array]
    ours: Callable[..., Array]
    # For a function with an `axis`: the primitive in its body, and the parameter, that reveal it.
    axis_from: tuple[str, str] | None = None


_WITH_AXIS = {
    "glu": _Pair(jax.nn.glu, glu, ("split", "axis")),
    "log_softmax": _Pair(jax.nn.log_softmax, log_softmax, ("reduce_max", "axes")),
}


_ELEMENTARY = {primitives.logistic_p: "sigmoid", primitives.tanh_p: "tanh"}


def _namesake(equation: JaxprEqn) -> Following | None:
    """The elementwise activation that replaces calls with this one's name."""
    name = _compat.call_name(equation) or ""
    return next((own for own in FOLLOWING.values() if own.declaration.replaces == name), None)


def _pair(equation: JaxprEqn) -> _Pair | None:
    name = _compat.call_name(equation) or ""
    if not name or _compat.calls_into(equation, jaxact_primitives.__file__):
        return None
    if name in REPLACEMENTS:
        return _Pair(getattr(jax.nn, name), REPLACEMENTS[name])
    return _WITH_AXIS.get(name)


def elementary(equation: JaxprEqn, x: Array) -> Array:
    """lax's `logistic` and `tanh`."""
    if equation.params["accuracy"] is not None:
        raise LeftToJax("the call asks the compiler for a given accuracy")
    return (tanh if equation.primitive is primitives.tanh_p else sigmoid)(x)


def family_of(equation: JaxprEqn) -> Family | None:
    """If it is one of lax's activations, or calls a function that is named like one of `jax.nn`."""
    if equation.primitive not in _ELEMENTARY and _pair(equation) is None:
        return None
    return "softmax" if _compat.call_name(equation) == "log_softmax" else "activation"


def is_jax_nn(equation: JaxprEqn) -> bool:
    """Whether its first result is that of the `jax.nn` function whose name it has."""
    return _replacement(equation) is not None


def may_follow(equation: JaxprEqn) -> bool:
    """Whether `following` is worth asking."""
    if equation.primitive in _ELEMENTARY:
        return equation.params["accuracy"] is None
    # A call that has been differentiated also gives what its backward pass needs.
    is_whole = len(equation.invars) == len(equation.outvars) == 1
    return is_whole and _namesake(equation) is not None


def following(equation: JaxprEqn) -> Following | None:
    """The equation's activation, in the form that another operator takes."""
    if equation.primitive in _ELEMENTARY:
        return FOLLOWING[_ELEMENTARY[equation.primitive]]
    theirs = getattr(jax.nn, _compat.call_name(equation) or "")
    return _namesake(equation) if _is_call_of(theirs, equation) else None


def named_call(equation: JaxprEqn, *operands: Array) -> Array:
    if (ours := _replacement(equation)) is None:
        raise LeftToJax("its body or its derivative rule is not that of jax.nn's function")
    try:
        return ours(*operands)
    except (
        ValueError
    ) as error:  # jax.nn takes values that jaxact refuses, such as celu's alpha of 0.
        raise LeftToJax(error) from None


def _replacement(equation: JaxprEqn) -> Callable[..., Array] | None:
    """jaxact's activation, if the call is `jax.nn`'s activation of the same name."""
    if (pair := _pair(equation)) is None or not equation.invars or not equation.outvars:
        return None
    theirs, ours, axis_from = pair
    if axis_from is not None:
        name, key = axis_from
        axes = [e.params[key] for e in _equations(equation) if e.primitive.name == name]
        if not axes:
            return None
        theirs, ours = partial(_along, theirs, axes[0]), partial(_along, ours, axes[0])
    return ours if _is_call_of(theirs, equation) else None


def _along(fn: Callable[..., Array], axis: int | Sequence[int], x: Array, *rest: Array) -> Array:
    return fn(x, axis, *rest)


def _equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation and all those nested in it."""
    yield equation
    for jaxpr in _compat.inner_jaxprs(equation):
        for inner in jaxpr.eqns:
            yield from _equations(inner)


def _is_call_of(fn: Callable[..., Array], equation: JaxprEqn) -> bool:
    x, *others = equation.invars
    avals = [x.aval, *(atom.aval for atom in others if not isinstance(atom, Literal))]

    def with_literals(x: Array, *variables: Array) -> list[object]:
        rest = iter(variables)
        return [x, *(atom.val if isinstance(atom, Literal) else next(rest) for atom in others)]

    def found(*variables: Array) -> Array:
        return _compat.bind_again(equation, with_literals(*variables))[0]

    def expected(*variables: Array) -> Array:
        return fn(*with_literals(*variables))

    try:
        wanted = _summary(expected, avals)
    except (TypeError, ValueError):  # A namesake may take other arguments.
        return False
    if _summary(found, avals) != wanted:
        return False
    if not any(map(_compat.is_custom_jvp, _equations(equation))):
        return True
    wanted = _summary(partial(_tangent, expected), avals)
    try:
        return _summary(partial(_tangent, found), avals) == wanted
    except Exception:  # Only a user's own rule is new here, and it may raise anything.
        return False


def _tangent(fn: Callable[..., Array], *operands: Array) -> tuple[Array, Array]:
    moving = {i: x for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.floating)}
    # No rule of jax.nn takes a sine, so it marks the tangents in the expression.
    directions = jax.tree.map(jax.lax.sin, moving)

    def along(moving: dict[int, Array]) -> Array:
        return fn(*(moving.get(i, x) for i, x in enumerate(operands)))

    return jax.jvp(along, (moving,), (directions,))


class _Term(NamedTuple):
    """An expression as a tree. `uniform` says that all its entries are equal."""

    expression: object
    uniform: bool


def _summary(fn: Callable[..., object], avals: Sequence[Any]) -> object:
    """What is equal for two functions just if they compute the same expression."""
    jaxpr = jax.make_jaxpr(fn)(*avals)
    types = [(aval.shape, aval.dtype) for aval in jaxpr.out_avals]
    inputs = [_Term(i, aval.size == 1) for i, aval in enumerate(avals)]
    return types, jaxpr.effects, _terms(jaxpr, inputs)


def _terms(body: ClosedJaxpr, inputs: Sequence[_Term]) -> list[_Term]:
    """The outputs in terms of the inputs, without the steps that `vmap` and `shard_map` add."""
    jaxpr = _compat.open_jaxpr(body)
    terms = {variable: _Term(object(), False) for variable in jaxpr.constvars}
    terms.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Term:
        if not isinstance(atom, Literal):
            return terms[atom]
        return _Term(object(), False) if jnp.ndim(atom.val) else _Term(str(atom.val), True)

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars])
        terms.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, operands: Sequence[_Term]) -> Sequence[_Term]:
    name, params = equation.primitive.name, equation.params
    if (body := _compat.call_body(equation)) is not None:
        results = _terms(body, operands)
        if equation.primitive is primitives.jit_p:
            return results
        return [_Term(("custom_jvp", result), result.uniform) for result in results]

    source: Any = equation.invars[0].aval if operands else None
    uniform = bool(operands) and all(operand.uniform for operand in operands)
    if (
        name in _compat.CASTS_TO_VARYING
        or (name in ("broadcast_in_dim", "reshard") and uniform)
        or (name == "convert_element_type" and params["new_dtype"] == source.dtype)
    ):
        return operands
    settings = {key: value for key, value in params.items() if key != "sharding"}
    return [_Term((name, i, settings, operands), uniform) for i in range(len(equation.outvars))]
