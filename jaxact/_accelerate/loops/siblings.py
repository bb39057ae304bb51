"""Joins a step's products with several fixed weights into one, whose weights lie side by side.

A cell's gates are products of the same array. In its backward pass, their products are added up.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact._accelerate.loops.body import ADDING, Loop, Product, bytes_of
from jaxact.lowering._core.setting import chosen_at


def merged(loop: Loop, room: float) -> Loop:
    """The joined weights take at most `room` bytes."""
    if bytes_of(*(layer.weights for layer in loop.recurrent_layers())) > room:
        return loop
    return _with_one_sum(_with_one_input(loop))


def _families(loop: Loop, share: Callable[[Product], Hashable]) -> Iterator[list[Product]]:
    """Products that are alike, and have the same `share`."""
    families: dict[Hashable, list[Product]] = {}
    for layer in loop.recurrent_layers():
        summed = layer.equation.params["dimension_numbers"][0][layer.side]
        # Weights that are computed, as narrow ones are widened, would have to be written out.
        if layer.weights in loop.fixed and (layer.weights.aval.ndim, len(summed)) == (2, 1):
            types = layer.weights.aval.dtype, layer.data.aval.dtype
            key = layer.side, types, str(layer.equation.params), chosen_at(layer.equation)
            families.setdefault((share(layer), key), []).append(layer)
    return (family for family in families.values() if len(family) > 1)


def _multiply(like: Product, data: Array, weights: Array) -> Array:
    return _compat.bind_again(like.equation, [data, weights] if like.side else [weights, data])[0]


def _with_one_input(loop: Loop) -> Loop:
    def together(like: Product, data: Array, *weights: Array) -> Sequence[Array]:
        axis = 1 - like.summed_axes[1]
        y = _multiply(like, data, jnp.concatenate(weights, axis))
        return lax.split(y, [each.shape[axis] for each in weights], y.ndim - 1 if like.side else 0)

    changes: dict[int, list[JaxprEqn]] = {}
    for family in _families(loop, lambda layer: layer.data):
        first, results = family[0], [layer.result for layer in family]
        operands = [first.data, *(layer.weights for layer in family)]
        changes |= {id(layer.equation): [] for layer in family}
        changes[id(first.equation)] = loop.spliced(
            partial(together, first), operands, results, first.equation
        )
    return loop.replacing(changes)


def _with_one_sum(loop: Loop) -> Loop:
    def total(family: Sequence[Product], *arrays: Array) -> Array:
        count, axes = len(family), family[0].summed_axes
        data, weights = map(jnp.concatenate, (arrays[:count], arrays[count : 2 * count]), axes)
        return reduce(lax.add, arrays[2 * count :], _multiply(family[0], data, weights))

    changes: dict[int, list[JaxprEqn]] = {}
    for family in _families(loop, lambda layer: _whole_sum(loop, layer.result)):
        whole, results = _whole_sum(loop, family[0].result), [layer.result for layer in family]
        others = [term for term in _terms(loop, whole) if term not in results]
        operands = [*(x.data for x in family), *(x.weights for x in family), *others]
        last = loop.graph.producer(whole)
        changes[id(last)] = loop.spliced(
            partial(total, family), operands, [whole], family[0].equation
        )
    return loop.replacing(changes)


def _only_sum(loop: Loop, term: Any) -> JaxprEqn | None:
    """The addition of it to another array, if nothing else reads it."""
    readers = loop.graph.readers(term)
    if len(readers) != 1 or readers[0].primitive.name not in ADDING or term in loop.graph.results:
        return None
    first, second = readers[0].invars
    return readers[0] if first is not second and first.aval == second.aval else None


def _whole_sum(loop: Loop, term: Any) -> Any:
    adding = _only_sum(loop, term)
    return term if adding is None else _whole_sum(loop, adding.outvars[0])


def _terms(loop: Loop, total: Any) -> list[Any]:
    adding = loop.graph.producer(total)
    if adding is None or not any(_only_sum(loop, x) is adding for x in adding.invars):
        return [total]
    parts = (_terms(loop, x) if _only_sum(loop, x) else [x] for x in adding.invars)
    return [term for part in parts for term in part]
