"""Restates lax's convolutions and window reductions as jaxact's layers, where that is possible."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, primitives

from jaxact.primitives._linear.functions import conv, conv_transpose
from jaxact.primitives._pooling.functions import max_pool, sum_pool
from jaxact.shapes._core.geometry import Pairs
from jaxact.shapes._core.sizes import Dim, Shape, is_empty, is_static, known_less


def convolution(equation: JaxprEqn, lhs: Array, rhs: Array) -> Array | None:
    """A `conv_general_dilated` as `conv`, or as `conv_transpose` if it dilates its input."""
    params = equation.params
    stride, spread, padding = params["window_strides"], params["lhs_dilation"], params["padding"]
    (batch, feature, *spatial), (outputs, inputs, *window), result = params["dimension_numbers"]
    transposed = any(step != 1 for step in spread)
    if (
        not 1 <= len(stride) <= 3
        or params["batch_group_count"] != 1
        or params["out_sharding"] is not None
        or (transposed and any(step != 1 for step in stride))
        or not _is_ordinary(equation, [lhs.shape[i] for i in spatial], spread)
    ):
        return None

    x = lax.transpose(lhs, (batch, *spatial, feature))
    kernel = lax.transpose(rhs, (*window, inputs, outputs))
    options = {
        "dilation": params["rhs_dilation"],
        "groups": params["feature_group_count"],
        "precision": params["precision"],
        "preferred_element_type": params["preferred_element_type"],
    }
    if transposed:
        y = _transposed(x, kernel, spread, padding, **options)
    else:
        x, padding = _crop(x, [(0, 0), *padding, (0, 0)])
        y = conv(x, kernel, stride=stride, padding=padding[1:-1], **options)
    return _restore(y, (result[0], *result[2:], result[1]))


def _transposed(
    x: Array,
    kernel: Array,
    stride: Sequence[int],
    padding: Pairs,
    *,
    dilation: Sequence[int],
    groups: int,
    **options: Any,
) -> Array:
    *window, inputs, outputs = kernel.shape
    cuts, extra, zeros = [], [], []
    for k, s, d, (low, high) in zip(window, stride, dilation, padding, strict=True):
        # lax pads the dilated input, and conv_transpose cuts the full output: padding by `full`
        # cuts nothing, and more than that only adds zeros.
        full = d * (k - 1)
        cuts.append((max(full - low, 0), max(full - high, 0)))
        extra.append(min(max(high - full, 0), s - 1))
        zeros.append((max(low - full, 0), max(high - full, 0) - extra[-1]))

    kernel = lax.rev(kernel, range(len(window)))
    kernel = kernel.reshape(*window, inputs, groups, outputs // groups).swapaxes(-1, -3)
    y = conv_transpose(
        x,
        kernel.reshape(*window, outputs // groups, groups * inputs),
        stride=stride,
        padding=cuts,
        output_padding=extra,
        dilation=dilation,
        groups=groups,
        **options,
    )
    return jnp.pad(y, [(0, 0), *zeros, (0, 0)]) if np.any(zeros) else y


def pooling(equation: JaxprEqn, x: Array, *_: Array) -> Array | None:
    """A windowed maximum or sum as `max_pool` or `sum_pool`, whichever axes its windows span."""
    params, pool = equation.params, _pool_of(equation)
    spread = params["base_dilation"]
    if pool is None or any(d != 1 for d in spread) or not _is_ordinary(equation, x.shape, spread):
        return None
    window, stride, padding = (
        params[k] for k in ("window_dimensions", "window_strides", "padding")
    )
    spatial = [i for i in range(x.ndim) if (window[i], stride[i], padding[i]) != (1, 1, (0, 0))]
    if not 1 <= len(spatial) <= 3:
        return None
    # Unit windows before the last axis may count as spatial, which saves a transposition.
    if spatial[-1] < x.ndim - 1 and x.ndim - 1 - spatial[0] <= 3:
        spatial = list(range(spatial[0], x.ndim - 1))

    others = [i for i in range(x.ndim) if i not in spatial]
    order = (*others[:-1], *spatial, *others[-1:])
    x, padding = _crop(x, padding)
    x = lax.transpose(x, order)
    y = pool(
        x if others else x[..., None],
        [window[i] for i in spatial],
        stride=[stride[i] for i in spatial],
        padding=[padding[i] for i in spatial],
        dilation=[params["window_dilation"][i] for i in spatial],
    )
    return _restore(y if others else y[..., 0], order)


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


def _is_ordinary(equation: JaxprEqn, sizes: Sequence[Dim], spread: Shape) -> bool:
    """Whether no array is empty, and the padding is known and leaves some of the input."""
    avals: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    return not any(is_empty(aval.shape) for aval in avals) and all(
        is_static(low, high) and not known_less((n - 1) * step + min(low, 0) + min(high, 0), 0)
        for n, step, (low, high) in zip(sizes, spread, equation.params["padding"], strict=True)
    )


def _crop(x: Array, padding: Sequence[tuple[int, int]]) -> tuple[Array, Pairs]:
    """`x` cut by the negative padding, and the remaining padding."""
    cuts = [(min(low, 0), min(high, 0), 0) for low, high in padding]
    rest = tuple((max(low, 0), max(high, 0)) for low, high in padding)
    return lax.pad(x, np.zeros((), x.dtype), cuts) if np.any(cuts) else x, rest


def _restore(y: Array, order: Sequence[int]) -> Array:
    """Undoes a transposition by `order`."""
    return lax.transpose(y, np.argsort(order).tolist())
