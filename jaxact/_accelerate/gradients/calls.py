"""Opens the jitted calls that differentiation has split in two.

Such a call's forward half also returns what its backward half needs, so neither half can be
recognised by itself.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, primitives
from jax.stages import Wrapped

from jaxact import _compat
from jaxact._accelerate import activations
from jaxact._accelerate.context import Context
from jaxact._accelerate.stand_in import StandIn


def opened(equations: Iterable[JaxprEqn], context: Context) -> list[JaxprEqn]:
    return list(_opened(equations, context, {}))


def _opened(
    equations: Iterable[JaxprEqn], context: Context, constants: dict[int, Var]
) -> Iterator[JaxprEqn]:
    """`constants` has a variable for the `id` of each that a call has held so far."""
    for equation in equations:
        body = _compat.call_body(equation) if equation.primitive is primitives.jit_p else None
        if body is None or equation.effects or context.at(equation).order == 0:
            yield equation
            continue
        results: list[Var | None] = list(equation.outvars)
        if activations.is_jax_nn(equation):  # Its value stays a call, which is how it is known.
            yield _first_result(equation, body)
            results[0] = None
        yield from _opened(_equations_of(equation, body, results, constants), context, constants)


def _first_result(call: JaxprEqn, body: ClosedJaxpr) -> JaxprEqn:
    def first(*operands: Array) -> Array:
        return jax.core.eval_jaxpr(_compat.open_jaxpr(body), body.consts, *operands)[0]

    first.__name__ = call.params["name"]
    (narrow,) = jax.make_jaxpr(jax.jit(first))(*_compat.operand_avals(call)).eqns
    return call.replace(outvars=call.outvars[:1], params=narrow.params)


_constants: weakref.WeakKeyDictionary[ClosedJaxpr, Wrapped] = weakref.WeakKeyDictionary()


def _constants_of(body: ClosedJaxpr) -> Wrapped:
    """Within a `jit` they stay out of the enclosing jaxpr, which may allow no constants."""
    values = list(body.consts)
    return _constants.setdefault(body, jax.jit(lambda: values))


def _equations_of(
    call: JaxprEqn, body: ClosedJaxpr, results: list[Var | None], constants: dict[int, Var]
) -> Iterator[JaxprEqn]:
    """A call's equations on the caller's variables, and on new ones for all between."""
    jaxpr = _compat.open_jaxpr(body)
    names: dict[Var, Any] = dict(zip(jaxpr.invars, call.invars, strict=True))
    if body.consts:
        own = [Var(variable.aval) for variable in jaxpr.constvars]
        yield StandIn(call, _constants_of(body)).equation([], own)
        for variable, value, new in zip(jaxpr.constvars, body.consts, own, strict=True):
            names[variable] = constants.setdefault(id(value), new)
    wanted = [(atom, y) for atom, y in zip(jaxpr.outvars, results, strict=True) if y is not None]
    for atom, result in wanted:
        if isinstance(atom, Var):
            names.setdefault(atom, result)

    def renamed(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else names.setdefault(atom, Var(atom.aval))

    for equation in jaxpr.eqns:
        yield _compat.in_scopes_of(call, equation).replace(
            invars=list(map(renamed, equation.invars)),
            outvars=list(map(renamed, equation.outvars)),
        )
    for atom, result in wanted:
        if renamed(atom) is not result:  # It is an operand, a literal, or another result too.
            yield call.replace(
                primitive=primitives.copy_p, invars=[renamed(atom)], outvars=[result], params={}
            )
