"""Recognises the convolution by which JAX takes a kernel's gradient, without its forward pass.

It sums over the batch, and slides the cotangent over the data as one large kernel. JAX's gradient
by the data needs no such care, since it is an ordinary or a transposed convolution.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact._accelerate.graph import Graph, Way
from jaxact._accelerate.matches import Read, Swap
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.rules import convolutions
from jaxact._accelerate.rules.epilogues import NO_TAIL
from jaxact._accelerate.rules.pools import crop, restore
from jaxact.primitives._linear import programs
from jaxact.shapes._core.geometry import Geometry, window_extent
from jaxact.shapes._core.sizes import Shape, is_static
from jaxact.shapes._linear import Layer


def kernel_gradient(way: Way, graph: Graph) -> Swap | None:
    (equation,) = way
    params = equation.params
    kept, summed, *_ = params["dimension_numbers"].lhs_spec
    is_over_batch = summed < kept or params["batch_group_count"] > 1
    avals: list[Any] = [*_compat.operand_avals(equation), equation.outvars[0].aval]
    if not is_over_batch or not graph.context.at(equation).is_backward:
        return None
    if not all(is_static(*x.shape[1:]) for x in avals):
        raise LeftToJax("its sizes are symbolic")
    if set(params["lhs_dilation"]) != {1} and set(params["rhs_dilation"]) != {1}:
        raise LeftToJax("it has both lhs_dilation and rhs_dilation")
    convolutions.check_convolution(equation)

    def run(read: Read) -> list[Array]:
        return [_kernel_gradient(equation, *map(read, equation.invars))]

    no_gain = convolutions.why_no_gain(equation, params["batch_group_count"])
    return Swap(equation.invars, equation.outvars, run, no_gain=no_gain)


def _kernel_gradient(equation: JaxprEqn, lhs: Array, rhs: Array) -> Array:
    params, result = equation.params, equation.outvars[0].aval
    (kept, summed, *pixels), rhs_axes, (rows, columns, *taps) = params["dimension_numbers"]
    # A layout that the forward pass had as channels-first stays so.
    first = (summed, kept, *pixels) == tuple(range(lhs.ndim))
    order = range(lhs.ndim) if first else (0, *range(2, lhs.ndim), 1)
    x = lax.transpose(lhs, [(summed, kept, *pixels)[i] for i in order])
    dy = lax.transpose(rhs, [(rhs_axes[1], rhs_axes[0], *rhs_axes[2:])[i] for i in order])
    window = tuple(result.shape[axis] for axis in taps)  # type: ignore[attr-defined]

    def of_example(x: Array, dy: Array) -> Array:
        return _of_layer(equation, x, dy, window, first)

    # A `vmap` of the gradient has its examples as feature groups.
    if (examples := params["feature_group_count"]) == 1:
        gradient = of_example(x, dy)
    else:
        axis = 1 if first else dy.ndim - 1
        dy = dy.reshape(*dy.shape[:axis], examples, -1, *dy.shape[axis + 1 :])
        each = jax.vmap(of_example, (0, axis), -2)(x.reshape(examples, -1, *x.shape[1:]), dy)
        gradient = lax.collapse(each, -2)
    return restore(gradient, (*taps, rows, columns))


def _of_layer(equation: JaxprEqn, x: Array, dy: Array, window: Shape, first: bool) -> Array:
    params, groups = equation.params, equation.params["batch_group_count"]
    low = [before for before, _ in params["padding"]]
    if set(params["lhs_dilation"]) == {1}:
        return _of_conv(equation, x, dy, window, params["rhs_dilation"], low, first)
    # The layer is a transposed convolution, in which the data and the cotangent swap parts.
    extents = window_extent(window, params["window_strides"])
    low = [extent - 1 - before for extent, before in zip(extents, low, strict=True)]
    swapped = _of_conv(equation, dy, x, window, params["lhs_dilation"], low, first)
    *_, outputs, inputs = swapped.shape
    blocks = jnp.flip(swapped, range(len(window))).reshape(*window, outputs, groups, -1)
    return blocks.swapaxes(-1, -3).reshape(*window, inputs // groups, groups * outputs)


def _of_conv(
    equation: JaxprEqn,
    x: Array,
    dy: Array,
    window: Shape,
    stride: Shape,
    low: list[int],
    first: bool,
) -> Array:
    spatial, channels = (slice(2, None), 1) if first else (slice(1, -1), -1)
    dilation = equation.params["window_strides"]
    pairs = tuple((before, 0) for before in low)
    geometry = Geometry(x.shape[spatial], dy.shape[spatial], window, stride, dilation, pairs)
    # Inputs after the last window may stay.
    pairs = tuple((before, max(after, 0)) for before, after in geometry.exact_padding)
    if any(n + before <= 0 for n, before in zip(geometry.inputs, low, strict=True)):
        raise LeftToJax("its padding cuts off all of the input")
    x, padding = crop(x, convolutions.on_all_axes(pairs, first))
    geometry = geometry._replace(inputs=x.shape[spatial], padding=padding[spatial])
    layer = Layer(
        geometry, x.shape[channels], dy.shape[channels], equation.params["batch_group_count"]
    )
    options = convolutions.conv_options(
        equation, x, dy, layer._replace(channels_first=first), NO_TAIL
    )
    return programs.conv_kernel_gradient(x, dy, options)
