"""Serves the derivative rules that close over values of the wrapped function.

JAX runs a `custom_jvp` or `custom_vjp` rule only once the function has been traced, when what the
rule closes over is a tracer of a finished trace. So such a rule is traced in turn, which makes
those tracers its constants, and is then evaluated with the values that they stood for.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import ad

from jaxact import _compat
from jaxact._accelerate.stand_in import StandIn
from jaxact.primitives._core.derivatives import along


class Closures:
    """The values that rules need of one trace, as its jaxpr is evaluated."""

    def __init__(self, trace: object) -> None:
        self._trace, self._values = trace, dict[Var, Array]()

    def serving(self, jaxpr: Jaxpr) -> Jaxpr:
        """`jaxpr` with stand-ins for the calls whose rules need any. It has further results."""
        captured = {id(e): self._captured_by(e) for e in jaxpr.eqns if _has_rule(e)}
        wanted = {atom for atoms in captured.values() for atom in atoms if isinstance(atom, Var)}
        equations, receipts = list[JaxprEqn](), list[Var]()

        def keep(variables: Sequence[Var], place: JaxprEqn) -> None:
            for variable in filter(wanted.__contains__, variables):
                receipts.append(receipt := Var(variable.aval))
                stand_in = StandIn(place, partial(self._keep, variable))
                equations.append(stand_in.equation([variable], [receipt]))

        if not any(captured.values()):
            return jaxpr
        keep(jaxpr.constvars, jaxpr.eqns[0])
        for equation in jaxpr.eqns:
            equations.append(self._stand_in(equation) if captured.get(id(equation)) else equation)
            keep(equation.outvars, equation)
        return jaxpr.replace(eqns=equations, outvars=[*jaxpr.outvars, *receipts])

    def _keep(self, variable: Var, value: Array) -> list[Array]:
        self._values[variable] = value
        return [value]

    def _captured_by(self, call: JaxprEqn) -> list[Var | Literal]:
        """What the call's first derivatives read besides its operands."""
        avals = _compat.operand_avals(call)
        first = call.params.get("num_consts", 0)
        moving = [i for i, x in enumerate(avals) if i >= first and _is_inexact(x)]

        def differentiate(*operands: Array) -> object:
            fn, point = _function_of(call, operands, moving)
            if _compat.is_custom_jvp(call):
                return jax.jvp(fn, point, point)
            results, pullback = jax.vjp(fn, *point)
            return results, pullback(
                [ad.zeros_like_aval(jax.typeof(y).to_ct_aval()) for y in results]
            )

        # A rule may raise anything, which matters only if the user does ask for its derivative.
        with contextlib.suppress(Exception), _compat.revived(self._trace):
            constants = jax.make_jaxpr(differentiate)(*avals).consts
            atoms = (_compat.atom_of(x, self._trace) for x in constants)
            return [atom for atom in atoms if atom is not None]
        return []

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
        with _compat.revived(self._trace):
            closed, types = jax.make_jaxpr(thunk, return_shape=True)()
        # A rule often calls its own function, whose rule a higher derivative then runs.
        equations = [self._stand_in(e) if _has_rule(e) else e for e in closed.eqns]
        jaxpr = _compat.open_jaxpr(closed).replace(eqns=equations)
        results = jax.core.eval_jaxpr(jaxpr, list(map(self._value_of, closed.consts)))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def _value_of(self, constant: Any) -> Any:
        atom = _compat.atom_of(constant, self._trace)
        if isinstance(atom, Literal):
            return atom.val
        return constant if atom is None else self._values.get(atom, constant)


def _has_rule(equation: JaxprEqn) -> bool:
    return _compat.is_custom_jvp(equation) or _compat.is_custom_vjp(equation)


def _is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def _function_of(
    call: JaxprEqn, operands: Sequence[Array], moving: Sequence[int]
) -> tuple[Callable[..., list[Array]], list[Array]]:
    """The call as a function of some of its operands, and those."""
    fn = along(lambda *arrays: _compat.bind_again(call, arrays), operands, moving)
    return fn, [operands[i] for i in moving]
