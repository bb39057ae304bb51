"""Tells a product where its weights lie in a stack of layers, so that it can read them there.

XLA copies a slice before a kernel's call. The slice stays an operand, for its derivative, and XLA
drops the copy if nothing reads it.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxact import _compat
from jaxact._accelerate.graph import Graph, size
from jaxact._accelerate.loops.body import argument_counts
from jaxact._accelerate.matches import Read, is_static_and_whole
from jaxact._accelerate.stand_in import StandIn
from jaxact.shapes._linear import NarrowOperands

# Fewer are copied within the cache.
_LEAST_WEIGHTS = 2**14
_INDEX = ShapedArray((), np.dtype(np.int32))


class Place(NamedTuple):
    """An array is `stack[index]`."""

    stack: Any
    index: Any


class _Known(StandIn):
    """Gives its first operand, whose place the other two are."""

    def __init__(self, call: JaxprEqn) -> None:
        super().__init__(call, lambda layer, *_: [layer])


def _is_worthwhile(stack: Any) -> bool:
    is_large = is_static_and_whole(stack) and size(stack) >= _LEAST_WEIGHTS * stack.aval.shape[0]
    return is_large and stack.aval.ndim > 2


def place_of(atom: Any, graph: Graph) -> Place | None:
    equation = graph.producer(atom)
    while equation is not None and equation.primitive.name == "squeeze":
        equation = graph.producer(atom := equation.invars[0])
    if equation is not None and isinstance(equation.primitive, _Known):
        return Place(*equation.invars[1:])
    if equation is None or equation.primitive.name not in ("slice", "dynamic_slice"):
        return None
    stack: Any = equation.invars[0]
    if not stack.aval.shape or atom.aval.shape != (1, *stack.aval.shape[1:]):
        return None
    if equation.primitive.name == "slice":
        index = Literal(np.int32(equation.params["start_indices"][0]), _INDEX)
        return Place(stack, index) if _is_worthwhile(stack) else None
    return Place(stack, equation.invars[1]) if _is_worthwhile(stack) else None


def with_place(operands: NarrowOperands, place: Place, read: Read) -> NarrowOperands:
    stack, index = read(place.stack).reshape(-1, *operands.kernel.shape), read(place.index)
    index = index.astype(np.int32) if index.itemsize < 4 else index
    return operands._replace(stack=stack, layer=jnp.clip(index, 0, len(stack) - 1))


class Entry(NamedTuple):
    """A call's body that also takes the places of some of its arguments."""

    body: Jaxpr | ClosedJaxpr
    more_operands: Sequence[Any]
    # From a function of the body's arguments and all operands to the call's results. None
    # if the call's primitive takes the further operands as it is.
    call: Callable[..., Sequence[Array]] | None


def entry(equation: JaxprEqn, graph: Graph) -> Entry | None:
    """That of a `scan` over stacks, or of a call that is given a layer of one."""
    if equation.primitive.name == "scan":
        return _of_scan(equation)
    is_call = equation.primitive.name == "jit" and _compat.call_body(equation) is not None
    if not (is_call or equation.primitive.name == "remat2") or _compat.may_donate(equation):
        return None
    places = {i: place for i, x in enumerate(equation.invars) if (place := place_of(x, graph))}
    if not places or isinstance(equation.params.get("prevent_cse"), tuple):
        return None
    more = [atom for place in places.values() for atom in place]
    body = _with_places(equation, tuple(places), tuple(atom.aval for atom in more))
    return Entry(body, more, (lambda run, *operands: run(*operands)) if is_call else None)


@jax.custom_jvp
def _without_tangent(stack: Array) -> Array:
    """Unlike `stop_gradient`, it can be transposed."""
    return stack


@partial(_without_tangent.defjvp, symbolic_zeros=True)
def _no_tangent(primals: Sequence[Array], _: object) -> tuple[Array, Any]:
    return primals[0], SymbolicZero(jax.typeof(primals[0]).to_tangent_aval())


def _of_scan(scan: JaxprEqn) -> Entry | None:
    if (counts := argument_counts(scan)) is None:
        return None
    params, operands, carries, whole = scan.params, scan.invars, counts[1], sum(counts)
    chosen = tuple(i for i in range(whole, len(operands)) if _is_worthwhile(operands[i]))
    if not chosen:
        return None

    def call(run: Callable[..., Sequence[Array]], *operands: Array) -> Sequence[Array]:
        constants = operands[: whole - carries]
        stacks = [_without_tangent(operands[i]) for i in chosen]

        def step(carry: Sequence[Array], sliced: Sequence[Array]) -> Any:
            index, *layers = sliced
            results = run(*constants, *carry, *layers, *(y for x in stacks for y in (x, index)))
            return tuple(results[:carries]), results[carries:]

        sliced = jnp.arange(params["length"], dtype=np.int32), *operands[whole:]
        options = {"reverse": params["reverse"], "unroll": params["unroll"]}
        last, stacked = lax.scan(step, operands[whole - carries : whole], sliced, **options)
        return [*last, *stacked]

    more = tuple(aval for i in chosen for aval in (operands[i].aval, _INDEX))
    return Entry(_with_places(scan, chosen, more), [], call)


_bodies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _with_places(call: JaxprEqn, chosen: Sequence[int], more: Sequence[Any]) -> Jaxpr | ClosedJaxpr:
    """Its body, with a further stack and index for each chosen argument. It is made only once."""
    body = call.params["jaxpr"]
    known = _bodies.setdefault(body, {})
    if (chosen, more) not in known:
        jaxpr, places = _compat.open_jaxpr(body), list(map(Var, more))
        arguments = [Var(x.aval) if i in chosen else x for i, x in enumerate(jaxpr.invars)]
        notes = [
            _Known(first).equation([arguments[i], stack, index], [jaxpr.invars[i]])
            for first in [each.replace(effects=frozenset()) for each in jaxpr.eqns[:1]]
            for i, stack, index in zip(chosen, places[::2], places[1::2], strict=True)
        ]
        known[chosen, more] = _compat.with_arguments(
            body, [*arguments, *places], [*notes, *jaxpr.eqns]
        )
    return known[chosen, more]
