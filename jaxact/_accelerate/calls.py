"""Opens jitted calls, so that an operator is found even if it is spread over several.

Differentiation splits a call in two. Its forward half also returns what its backward half needs, so
neither half could be recognised by itself.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, primitives
from jax.stages import Wrapped

from jaxact import _compat
from jaxact._accelerate.context import Context
from jaxact._accelerate.stand_in import StandIn

# A longer call is a layer, and no part of an operator. It is marked once for all its uses.
_MOST_EQUATIONS = 40
_JAX, _JAXACT = Path(jax.__file__).parent, Path(_compat.__file__).parent


def is_jaxacts(equation: JaxprEqn) -> bool:
    return _compat.call_name(equation) is not None and _compat.calls_into(equation, _JAXACT)


def opened(
    equations: Iterable[JaxprEqn], context: Context, constants: dict[int, Var] | None = None
) -> list[JaxprEqn]:
    flat, constants = list[JaxprEqn](), {} if constants is None else constants
    for equation in equations:
        body = _compat.call_body(equation) if equation.primitive is primitives.jit_p else None
        if body is not None and _may_open(equation, body, context):
            flat += opened(equations_of(equation, body, constants), context, constants)
        else:
            flat.append(equation)
    return flat


def _may_open(call: JaxprEqn, body: ClosedJaxpr, context: Context) -> bool:
    if len(body.eqns) > _MOST_EQUATIONS and context.at(call).order == 0:
        return False
    return not (call.effects or _compat.may_donate(call) or is_jaxacts(call))


_constants: weakref.WeakKeyDictionary[ClosedJaxpr, Wrapped] = weakref.WeakKeyDictionary()


def _constants_of(body: ClosedJaxpr) -> Wrapped:
    """Within a `jit` they stay out of the enclosing jaxpr, which may allow no constants."""
    values = list(body.consts)
    return _constants.setdefault(body, jax.jit(lambda: values))


def equations_of(
    call: JaxprEqn, body: ClosedJaxpr, constants: dict[int, Var]
) -> Iterator[JaxprEqn]:
    """A call's equations on the caller's variables, and on new ones for all between.

    `constants` has a variable for the `id` of each that a call has held so far.
    """
    jaxpr, is_jaxs = _compat.open_jaxpr(body), _compat.calls_into(call, _JAX)
    names: dict[Var, Any] = dict(zip(jaxpr.invars, call.invars, strict=True))
    copying = call.replace(primitive=primitives.copy_p, params={})
    # A scalar argument of the wrapped function is a literal. As an activation's, it is not folded.
    if is_jaxs and len(call.invars) == 1 and isinstance(call.invars[0], Literal):
        names[jaxpr.invars[0]] = Var(jaxpr.invars[0].aval)
        yield copying.replace(outvars=[names[jaxpr.invars[0]]])
    if body.consts:
        own = [Var(variable.aval) for variable in jaxpr.constvars]
        yield StandIn(call, _constants_of(body)).equation([], own)
        for variable, value, new in zip(jaxpr.constvars, body.consts, own, strict=True):
            names[variable] = constants.setdefault(id(value), new)
    results = list(zip(jaxpr.outvars, call.outvars, strict=True))
    for atom, result in results:
        if isinstance(atom, Var):
            names.setdefault(atom, result)

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [x if isinstance(x, Literal) else names.setdefault(x, Var(x.aval)) for x in atoms]

    for equation in jaxpr.eqns:
        # The trace of one of JAX's functions is cached, with the source of its first caller.
        yield equation.replace(
            invars=renamed(equation.invars),
            outvars=renamed(equation.outvars),
            source_info=_compat.source_within(call, equation, is_at_call=is_jaxs),
        )
    for atom, result in results:
        if renamed([atom])[0] is not result:  # It is an operand, a literal, or another result too.
            yield copying.replace(invars=renamed([atom]), outvars=[result])
