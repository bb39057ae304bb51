"""Walks a jaxpr and the jaxprs inside it, and marks what is swapped with stand-ins.

Calls with their own derivative rules, and kernels such as Pallas's, are deliberately not entered.
The one exception is the value of a quantised layer.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun, primitives
from jax.extend.source_info_util import new_source_info
from jax.stages import Wrapped

from jaxact import _compat
from jaxact._accelerate import calls, loops, stacks
from jaxact._accelerate.context import Context, Refusal, current_report
from jaxact._accelerate.graph import Graph
from jaxact._accelerate.loops import recurrence
from jaxact._accelerate.loops.tangents import Finish, with_rule
from jaxact._accelerate.misses import Miss, Misses, name_of
from jaxact._accelerate.replacing import replaced
from jaxact._accelerate.selection import select
from jaxact._accelerate.stand_in import StandIn
from jaxact._checkpoint import checkpoint_policy, saved_products

_Body: TypeAlias = Jaxpr | ClosedJaxpr

_NOT_SAVED = "under jax_remat3, its checkpoint's policy could not save one of jaxact's products"
_NOT_ENTERED = (
    "accelerate does not enter this {}, which holds operations that it would swap. Wrap the "
    "function that is called inside it"
)


def mark(jaxpr: Jaxpr, context: Context, misses: Misses) -> Jaxpr:
    """`jaxpr` with stand-ins; the very same object if it needs none."""
    # A call that is all there is stays one, and so runs as one outside `jit`.
    flat = calls.opened(jaxpr.eqns, context) if len(jaxpr.eqns) > 1 else jaxpr.eqns
    graph = Graph(flat, jaxpr.outvars, context)
    before = [equation for equation in flat if id(equation) in graph.live]
    equations = replaced(graph, select(graph, misses.own), misses.own)
    marked = [_with_loop_rewrites(equation, graph, misses) for equation in equations]
    is_same = len(marked) == len(before) and all(map(operator.is_, marked, before))
    return jaxpr if is_same else jaxpr.replace(eqns=marked)


def _with_loop_rewrites(equation: JaxprEqn, graph: Graph, misses: Misses) -> JaxprEqn:
    """A stand-in for a `scan` whose products gain by being moved; otherwise as `_entered`."""
    if (loop := loops.rewritten(equation, graph)) is None:
        return _entered(equation, graph, misses)
    context = graph.context.at(equation)

    def swapped(program: ClosedJaxpr) -> Callable[..., Sequence[Array]]:
        return _marked(program, context).run or jaxpr_as_fun(program)

    if loop.value is None:
        entered = _entered(equation, graph, misses)
    else:
        misses.inner[_marked(loop.value, context).misses] = equation
        entered = StandIn(equation, swapped(loop.value)).equation(equation.invars, equation.outvars)
    # The kernel also takes the place of JAX's products and activations.
    is_ruled_out = any(context.objection(family, equation) for family in ("dense", "activation"))
    finish = Finish(swapped, operator.call if is_ruled_out else recurrence.in_kernels)

    def value(*operands: Array) -> Sequence[Array]:
        return finish.in_kernels(lambda: _compat.bind_again(entered, operands))

    has_rule = context.order == 0 and loop.suits_gradients
    run = partial(with_rule, value, loop, finish) if has_rule else value
    return StandIn(equation, run).equation(entered.invars, equation.outvars)


def _entered(equation: JaxprEqn, graph: Graph, misses: Misses) -> JaxprEqn:
    """A stand-in for an equation, if a jaxpr in it may change; otherwise the equation."""
    context = graph.context
    if isinstance(equation.primitive, StandIn) or not any(_compat.inner_jaxprs(equation)):
        return equation
    if context.serve_closure is not None and (served := context.serve_closure(equation)):
        return served
    if calls.is_jaxacts(equation) or graph.name(equation):
        return equation
    kind, parameters, inner = (
        _compat.kind(equation),
        _compat.parameters(equation),
        context.at(equation),
    )
    keys = ("call_jaxpr",) if _is_quantised_layer(equation) else _compat.BODY_PARAMETERS.get(kind)
    if keys is None or context.objection(None, equation):
        _report_closed(equation, context, misses)
        return equation
    if kind == "RematTraced":
        saved = saved_products(parameters["policy"])
        inner = inner.refusing([Refusal(family, _NOT_SAVED) for family in saved])
    bodies = {key: parameters[key] for key in keys}
    if (entry := stacks.entry(equation, graph)) is not None:
        bodies = {"jaxpr": entry.body}
    if kind != "shard_map":
        held = [_marked(body, inner) for body in jax.tree.leaves(bodies)]
        misses.inner.update(dict.fromkeys((body.misses for body in held), equation))
        if all(body.run is None for body in held):
            return equation

    def run(*operands: Array) -> Sequence[Array]:
        changes: dict[str, Any]
        if entry is not None and entry.call is not None:
            return entry.call(_marked(entry.body, inner).run, *operands)
        if kind == "shard_map":
            changes = {"jaxpr": _marked_later(equation, inner, misses)}
        else:
            changes = jax.tree.map(partial(_retraced, context=inner), bodies)
        if equation.primitive is primitives.remat_p:
            changes["policy"] = checkpoint_policy(equation.params["policy"])
        return _compat.bind_again(equation, operands, changes)

    operands = [*equation.invars, *(entry.more_operands if entry else ())]
    return StandIn(equation, run).equation(operands, equation.outvars)


def _is_quantised_layer(equation: JaxprEqn) -> bool:
    """Keras gives these a rule of their own. Only the value changes, and the rule stays."""
    has_bytes = (getattr(x.aval, "dtype", None) in (np.int8, np.uint8) for x in equation.invars)
    return equation.primitive is primitives.custom_vjp_call_p and any(has_bytes)


def _report_closed(equation: JaxprEqn, context: Context, misses: Misses) -> None:
    if current_report() is None:  # Only `explain` needs to know.
        return
    plain = Context(context.refusals)
    if any(mark(body, plain, Misses()) is not body for body in _compat.inner_jaxprs(equation)):
        reason = context.objection(None, equation) or _NOT_ENTERED.format(_compat.kind(equation))
        misses.own.append(Miss(name_of(equation), equation, reason))


class _Marked(NamedTuple):
    run: Wrapped | None  # It evaluates a body with its swaps, if that has any.
    misses: Misses


@functools.lru_cache(maxsize=64)
def _marked_bodies(
    context: Context, is_explained: bool
) -> weakref.WeakKeyDictionary[_Body, _Marked]:
    """Reusing a body's function lets JAX reuse its trace, and so a jitted body's executable."""
    return weakref.WeakKeyDictionary()


def _marked(body: _Body, context: Context) -> _Marked:
    known = _marked_bodies(context, current_report() is not None)
    if body not in known:
        jaxpr, misses = _compat.open_jaxpr(body), Misses()
        consts = body.consts if isinstance(body, ClosedJaxpr) else ()
        marked = mark(jaxpr, context, misses)
        run = None if marked is jaxpr else jax.jit(partial(jax.core.eval_jaxpr, marked, consts))
        known[body] = _Marked(run, misses)
    return known[body]


def _retraced(body: Any, context: Context) -> Any:
    """A jaxpr, open or closed as `body` is, with the swaps made."""
    if (run := _marked(body, context).run) is None:
        return body
    jaxpr = run.trace(*(variable.aval for variable in body.invars)).jaxpr
    return jaxpr if isinstance(body, ClosedJaxpr) else _compat.open_jaxpr(jaxpr)


def _marked_later(shard_map: JaxprEqn, context: Context, misses: Misses) -> Jaxpr:
    """Its body, to be marked while it is evaluated. Only then are the mesh's axes bound."""
    body = shard_map.params["jaxpr"]

    def run(*operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(mark(body, context, misses), (), *operands)

    if not body.eqns:
        return body
    # An equation of the body, unlike `shard_map` itself, has the mesh that holds inside.
    place = body.eqns[0].replace(source_info=new_source_info(), effects=body.effects)
    results = [Var(atom.aval) for atom in body.outvars]
    return body.replace(eqns=[StandIn(place, run).equation(body.invars, results)], outvars=results)
