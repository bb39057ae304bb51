"""Swaps an operation together with its backward pass, for one `jax.vjp` of jaxact's operator."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from jaxact._accelerate.context import KEEPS_JAX_RULE, Context
from jaxact._accelerate.gradients import calls
from jaxact._accelerate.gradients.search import Backward, Program
from jaxact._accelerate.graph import Forward, Graph, in_order
from jaxact._accelerate.stand_in import StandIn
from jaxact.primitives._core.avals import conform
from jaxact.primitives._core.derivatives import along


class _Placed(NamedTuple):
    stand_in: JaxprEqn
    after: JaxprEqn


def with_stand_ins(
    jaxpr: Jaxpr,
    context: Context,
    forwards: Callable[[Sequence[JaxprEqn], Graph], Iterable[Forward]],
) -> Sequence[JaxprEqn]:
    """The equations, with stand-ins for both passes of each swap whose gradient is found."""
    places = list(map(context.at, jaxpr.eqns))
    if not any(place.is_backward or (context.report and place.order) for place in places):
        return jaxpr.eqns
    equations = calls.opened(jaxpr.eqns, context)
    graph = Graph(equations, jaxpr.outvars, context)
    program, covered = Program(equations, graph), set[int]()
    stand_ins: list[_Placed] = []
    missed: list[Forward] = []
    for forward in forwards(equations, graph):
        place = context.at(forward.stand_in)
        # The body of a `checkpoint` is one backward pass that holds the forward pass too.
        is_forward = place.order > 0 and place.is_backward == context.is_backward
        if not is_forward or not covered.isdisjoint(map(id, forward.equations)):
            continue
        if backwards := program.claim_backwards(forward):
            covered.update(map(id, forward.equations))
            stand_ins += _both_passes(forward, backwards, graph)
            if place.order > 1:
                _report(forward, graph)
        elif forward.name is not None:
            missed.append(forward)
    for forward in missed:
        if covered.isdisjoint(map(id, forward.equations)):
            covered.update(map(id, forward.equations))
            _report(forward, graph)
    return _replaced(equations, stand_ins) if stand_ins else jaxpr.eqns


def _report(forward: Forward, graph: Graph) -> None:
    last = graph.producers[forward.stand_in.outvars[0]]
    graph.context.leave(last, KEEPS_JAX_RULE, forward.name)


class _Carrier(np.ndarray):
    """Takes a pullback from one stand-in to another, as a value that a variable may have."""

    pullback: Callable[[Array], Sequence[Array]]


def _both_passes(forward: Forward, backwards: Sequence[Backward], graph: Graph) -> list[_Placed]:
    swap, moving = forward.stand_in, list(backwards[0].gradients)
    result: Any = swap.outvars[0]

    def split(*operands: Array) -> tuple[Array, Sequence[Array]]:
        y, *others = swap.primitive.bind(*operands)
        return y, others

    def run_forward(*operands: Array) -> list[Any]:
        carrier = np.zeros((), bool).view(_Carrier)
        fn, point = along(split, operands, moving), [operands[i] for i in moving]
        y, carrier.pullback, others = jax.vjp(fn, *point, has_aux=True)
        return [y, *others, carrier]

    def run_backward(carrier: _Carrier, cotangent: Array) -> Sequence[Array]:
        return carrier.pullback(conform(cotangent, result.aval.to_ct_aval()))

    carrier = Var(ShapedArray((), np.dtype(bool)))
    value = StandIn(swap, run_forward).equation(swap.invars, [*swap.outvars, carrier])
    stand_ins = [_Placed(value, graph.producers[result])]
    for cotangent, gradients in backwards:
        places = [graph.producers[gradient.variable] for gradient in gradients.values()]
        own = [Var(gradient.variable.aval) for gradient in gradients.values()]
        first = min(places, key=graph.position)
        backward = StandIn(first, run_backward).equation([carrier, cotangent], own)
        stand_ins.append(_Placed(backward, first))
        for place, term, (variable, others) in zip(places, own, gradients.values(), strict=True):
            total = StandIn(place, partial(_total, variable.aval))
            stand_ins.append(_Placed(total.equation([*others, term], [variable]), place))
    return stand_ins


def _total(aval: Any, *terms: Array) -> list[Array]:
    total = terms[0]
    for term in terms[1:]:
        total = primitives.add_jaxvals_p.bind(total, term)
    return [conform(total, aval)]


def _replaced(equations: Sequence[JaxprEqn], stand_ins: Sequence[_Placed]) -> list[JaxprEqn]:
    """The equations and the stand-ins, which take over some of their results."""
    given = {variable for stand_in, _ in stand_ins for variable in stand_in.outvars}
    after: dict[int, list[JaxprEqn]] = {}
    for stand_in, place in stand_ins:
        after.setdefault(id(place), []).append(stand_in)
    merged: list[JaxprEqn] = []
    for equation in equations:
        results = [Var(y.aval) if y in given else y for y in equation.outvars]
        merged += [equation.replace(outvars=results), *after.get(id(equation), [])]
    return in_order(merged)
