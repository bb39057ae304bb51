"""The programs by which a gradient from outside leaves the weights' part until last.

In a step, `data @ weights + others` has the tangent `d_data @ weights` plus an *offset*,
`data @ d_weights + d_others`. Once the loop has run, that is known for all steps at once. So the
loop takes the weights and the other terms, its *parameters*, without their tangents, and gets the
offsets as scanned tangents. JAX transposes this to one product after the backward loop.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxact import _compat
from jaxact._accelerate.graph import read_by
from jaxact._accelerate.loops.body import ADDING, REARRANGING, Kind, Loop, renamed
from jaxact._accelerate.loops.schedule import Schedule

_SAVED = "jaxact_recurrent_sum"


class Programs(NamedTuple):
    parameters: ClosedJaxpr  # From the scan's operands.
    # From the parameters, those operands and zeros for the offsets, to the results and the data.
    loop: ClosedJaxpr
    sums: ClosedJaxpr  # From the parameters and the data. Their tangents are the offsets.


@jax.custom_jvp
def _offset(y: Array, zeros: Array) -> Array:
    """`y + zeros`, whose value does not read those."""
    return y


_offset.defjvps(lambda tangent, *_: tangent, lambda tangent, *_: tangent)


def _saved_with_offset(y: Array, zeros: Array) -> Array:
    return checkpoint_name(_offset(y, zeros), _SAVED)


def programs(loop: Loop, avals: Sequence[Any]) -> Programs:
    layers = [layer for layer in loop.recurrent_layers() if loop.is_rearranged(layer.weights)]
    products, data = [layer.equation for layer in layers], [layer.data for layer in layers]
    inputs = [layer.result for layer in loop.layers if loop.is_known_early(layer.result)]
    additions = _additions(loop, [*inputs, *(layer.result for layer in layers)])
    inside = set(map(id, additions))
    made = [y for equation in (*products, *additions) for y in equation.outvars]
    sums = [
        y
        for y in made
        if y in loop.graph.results or not inside.issuperset(map(id, loop.graph.readers(y)))
    ]
    read = [x for x in dict.fromkeys(read_by([*products, *additions])) if x not in made]
    fixed, sliced = (
        [x for x in read if loop.kind(x) == kind] for kind in (Kind.FIXED, Kind.SLICED)
    )
    # These equations get variables of their own, so that all others read the sums with offsets.
    own = {x: Var(x.aval) for x in (*fixed, *sliced, *made)}
    offsets, given = {y: Var(y.aval) for y in sums}, [Var(x.aval) for x in data]

    def with_data(arrays: Sequence[Var]) -> dict[int, list[JaxprEqn]]:
        changes = {id(equation): [renamed(equation, own)] for equation in additions}
        for layer, x in zip(layers, arrays, strict=True):
            changes[id(layer.equation)] = [renamed(layer.equation, own | {layer.data: x})]
        return changes

    changes = with_data(data)
    for y, offset in offsets.items():
        last: Any = loop.graph.producer(y)
        changes[id(last)] += loop.spliced(_saved_with_offset, [own[y], offset], [y], last)
    with_offsets = loop.replacing(
        changes,
        operands=[*map(own.get, (*fixed, *sliced)), *loop.operands, *offsets.values()],
        fixed=[*map(own.get, fixed), *loop.fixed],
        sliced=[*loop.sliced, *map(own.get, sliced), *offsets.values()],
        stacked=[*loop.stacked, *data],
    )
    only_sums = loop.replacing(with_data(given), updated=[], stacked=[own[y] for y in sums])

    def parameters(*operands: Array) -> list[Array]:
        constants, _, stacks = loop.arguments(operands)
        return [*loop.evaluate(constants, fixed), *loop.for_all_steps(constants, stacks, sliced)]

    run = Schedule(with_offsets, math.inf, _recomputing(loop)).run

    def all_sums(*arrays: Array) -> list[Array]:
        constants = dict(zip([own[x] for x in fixed], arrays, strict=False))
        stacks = dict(zip([*(own[x] for x in sliced), *given], arrays[len(fixed) :], strict=True))
        return only_sums.for_all_steps(constants, stacks, only_sums.stacked)

    def stacked(values: Sequence[Any]) -> list[Any]:
        return [x.aval.update(shape=(loop.length, *x.aval.shape)) for x in values]

    types = [*(x.aval for x in fixed), *stacked(sliced)]
    return Programs(
        jax.make_jaxpr(parameters)(*avals),
        jax.make_jaxpr(run)(*types, *avals, *stacked(sums)),
        jax.make_jaxpr(all_sums)(*types, *stacked(data)),
    )


def _additions(loop: Loop, products: Sequence[Var]) -> list[JaxprEqn]:
    """Those that rearrange the products' results, and add them to each other or to parameters."""
    found, sums = [], set(products)
    for equation in loop.equations:
        others = [x for x in read_by([equation]) if x not in sums]
        if (
            equation.primitive.name in {*ADDING, *REARRANGING}
            and len(others) < len(read_by([equation]))
            and all(map(loop.is_known_early, others))
        ):
            found.append(equation)
            sums.update(equation.outvars)
    return found


def _recomputing(loop: Loop) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a step whose gates are quicker to compute again from the sums than to keep."""

    def is_cheap(equation: JaxprEqn) -> bool:
        is_call = any(_compat.inner_jaxprs(equation)) and not _compat.is_custom_jvp(equation)
        return not is_call and equation.primitive is not lax.conv_general_dilated_p

    if not all(map(is_cheap, loop.equations)):
        return lambda step: step
    policies = jax.checkpoint_policies
    policy = policies.save_from_both_policies(
        policies.dots_saveable, policies.save_only_these_names(_SAVED)
    )
    return partial(jax.checkpoint, prevent_cse=False, policy=policy)
