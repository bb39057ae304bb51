"""Restates lax's window reductions as jaxact's pools, where that is possible."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, primitives

from jaxact import _compat
from jaxact._accelerate.graph import Graph, Way, size
from jaxact._accelerate.matches import Images, Match, Read, Swap, is_plain, is_static_and_whole
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found
from jaxact._accelerate.terms import Term, is_close, run_along
from jaxact.primitives._core.avals import conform
from jaxact.primitives._pooling.functions import avg_pool, max_pool, sum_pool
from jaxact.shapes._core.geometry import Pairs, window_extent
from jaxact.shapes._core.sizes import Dim, Shape, is_empty, is_static, known_less

_Pool: TypeAlias = Callable[..., Array]
_BY_AXIS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")


def pool(way: Way, graph: Graph) -> Swap:
    """A windowed maximum or sum as `max_pool` or `sum_pool`."""
    (equation,), x = way, way[0].invars[0]
    if (function := _pool_of(equation)) is None:
        raise LeftToJax("it is neither a maximum nor a sum")
    restated = _as_stored(equation, x, function, graph)
    swap = Swap([x], equation.outvars, lambda read: [restated(read(x))], equation.primitive.name)
    return swap._replace(images=Images(equation.outvars[0], [x], transposes=False))


def average(way: Way, graph: Graph) -> Swap | None:
    """A windowed sum that is divided by the size of its window."""
    y, x, taps = (
        Term.of_result(graph, way[-1]),
        way[0].invars[0],
        way[0].params["window_dimensions"],
    )
    total, (step, *others) = run_along(way, y)
    if others or step.kind != "factor" or step.term is None or not step.term.constant:
        return None
    if not is_plain(x, y.atom) or not is_close(
        step.term.constant**-step.weight, math.prod(taps), y.atom.aval.dtype
    ):
        return None
    match = Match(Found.nothing().adding({"sum": total}, is_step=True), y)
    restated = _as_stored(way[0], x, avg_pool, graph)
    swap = match.swap(lambda read: restated(read(x)), match.atoms(total.labels), also_reads=[x])
    return swap._replace(images=Images(way[0].outvars[0], [x], transposes=False))


def maximum_gradient(way: Way, graph: Graph) -> Swap:
    """A `select_and_scatter_add`, which is JAX's gradient of a windowed maximum."""
    (equation,), (cotangent, x) = way, way[0].invars
    if equation.params["select_prim"] is not primitives.ge_p:
        raise LeftToJax("it is the gradient of a minimum")
    restated = _as_stored(equation, x, max_pool, graph)

    def run(read: Read) -> Sequence[Array]:
        y, pullback = jax.vjp(restated, read(x))
        return pullback(conform(read(cotangent), jax.typeof(y)))

    return Swap(equation.invars, equation.outvars, run)


def sum_gradient(way: Way, graph: Graph) -> Swap | None:
    """A windowed sum of values with zeros between them: JAX's gradient of a strided sum."""
    spread, total = way[0], way[-1]
    params, config = total.params, spread.params["padding_config"]
    result: Any = total.outvars[0].aval
    if (
        len(way) > 2
        or graph.constant(spread.invars[1]) != 0
        or not any(between for *_, between in config)
        or {*params["window_strides"], *params["base_dilation"]} != {1}
        or np.any(params["padding"])
        or not is_static(*result.shape)
        or is_empty(_compat.operand_avals(spread)[0].shape)
    ):
        return None
    extents = window_extent(params["window_dimensions"], params["window_dilation"])
    forward = {
        **params,
        "window_strides": [between + 1 for *_, between in config],
        "padding": [
            (e - 1 - low, e - 1 - high) for e, (low, high, _) in zip(extents, config, strict=True)
        ],
    }
    restated = _restated(total.replace(params=forward), result, sum_pool, graph)

    def run(read: Read) -> Sequence[Array]:
        x = conform(jnp.zeros(result.shape, result.dtype), result)
        return jax.linear_transpose(restated, x)(read(spread.invars[0]))

    return Swap(spread.invars[:1], total.outvars, run)


def _as_stored(
    equation: JaxprEqn, x: Any, function: _Pool, graph: Graph
) -> Callable[[Array], Array]:
    """`_restated` in the layout that x is transposed from, if any. Equinox's pools start so.

    XLA then cancels the program's transpositions against these.
    """
    move, params = graph.producer(x), equation.params
    if move is None or not _is_transposed(x, graph):
        return _restated(equation, x.aval, function, graph)
    (source,) = move.invars
    if move.primitive is lax.transpose_p:
        order = move.params["permutation"]
        axes = [order.index(axis) for axis in range(len(order))]
        undo, redo = partial(restore, order=order), partial(lax.transpose, permutation=order)
    else:
        axes = move.params["broadcast_dimensions"]
        added = [axis for axis in range(x.aval.ndim) if axis not in axes]
        if any(params["window_dimensions"][i] != 1 or any(params["padding"][i]) for i in added):
            return _restated(equation, x.aval, function, graph)
        undo, redo = partial(jnp.squeeze, axis=added), partial(jnp.expand_dims, axis=added)
    moved = {key: tuple(params[key][i] for i in axes) for key in _BY_AXIS if key in params}
    inner = _as_stored(equation.replace(params={**params, **moved}), source, function, graph)
    return lambda x: redo(inner(undo(x)))


