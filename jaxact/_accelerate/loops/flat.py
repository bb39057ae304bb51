"""Opens all the calls in a step, for a loop that will not be differentiated any more."""

from collections.abc import Iterable, Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from jaxact import _compat
from jaxact._accelerate import calls
from jaxact._accelerate.loops.body import Loop
from jaxact._accelerate.loops.rows import NoKernel
from jaxact.lowering._core.setting import chosen_at
from jaxact.primitives._linear.operators import dense

_PRODUCTS = {one.primitive: one for one in (dense.forward, dense.data_gradient)}


def flattened(loop: Loop) -> Loop:
    """Its dense layers are JAX's products again."""
    return loop.replacing({id(e): list(_opened([e], loop)) for e in loop.equations})


def _opened(equations: Iterable[JaxprEqn], loop: Loop) -> Iterator[JaxprEqn]:
    for equation in equations:
        params = dict(equation.params)
        setting = params.pop("setting", None)
        if {chosen_at(equation), getattr(setting, "implementation", None)} - {None, "auto"}:
            raise NoKernel("a part of a step asks for another implementation")
        if operator := _PRODUCTS.get(equation.primitive):
            vmaps = params.pop("vmaps")
            formula = operator.computation(operator.candidates[-1], setting, vmaps, params)
            inner = loop.spliced(formula, equation.invars, equation.outvars, equation)
            yield from _opened(inner, loop)
        elif (body := _body(equation)) is not None:
            yield from _opened(calls.equations_of(equation, body, {}), loop)
        else:
            yield equation


def _body(call: JaxprEqn) -> ClosedJaxpr | None:
    if call.primitive is primitives.remat_p:
        return ClosedJaxpr(call.params["jaxpr"], ())
    if call.primitive is primitives.closed_call_p:
        return call.params["call_jaxpr"]
    return _compat.call_body(call)
