"""Restates lax's window reductions as jaxact's pools, where that is possible."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, primitives

from jaxact import _compat
from jaxact._accelerate import fusions
from jaxact._accelerate.context import LeftToJax
from jaxact._accelerate.fusions import Fusion, Read
from jaxact._accelerate.graph import Graph, is_plain, is_supported
from jaxact.primitives._core.avals import conform
from jaxact.primitives._core.reduced import is_reduced
from jaxact.primitives._pooling.functions import avg_pool, max_pool, sum_pool
from jaxact.shapes._core.geometry import Pairs, window_extent
from jaxact.shapes._core.sizes import Dim, Shape, is_empty, is_static, known_less


def pooling(equation: JaxprEqn, x: Array, *_: Array) -> Array:
    """A windowed maximum or sum as `max_pool` or `sum_pool`."""
    if (pool := _pool_of(equation)) is None:
        raise LeftToJax("it is neither a maximum nor a sum")
    return _restated(equation, x, pool)


def maximum_gradient(equation: JaxprEqn, cotangent: Array, x: Array) -> Array:
    """A `select_and_scatter_add`, which is JAX's gradient of a windowed maximum."""
    if equation.params["select_prim"] is not primitives.ge_p:
        raise LeftToJax("it is the gradient of a minimum")
    y, pullback = jax.vjp(lambda x: _restated(equation, x, max_pool), x)
    return pullback(conform(cotangent, jax.typeof(y)))[0]


def sum_gradient_at(spread: JaxprEqn, graph: Graph) -> Fusion | None:
    """A windowed sum of values with zeros between them: JAX's gradient of a strided sum."""
    if spread.primitive is not primitives.pad_p or graph.constant(spread.invars[1]) != 0:
        return None
    total, config = graph.sole_reader(spread.outvars[0]), spread.params["padding_config"]
    if total is None or total.primitive is not primitives.reduce_window_sum_p:
        return None
    params, (cotangent, _) = total.params, _compat.operand_avals(spread)
    result: Any = total.outvars[0].aval
    if (
        not any(between for *_, between in config)
        or {*params["window_strides"], *params["base_dilation"]} != {1}
        or np.any(params["padding"])
        or not (is_supported(result) and is_static(*result.shape) and not is_reduced(result))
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

    def compute(read: Read, _: object) -> Array:
        given = read(spread.invars[0])
        x = conform(jnp.zeros(result.shape, result.dtype), result)
        pool = partial(
            _restated, total.replace(params=forward, invars=[*total.outvars]), pool=sum_pool
        )
        return jax.linear_transpose(pool, x)(given)[0]

    return (
        None
        if is_empty(cotangent.shape)
        else fusions.ending_in("pool", [spread, total], None, compute)
    )


def average_at(total: JaxprEqn, graph: Graph) -> Fusion | None:
    """A windowed sum that is divided by the size of its window."""
    if total.primitive is not primitives.reduce_window_sum_p or not is_plain(*total.outvars):
        return None
    division = graph.sole_reader(total.outvars[0])
    if division is None or division.primitive is not primitives.div_p:
        return None
    divisor, taps = division.invars[1], math.prod(total.params["window_dimensions"])
    if not np.array_equal(graph.constant(divisor), taps):
        return None
    return fusions.ending_in(
        "pool",
        [total, division],
        None,
        lambda read, _: _restated(total, read(total.invars[0]), avg_pool),
    )


def _restated(equation: JaxprEqn, x: Array, pool: Callable[..., Array]) -> Array:
    """The equation as that pool, whichever axes its windows span."""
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
    first = bool(others) and spatial[-1] == x.ndim - 1
    order = (*others, *spatial) if first else (*others[:-1], *spatial, *others[-1:])
    x, padding = crop(x, padding)
    x = lax.transpose(x, order)
    y = pool(
        x if others else x[..., None],
        [window[i] for i in spatial],
        stride=[stride[i] for i in spatial],
        padding=[padding[i] for i in spatial],
        dilation=[params.get("window_dilation", ones)[i] for i in spatial],
        layout="channels_first" if first else "channels_last",
    )
    return restore(y if others else y[..., 0], order)


def _pool_of(equation: JaxprEqn) -> Callable[..., Array] | None:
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