def _is_transposed(x: Any, graph: Graph) -> bool:
    """Whether it is a transposition's result, maybe with more unit axes."""
    move = graph.producer(x)
    if move is not None and move.primitive is lax.broadcast_in_dim_p and is_static_and_whole(x):
        return size(move.invars[0]) == size(x) and _is_transposed(move.invars[0], graph)
    return move is not None and move.primitive is lax.transpose_p


def _restated(
    equation: JaxprEqn, x: Any, function: _Pool, graph: Graph
) -> Callable[[Array], Array]:
    """The equation as that pool on data of type `x`, whichever axes its windows span."""
    params = equation.params
    ones = (1,) * x.ndim
    if params.get("base_dilation", ones) != ones:
        raise LeftToJax("it has a base_dilation")
    check_is_ordinary(equation, x.shape, ones)
    window, stride, padding = (
        params[k] for k in ("window_dimensions", "window_strides", "padding")
    )
    spatial = [i for i in range(x.ndim) if (window[i], stride[i], padding[i]) != (1, 1, (0, 0))]
    if not 1 <= len(spatial) <= 3:
        raise LeftToJax(f"its windows span {len(spatial)} axes, and not 1 to 3")
    # Unit windows before the last axis may count as spatial, which saves a transposition.
    if spatial[-1] < x.ndim - 1 and x.ndim - 1 - spatial[0] <= 3:
        spatial = list(range(spatial[0], x.ndim - 1))

    others = [i for i in range(x.ndim) if i not in spatial]
    is_given_first = bool(others) and spatial[-1] == x.ndim - 1

    def restated(x: Array) -> Array:
        first = is_given_first and equation.outvars[0] not in graph.channels_last
        order = (*others, *spatial) if first else (*others[:-1], *spatial, *others[-1:])
        x, rest = crop(x, padding)
        x = lax.transpose(x, order)
        y = function(
            x if others else x[..., None],
            [window[i] for i in spatial],
            stride=[stride[i] for i in spatial],
            padding=[rest[i] for i in spatial],
            dilation=[params.get("window_dilation", ones)[i] for i in spatial],
            layout="channels_first" if first else "channels_last",
        )
        return restore(y if others else y[..., 0], order)

    return restated


def _pool_of(equation: JaxprEqn) -> _Pool | None:
    if equation.primitive is not primitives.reduce_window_p:
        return max_pool if equation.primitive is primitives.reduce_window_max_p else sum_pool
    # lax spots only its own `max` and `add`; `jnp.maximum` or a lambda gives the general form.
    body, initial = equation.params["jaxpr"], equation.invars[1]
    if len(body.eqns) != 1 or not isinstance(initial, Literal):
        return None
    (step,) = body.eqns
    if step.invars not in (body.invars, body.invars[::-1]) or step.outvars != body.outvars:
        return None
    pools = {(primitives.max_p, -np.inf): max_pool, (primitives.add_p, 0.0): sum_pool}
    return pools.get((step.primitive, float(initial.val)))


def check_is_ordinary(equation: JaxprEqn, sizes: Sequence[Dim], spread: Shape) -> None:
    avals: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if any(is_empty(aval.shape) for aval in avals):
        raise LeftToJax("an array is empty")
    if not all(
        is_static(low, high) and not known_less((n - 1) * step + min(low, 0) + min(high, 0), 0)
        for n, step, (low, high) in zip(sizes, spread, equation.params["padding"], strict=True)
    ):
        raise LeftToJax("its padding is symbolic, or cuts off all of the input")


def crop(x: Array, padding: Sequence[tuple[int, int]]) -> tuple[Array, Pairs]:
    """`x` cut by the negative padding, and the remaining padding."""
    cuts = [(min(low, 0), min(high, 0), 0) for low, high in padding]
    rest = tuple((max(low, 0), max(high, 0)) for low, high in padding)
    return lax.pad(x, np.zeros((), x.dtype), cuts) if np.any(cuts) else x, rest


def restore(y: Array, order: Sequence[int]) -> Array:
    """Undoes a transposition by `order`."""
    return lax.transpose(y, np.argsort(order).tolist())
