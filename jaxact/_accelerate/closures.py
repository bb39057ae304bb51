"""Serves the derivative rules that close over values of the wrapped function.

JAX runs a `custom_jvp` or `custom_vjp` rule only once the function has been traced, when what the
rule closes over is a tracer of a finished trace. So such a rule is traced in turn, which makes
those tracers its constants, and is then evaluated with the values that they stood for.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import AbstractValue, Trace, Tracer
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import ad

from jaxact import _compat
from jaxact._accelerate.stand_in import StandIn
from jaxact.primitives._core.derivatives import along

_NOT_SEARCHED = (type, ModuleType, FrameType, Trace, JaxprEqn, AbstractValue)


class Closures:
    """The values that rules need of one trace, as its jaxpr is evaluated."""

    def __init__(self, trace: object) -> None:
        self._trace = trace
        self._tracers: list[Tracer] = []  # All that the rules can reach.
        self._needy: set[int] = set()  # The `id`s of such calls' parameters, which copies share.
        self._values: dict[Var, Array] = {}

    def recording(self, jaxpr: Jaxpr) -> Jaxpr:
        """`jaxpr`, with a stand-in that records each such value; the same object if there is none.

        Those stand-ins give further results of the jaxpr, so that they do not count as dead.
        """
        wanted = set[Var]()
        for call in _calls_with_rules(jaxpr):
            if atoms := self._captured_by(call):
                wanted.update(atom for atom in atoms if isinstance(atom, Var))
                self._needy.add(id(call.params))
        if not self._needy:
            return jaxpr
        equations, results = list[JaxprEqn](), list(jaxpr.outvars)

        def record(variables: Sequence[Var], place: JaxprEqn) -> None:
            for variable in filter(wanted.__contains__, variables):
                results.append(result := Var(variable.aval))
                stand_in = StandIn(place, partial(self._record, variable))
                equations.append(stand_in.equation([variable], [result]))

        record(jaxpr.constvars, jaxpr.eqns[0])
        for equation in jaxpr.eqns:
            equations.append(equation)
            record(equation.outvars, equation)
        return jaxpr.replace(eqns=equations, outvars=results)

    def serve(self, equation: JaxprEqn) -> JaxprEqn | None:
        """A stand-in for the equation, if it has a rule that needs such values."""
        return self._stand_in(equation) if id(equation.params) in self._needy else None

    def _record(self, variable: Var, value: Array) -> list[Array]:
        self._values[variable] = value
        return [value]

    def _captured_by(self, call: JaxprEqn) -> list[object]:
        """What the call's first derivatives read besides its operands."""
        reached = list(_tracers_held_by(call.params))
        if not any(_compat.is_of_trace(x, self._trace) for x in reached):
            return []
        self._tracers += reached
        avals = _compat.operand_avals(call)
        first = call.params.get("num_consts", 0)
        moving = [i for i, x in enumerate(avals) if i >= first and _is_inexact(x)]

        def differentiate(*operands: Array) -> object:
            fn, point = _function_of(call, operands, moving)
            if _compat.is_custom_jvp(call):
                return jax.jvp(fn, point, point)
            results, pullback = jax.vjp(fn, *point)
            zeros = [ad.zeros_like_aval(jax.typeof(y).to_ct_aval()) for y in results]
            return results, pullback(zeros)

        # If a rule raises, it is served all the same, and raises again if it is ever needed.
        constants: Sequence[Any] = reached
        with contextlib.suppress(Exception), _compat.revived(reached):
            constants = jax.make_jaxpr(differentiate)(*avals).consts
        return [_compat.inside_tracer(x) for x in constants if _compat.is_of_trace(x, self._trace)]

    def _stand_in(self, call: JaxprEqn) -> JaxprEqn:
        wrap = self._with_jvp if _compat.is_custom_jvp(call) else self._with_vjp
        return StandIn(call, wrap(call)).equation(call.invars, call.outvars)

    def _with_jvp(self, call: JaxprEqn) -> Callable[..., list[Array]]:
        def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
            moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            fn, point = _function_of(call, primals, moving)
            return self._run(lambda: jax.jvp(fn, point, [tangents[i] for i in moving]))

        wrapped = jax.custom_jvp(lambda *operands: _compat.bind_again(call, operands))
        wrapped.defjvp(rule, symbolic_zeros=True)
        return wrapped

    def _with_vjp(self, call: JaxprEqn) -> Callable[..., list[Array]]:
        def forward(*primals: Any) -> Any:
            moving = [i for i, primal in enumerate(primals) if primal.perturbed]
            fn, point = _function_of(call, custom_vjp_primal_tree_values(primals), moving)
            results, pullback = self._run(lambda: jax.vjp(fn, *point))
            return results, (pullback, dict.fromkeys(moving))

        def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Array | None, ...]:
            pullback, moving = saved
            given = [
                ad.zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents
            ]
            gradients = dict(zip(moving, self._run(lambda: pullback(given)), strict=True))
            return tuple(map(gradients.get, range(len(call.invars))))

        wrapped = jax.custom_vjp(lambda *operands: _compat.bind_again(call, operands))
        wrapped.defvjp(forward, backward, symbolic_zeros=True)
        return wrapped

    def _run(self, thunk: Callable[[], Any]) -> Any:
        """`thunk()`, with values for the tracers that it reads."""
        closed: ClosedJaxpr
        with _compat.revived(self._tracers):
            closed, types = jax.make_jaxpr(thunk, return_shape=True)()
        # A rule often calls its own function, whose rule a higher derivative then runs.
        equations = [self._stand_in(e) if _has_rule(e) else e for e in closed.eqns]
        jaxpr = _compat.open_jaxpr(closed).replace(eqns=equations)
        results = jax.core.eval_jaxpr(jaxpr, list(map(self._value_of, closed.consts)))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def _value_of(self, constant: Any) -> Any:
        if not _compat.is_of_trace(constant, self._trace):
            return constant
        atom: Any = _compat.inside_tracer(constant)
        return atom.val if isinstance(atom, Literal) else self._values.get(atom, constant)


def _tracers_held_by(root: object) -> Iterator[Tracer]:
    """Those in the closures and containers that it refers to, at any depth."""
    waiting, seen = [root], set[int]()
    while waiting:
        if id(item := waiting.pop()) in seen or isinstance(item, _NOT_SEARCHED):
            continue
        seen.add(id(item))
        if isinstance(item, Tracer):
            yield item
            waiting.append(_compat.inside_tracer(item))
        elif isinstance(item, FunctionType):  # Its globals would lead everywhere.
            waiting += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            waiting += gc.get_referents(item)


def _has_rule(equation: JaxprEqn) -> bool:
    return _compat.is_custom_jvp(equation) or _compat.is_custom_vjp(equation)


def _calls_with_rules(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if _has_rule(equation):
            yield equation
        else:
            for body in _compat.inner_jaxprs(equation):
                yield from _calls_with_rules(body)


def _is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def _function_of(
    call: JaxprEqn, operands: Sequence[Array], moving: Sequence[int]
) -> tuple[Callable[..., list[Array]], list[Array]]:
    """The call as a function of some of its operands, and those."""
    fn = along(lambda *arrays: _compat.bind_again(call, arrays), operands, moving)
    return fn, [operands[i] for i in moving]
