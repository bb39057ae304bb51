"""Walks a jaxpr and the jaxprs inside it, and marks what is swapped with stand-ins.

Calls with their own derivative rules, and kernels such as Pallas's, are deliberately not entered.
"""

import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, primitives
from jax.extend.source_info_util import new_source_info
from jax.stages import Wrapped

from jaxact import _compat
from jaxact._accelerate import activations, donations, fusions, rules, spelled
from jaxact._accelerate.context import KEEPS_JAX_RULE, Context, Refusal
from jaxact._accelerate.gradients import pullbacks
from jaxact._accelerate.graph import Forward, Graph, live
from jaxact._accelerate.stand_in import StandIn
from jaxact._checkpoint import checkpoint_policy, saved_products

_Body: TypeAlias = Jaxpr | ClosedJaxpr

_NOT_SAVED = "under jax_remat3, its checkpoint's policy could not save one of jaxact's products"
_NOT_ENTERED = (
    "accelerate does not enter this {}, which holds operations that it would swap. Wrap the "
    "function that is called inside it"
)


def evaluate(jaxpr: Jaxpr, consts: Sequence[Any], context: Context) -> list[Array]:
    """The results of a jaxpr without arguments, computed with jaxact's operators."""
    return jax.core.eval_jaxpr(_mark(jaxpr, context), consts)


