"""Puts stand-ins in the places of the selected swaps, and of their backward passes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Var, primitives

from jaxact import _compat
from jaxact._accelerate.graph import Graph, live, read_by
from jaxact._accelerate.misses import LeftToJax, Miss, name_of
from jaxact._accelerate.selection import Selected
from jaxact._accelerate.stand_in import StandIn
from jaxact.primitives._core.avals import conform
from jaxact.primitives._core.derivatives import along
from jaxact.shapes._core.limits import LimitError


class _Placed(NamedTuple):
    stand_in: JaxprEqn
    after: JaxprEqn


def replaced(graph: Graph, selected: Sequence[Selected], misses: list[Miss]) -> list[JaxprEqn]:
    """The live equations and stand-ins. An equation that changes in no way is the same object."""
    after: dict[int, list[JaxprEqn]] = {}
    spans: list[range] = []
    for one in selected:
        placed = list(_stand_ins(one, graph, misses))
        last = max(graph.position(place) for _, place in placed)
        spans.append(range(graph.position(one.equations[0]), last + 1))
        for stand_in, place in placed:
            after.setdefault(id(place), []).append(stand_in)
    given = {y for stand_ins in after.values() for stand_in in stand_ins for y in stand_in.outvars}
    merged: list[JaxprEqn] = []
    for position, equation in enumerate(graph.equations):
        following = after.get(id(equation), [])
        if not given.isdisjoint(equation.outvars):
            equation = equation.replace(
                outvars=[Var(y.aval) if y in given else y for y in equation.outvars]
            )
        # A swap reads its operands later than the program did. Which share a buffer is not known.
        is_spanned = _compat.may_donate(equation) and any(position in span for span in spans)
        merged += [*(_on_copies(equation) if is_spanned else [equation]), *following]
    return live(merged, list(graph.results))


def _on_copies(call: JaxprEqn) -> Iterator[JaxprEqn]:
    copies = {x: Var(x.aval) for x in read_by([call]) if isinstance(x.aval, ShapedArray)}
    copying = call.replace(primitive=primitives.copy_p, params={}, effects=frozenset())
    for variable, copy in copies.items():
        yield copying.replace(invars=[variable], outvars=[copy])
    yield call.replace(invars=[copies.get(x, x) if isinstance(x, Var) else x for x in call.invars])


def _forward(selected: Selected, graph: Graph, misses: list[Miss]) -> Callable[..., list[Array]]:
    """The swap, as a function of its operands."""
    swap, equations = selected.swap, selected.equations

    def original(*operands: Array) -> list[Array]:
        known = {x: y for x, y in zip(swap.operands, operands, strict=True) if isinstance(x, Var)}
        _compat.evaluate(equations, known)
        return [known[y] for y in swap.results]

    def swapped(*operands: Array) -> list[Array]:
        values = dict(zip(map(id, swap.operands), operands, strict=True))

        def read(atom: Any) -> Array:
            if id(atom) in values:
                return jnp.asarray(values[id(atom)])
            return jnp.full(atom.aval.shape, np.asarray(graph.constant(atom)), atom.aval.dtype)

        try:
            results = swap.run(read)
        except (LeftToJax, LimitError) as error:  # JAX has none of jaxact's limits.
            misses.append(Miss(swap.name or name_of(equations[0]), equations[-1], str(error)))
            return original(*operands)
        return [conform(y, v.aval) for y, v in zip(results, swap.results, strict=True)]

    if swap.keeps_value is None or selected.backwards:
        return swapped
    reason = f"{swap.keeps_value}. Only its derivatives are swapped"
    misses.append(Miss(swap.name, equations[-1], reason))

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        point, directions = ([arrays[i] for i in moving] for arrays in (primals, tangents))
        return jax.jvp(along(swapped, primals, moving), point, directions)

    with_our_rule = jax.custom_jvp(original)
    with_our_rule.defjvp(rule, symbolic_zeros=True)
    return with_our_rule


class _Carrier(np.ndarray):
    """Takes a pullback from one stand-in to another, as a value that a variable may have."""

    pullback: Callable[[Array], Sequence[Array]]


def _stand_ins(selected: Selected, graph: Graph, misses: list[Miss]) -> Iterator[_Placed]:
    """With backward passes, all become one `jax.vjp` of the swap."""
    swap, last, forward = selected.swap, selected.equations[-1], _forward(selected, graph, misses)
    if not selected.backwards:
        yield _Placed(StandIn(last, forward).equation(swap.operands, swap.results), selected.place)
        return
    moving, result = list(selected.backwards[0].gradients), swap.results[0].aval

    def split(*operands: Array) -> tuple[Array, Sequence[Array]]:
        y, *others = forward(*operands)
        return y, others

    def run_forward(*operands: Array) -> list[Any]:
        carrier = np.zeros((), bool).view(_Carrier)
        fn, point = along(split, operands, moving), [operands[i] for i in moving]
        y, carrier.pullback, others = jax.vjp(fn, *point, has_aux=True)
        return [y, *others, carrier]

    def run_backward(carrier: _Carrier, cotangent: Array) -> Sequence[Array]:
        return carrier.pullback(conform(cotangent, result.to_ct_aval()))

    carrier = Var(ShapedArray((), np.dtype(bool)))
    value = StandIn(last, run_forward).equation(swap.operands, [*swap.results, carrier])
    yield _Placed(value, selected.place)
    for cotangent, gradients in selected.backwards:
        places = [e for x in gradients.values() if (e := graph.producer(x.variable)) is not None]
        own = [Var(gradient.variable.aval) for gradient in gradients.values()]
        first = min(places, key=graph.position)
        yield _Placed(StandIn(first, run_backward).equation([carrier, cotangent], own), first)
        for place, term, (variable, others) in zip(places, own, gradients.values(), strict=True):
            total = StandIn(place, partial(_total, variable.aval))
            yield _Placed(total.equation([*others, term], [variable]), place)


def _total(aval: Any, *terms: Array) -> list[Array]:
    total = terms[0]
    for term in terms[1:]:
        total = primitives.add_jaxvals_p.bind(total, term)
    return [conform(total, aval)]
