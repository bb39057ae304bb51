"""Restates lax's convolutions as jaxact's layers, where that is possible."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact._accelerate.graph import Graph, Way, shape_of
from jaxact._accelerate.matches import Images, PlainConvolution, Read, Swap, is_plain
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.rules.epilogues import NO_TAIL, Tail
from jaxact._accelerate.rules.pools import check_is_ordinary, crop, restore
from jaxact.primitives._linear import programs
from jaxact.primitives._linear.options import read_conv_precision, read_types
from jaxact.primitives._linear.programs import Convolution, ProductOptions
from jaxact.shapes._core.geometry import Pairs
from jaxact.shapes._core.sizes import Shape, is_static, known_less
from jaxact.shapes._linear import Layer, conv_layer, conv_transpose_layer

# By the number of spatial axes, the most pairs of an input and an output channel, and the widest
# window, for which XLA has loops as quick as a kernel.
_STENCILS = {1: (2, 9), 2: (1, 5), 3: (2, 7)}
# With fewer outputs, a kernel's vectors run along the image, which suits channels-first data.
_LEAST_MOVED_CHANNELS = 16


def check_convolution(equation: JaxprEqn) -> None:
    """Raises for what no reading of a `conv_general_dilated` takes."""
    params, (lhs, _) = equation.params, _compat.operand_avals(equation)
    spatial = [lhs.shape[i] for i in params["dimension_numbers"].lhs_spec[2:]]
    if not 1 <= len(spatial) <= 3:
        raise LeftToJax(f"it has {len(spatial)} spatial axes, and not 1 to 3")
    if params["out_sharding"] is not None and params["out_sharding"].mesh.explicit_axes:
        raise LeftToJax("it has an out_sharding")
    check_is_ordinary(equation, spatial, params["lhs_dilation"])


def padded(way: Way, graph: Graph) -> Swap | None:
    """A convolution with the zeros that the program has put around its data, as Keras does."""
    pad, equation = way[0], way[-1]
    params, config = equation.params, pad.params["padding_config"]
    examples, channels, *spatial = params["dimension_numbers"].lhs_spec
    if len(way) > 2 or equation.invars[0] is not pad.outvars[0]:
        return None
    if graph.constant(pad.invars[1]) != 0 or any(between for *_, between in config):
        return None
    if any((*config[examples], *config[channels])) or {*params["lhs_dilation"]} != {1}:
        return None
    sides = [(config[axis][:2], own) for axis, own in zip(spatial, params["padding"], strict=True)]
    if not all(is_static(n) and n >= 0 for pairs in sides for pair in pairs for n in pair):
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in sides)
    invars = [pad.invars[0], equation.invars[1]]
    joined = equation.replace(invars=invars, params={**params, "padding": padding})
    return convolution((joined,), graph)._replace(name=equation.primitive.name)


def convolution(way: Way, graph: Graph) -> Swap:
    """A `conv_general_dilated` as `conv`, or as `conv_transpose` if it dilates its input."""
    (equation,) = way
    params = equation.params
    data, _, result = params["dimension_numbers"]
    transposed = any(step != 1 for step in params["lhs_dilation"])
    check_convolution(equation)
    if params["batch_group_count"] != 1:
        raise LeftToJax("it has batch groups")
    if transposed and any(step != 1 for step in params["window_strides"]):
        raise LeftToJax("it has both strides and lhs_dilation")
    # lax lists the axes channels-first. Data in any other order is made channels-last.
    is_given_first, (name,) = data == tuple(range(len(data))), equation.outvars

    def run(read: Read, tail: Tail = NO_TAIL) -> list[Array]:
        first = is_given_first and name not in graph.channels_last
        order = range(len(data)) if first else (0, *range(2, len(data)), 1)
        lhs, rhs = map(read, equation.invars)
        x = lax.transpose(lhs, [data[i] for i in order])
        if (residual := tail.vectors.residual) is not None:
            residual = lax.transpose(residual, [result[i] for i in order])
            tail = tail._replace(vectors=tail.vectors._replace(residual=residual))
        y = (_transposed if transposed else _direct)(equation, x, rhs, tail, first)
        return [restore(y, [result[i] for i in order])]

    # What follows would have to apply to any zeros that are added to the result.
    adds_zeros = transposed and np.any(_transposed_padding(equation).zeros)
    no_gain = why_no_gain(equation, params["feature_group_count"]) or _why_stencil(equation)
    is_ungrouped = params["feature_group_count"] == 1
    may_move = is_given_first and not known_less(shape_of(name)[result[1]], _LEAST_MOVED_CHANNELS)
    images = Images(name, equation.invars[:1], is_ungrouped) if may_move else None
    swap = Swap(equation.invars, equation.outvars, run, no_gain=no_gain, images=images)
    if adds_zeros or swap.no_gain:
        return swap
    return swap._replace(
        channels=result[1:2],
        takes_residual=not transposed and is_ungrouped,
        convolution=None if transposed else _as_plain(equation),
    )


def _as_plain(equation: JaxprEqn) -> PlainConvolution | None:
    params, (x, rhs) = equation.params, equation.invars
    data, _, result = params["dimension_numbers"]
    is_channels_last = data == result == (0, len(data) - 1, *range(1, len(data) - 1))
    if not is_channels_last or not is_plain(x, rhs, *equation.outvars):
        return None
    if np.min(params["padding"]) < 0:
        return None
    layer = _layer(equation, shape_of(x), params["padding"], first=False)
    layer = layer._replace(precision=read_conv_precision("conv", params["precision"]))

    def call(read: Read, tail: Tail = NO_TAIL) -> Convolution:
        return Convolution(
            _with_window_first(equation, read(rhs)), tail.vectors, layer, tail.activation
        )

    is_trimmed = layer.geometry.trimmed() == layer.geometry
    return PlainConvolution(x, [rhs], equation.outvars[0], layer, call) if is_trimmed else None


def why_no_gain(equation: JaxprEqn, groups: int) -> str | None:
    """Of a layer with so many groups, or of its gradient."""
    is_wide = _compat.operand_avals(equation)[0].dtype == np.float64
    return (
        "XLA is as fast at a float64 convolution without groups"
        if is_wide and groups == 1
        else None
    )


def _why_stencil(equation: JaxprEqn) -> str | None:
    params, (_, kernel) = equation.params, _compat.operand_avals(equation)
    outputs, inputs, *window = (kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec)
    pairs, widest = _STENCILS[len(window)]
    is_small = is_static(*kernel.shape) and outputs * inputs <= pairs and max(window) <= widest
    return "XLA is as fast at a small stencil on so few channels" if is_small else None


def _layer(equation: JaxprEqn, x: Shape, padding: Pairs, first: bool) -> Layer:
    params, (_, rhs) = equation.params, _compat.operand_avals(equation)
    outputs, inputs, *window = (rhs.shape[axis] for axis in params["dimension_numbers"].rhs_spec)
    return conv_layer(
        x,
        (outputs, inputs, *window) if first else (*window, inputs, outputs),
        stride=params["window_strides"],
        padding=padding,
        dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
        channels_first=first,
    )


def _with_window_first(equation: JaxprEqn, rhs: Array) -> Array:
    outputs, inputs, *window = equation.params["dimension_numbers"].rhs_spec
    return lax.transpose(rhs, (*window, inputs, outputs))


def _direct(equation: JaxprEqn, x: Array, rhs: Array, tail: Tail, first: bool) -> Array:
    x, padding = crop(x, on_all_axes(equation.params["padding"], first))
    layer = _layer(equation, x.shape, padding[2:] if first else padding[1:-1], first)
    outputs_first = equation.params["dimension_numbers"].rhs_spec == tuple(range(rhs.ndim))
    kernel = rhs if outputs_first else _with_window_first(equation, rhs)
    options = conv_options(equation, x, kernel, layer._replace(outputs_first=outputs_first), tail)
    return programs.conv(x, kernel, tail.vectors, options)


class _Padding(NamedTuple):
    """lax pads the dilated input, whereas `conv_transpose` cuts the full output."""

    cuts: list[tuple[int, int]]
    extra: list[int]
    zeros: list[tuple[int, int]]


def _transposed_padding(equation: JaxprEqn) -> _Padding:
    params, (_, rhs), padding = (
        equation.params,
        _compat.operand_avals(equation),
        _Padding([], [], []),
    )
    window = [rhs.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    stride, dilation = params["lhs_dilation"], params["rhs_dilation"]
    for k, s, d, (low, high) in zip(window, stride, dilation, params["padding"], strict=True):
        full = d * (k - 1)  # Padding by this cuts nothing, and more only adds zeros.
        padding.cuts.append((max(full - low, 0), max(full - high, 0)))
        padding.extra.append(min(max(high - full, 0), s - 1))
        padding.zeros.append((max(low - full, 0), max(high - full, 0) - padding.extra[-1]))
    return padding


def _transposed(equation: JaxprEqn, x: Array, rhs: Array, tail: Tail, first: bool) -> Array:
    kernel = _with_window_first(equation, rhs)
    params, (*window, inputs, outputs) = equation.params, kernel.shape
    groups, (cuts, extra, zeros) = params["feature_group_count"], _transposed_padding(equation)
    kernel = lax.rev(kernel, range(len(window)))
    kernel = kernel.reshape(*window, inputs, groups, outputs // groups).swapaxes(-1, -3)
    kernel = kernel.reshape(*window, outputs // groups, groups * inputs)
    layer = conv_transpose_layer(
        x.shape,
        (groups * inputs, outputs // groups, *window) if first else kernel.shape,
        stride=params["lhs_dilation"],
        padding=cuts,
        dilation=params["rhs_dilation"],
        output_padding=extra,
        output_size=None,
        groups=groups,
        channels_first=first,
    )
    options = conv_options(equation, x, kernel, layer._replace(outputs_first=False), tail)
    y = programs.conv_transpose(x, kernel, tail.vectors, options)
    return jnp.pad(y, on_all_axes(zeros, first)) if np.any(zeros) else y


def conv_options(
    equation: JaxprEqn, x: Array, kernel: Array, layer: Layer, tail: Tail
) -> ProductOptions:
    layer = layer._replace(precision=read_conv_precision("conv", equation.params["precision"]))
    types = read_types("conv", [x, kernel], equation.params["preferred_element_type"])
    return ProductOptions(layer, types, tail.activation)


def on_all_axes(padding: Sequence[tuple[int, int]], first: bool) -> list[tuple[int, int]]:
    return [(0, 0), (0, 0), *padding] if first else [(0, 0), *padding, (0, 0)]