def _mark(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    """`jaxpr` with stand-ins; the very same object if it needs none."""
    results, alone = jaxpr.outvars, partial(_alone, context)
    equations = live(pullbacks.with_stand_ins(jaxpr, context, _forwards), results)
    equations = spelled.with_stand_ins(equations, results, context)
    _report_derivatives(equations, context)

    replacements: dict[int, list[JaxprEqn]] = {}
    graph = Graph(equations, results, context)
    for fusion in fusions.find(equations, graph, rules.FINDERS):
        replacements.update({id(equation): [] for equation in fusion.equations})
        replacements[id(fusion.place)] = [rules.fused(fusion, alone)]
    fused = [new for old in equations for new in replacements.get(id(old), [old])]
    marked = [
        equation if rules.is_left_to_fuse(equation, graph) else alone(equation)
        for equation in donations.guarded(fused, jaxpr.eqns)
    ]
    changed = any(map(operator.is_not, marked, live(jaxpr.eqns, results)))
    return jaxpr.replace(eqns=marked) if changed else jaxpr


def _forwards(equations: Sequence[JaxprEqn], graph: Graph) -> Iterator[Forward]:
    """All swaps whose gradients might be in the program. They overlap; larger ones come first."""
    yield from spelled.forwards(equations, graph)
    quiet = graph.context._replace(report=None)
    for equation in equations:
        for fusion in fusions.starting_at(equation, graph, rules.FINDERS):
            stand_in = rules.fused(fusion, partial(_alone, graph.context))
            yield Forward(stand_in, fusion.equations)
    for equation in equations:
        rule = rules.rule_for(equation, quiet)
        # JAX has no gradient for the general reduction.
        if rule is None or equation.primitive is primitives.reduce_window_p:
            continue
        if rules.is_left_to_fuse(equation, graph):
            continue
        if _compat.call_name(equation) is None or activations.is_jax_nn(equation):
            yield Forward(_alone(graph.context, equation), [equation])


def _report_derivatives(equations: Sequence[JaxprEqn], context: Context) -> None:
    """Of the swaps whose value alone would look, in `explain`, as if all were well."""
    if context.report is None:
        return
    for equation in equations:
        if context.at(equation).order == 0:
            continue
        family = activations.family_of(equation)
        if isinstance(equation.primitive, spelled.Spelled):
            context.leave(equation, KEEPS_JAX_RULE, equation.primitive.pattern.name)
        elif family is not None and not context.objection(family, equation):
            context.leave(equation, KEEPS_JAX_RULE)


def _alone(context: Context, equation: JaxprEqn) -> JaxprEqn:
    """An equation's stand-in, if it or a jaxpr in it may change; otherwise the equation."""
    if isinstance(equation.primitive, StandIn):
        return equation
    if context.serve_closure is not None and (served := context.serve_closure(equation)):
        return served
    rule, inner = rules.rule_for(equation, context), context.at(equation)
    bodies = _bodies(equation, context)
    if _compat.kind(equation) == "RematTraced":
        saved = saved_products(_compat.parameters(equation)["policy"])
        inner = inner.refusing(Refusal(family, _NOT_SAVED) for family in saved)
    is_map = _compat.kind(equation) == "shard_map"

    def run(*operands: Array) -> Sequence[Array]:
        if rule is not None and (results := rules.try_rule(rule, equation, context, operands)):
            return results
        changes = {
            key: (_marked_later(equation, inner) if is_map else _retrace(body, inner))
            for key, body in bodies.items()
        }
        if equation.primitive is primitives.remat_p:
            changes["policy"] = checkpoint_policy(equation.params["policy"])
        return _compat.bind_again(equation, operands, changes)

    if rule is None and not bodies:
        _report_closed(equation, context)
    held = (body for value in bodies.values() for body in _as_tuple(value))
    if rule is None and not any(is_map or _swapped(body, inner) for body in held):
        return equation
    return StandIn(equation, run).equation(equation.invars, equation.outvars)


def _bodies(equation: JaxprEqn, context: Context) -> dict[str, Any]:
    """The parameters that hold the jaxprs to enter."""
    keys = _compat.BODY_PARAMETERS.get(_compat.kind(equation), ())
    family = activations.family_of(equation) if keys else None
    if context.objection(family, equation) and (family is None or activations.is_jax_nn(equation)):
        return {}
    return {key: _compat.parameters(equation)[key] for key in keys}


def _report_closed(equation: JaxprEqn, context: Context) -> None:
    if context.report is None or activations.is_jax_nn(equation):
        return
    quiet = context._replace(report=None, order=0, is_backward=False)
    if any(_mark(body, quiet) is not body for body in _compat.inner_jaxprs(equation)):
        reason = context.objection(None, equation) or _NOT_ENTERED.format(_compat.kind(equation))
        context.leave(equation, reason)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


@functools.lru_cache(maxsize=64)
def _swapped_bodies(context: Context) -> weakref.WeakKeyDictionary[_Body, Wrapped | None]:
    """Reusing a body's function lets JAX reuse its trace, and so a jitted body's executable."""
    return weakref.WeakKeyDictionary()


def _swapped(body: _Body, context: Context) -> Wrapped | None:
    """The function that evaluates a body with swaps, or None if it has none."""
    known = _swapped_bodies(context)
    if body not in known:
        jaxpr = _compat.open_jaxpr(body)
        consts = body.consts if isinstance(body, ClosedJaxpr) else ()
        marked = _mark(jaxpr, context)
        run = partial(jax.core.eval_jaxpr, marked, consts)
        known[body] = None if marked is jaxpr else jax.jit(run)
    return known[body]


def _retrace(body: Any, context: Context) -> Any:
    """A jaxpr, open or closed as `body` is, with the swaps made; or a tuple of them."""
    if isinstance(body, tuple):
        return tuple(_retrace(branch, context) for branch in body)
    if (run := _swapped(body, context)) is None:
        return body
    jaxpr = run.trace(*(variable.aval for variable in body.invars)).jaxpr
    return jaxpr if isinstance(body, ClosedJaxpr) else _compat.open_jaxpr(jaxpr)


def _marked_later(shard_map: JaxprEqn, context: Context) -> Jaxpr:
    """Its body, to be marked while it is evaluated. Only then are the mesh's axes bound."""
    body = shard_map.params["jaxpr"]

    def run(*operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(_mark(body, context), (), *operands)

    if not body.eqns:
        return body
    # An equation of the body, unlike `shard_map` itself, has the mesh that holds inside.
    place = body.eqns[0].replace(source_info=new_source_info(), effects=body.effects)
    results = [Var(atom.aval) for atom in body.outvars]
    return body.replace(eqns=[StandIn(place, run).equation(body.invars, results)], outvars=results)
