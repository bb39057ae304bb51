"""Restates lax's convolutions and matrix products as jaxact's layers, where that is possible."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives

from jaxact import _compat
from jaxact._accelerate import fusions
from jaxact._accelerate.context import LeftToJax
from jaxact._accelerate.fusions import Fusion, Read
from jaxact._accelerate.graph import Graph, is_plain
from jaxact._accelerate.windows import check_is_ordinary, crop, restore
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._linear import programs
from jaxact.primitives._linear.options import read_conv_precision, read_types
from jaxact.primitives._linear.programs import ProductOptions, Vectors
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.precision import read_precision
from jaxact.shapes._linear import Layer, conv_layer, conv_transpose_layer


class Tail(NamedTuple):
    """What follows a product, and is to be done with it."""

    vectors: Vectors = Vectors()
    activation: Following | None = None


NO_TAIL = Tail()

# XLA's own product is as fast, but the gradients of a larger one lose by its transposed copies.
_LEAST_PRODUCTS = 2**26


def is_dense(equation: JaxprEqn) -> bool:
    """Whether an equation is `x @ matrix`."""
    if equation.primitive is not primitives.dot_general_p:
        return False
    x, matrix = _compat.operand_avals(equation)
    contraction, batch = equation.params["dimension_numbers"]
    return matrix.ndim == 2 and contraction == ((x.ndim - 1,), (0,)) and batch == ((), ())


def is_large(product: JaxprEqn) -> bool:
    """Whether a `dot_general` gains from being swapped even if nothing follows it."""
    left, right = _compat.operand_avals(product)
    (_, summed), _ = product.params["dimension_numbers"]
    outputs = math.prod(size for i, size in enumerate(right.shape) if i not in summed)
    return left.size * outputs >= _LEAST_PRODUCTS


def large_product_at(product: JaxprEqn, _: Graph) -> Fusion | None:
    """Data times weights, where the weights have any layout and are on either side."""
    if product.primitive is not primitives.dot_general_p:
        return None
    summed, batch = product.params["dimension_numbers"]
    if any(batch) or not is_plain(*product.invars, *product.outvars) or not is_large(product):
        return None
    # The data is an operand that is summed along its last axes, and so need not be moved.
    avals = _compat.operand_avals(product)
    sides = [i for i in (0, 1) if summed[i] and min(summed[i]) + len(summed[i]) == avals[i].ndim]
    if not sides:
        return None
    side = max(sides, key=lambda i: (avals[i].ndim, avals[i].size))
    paired = [axis for _, axis in sorted(zip(summed[side], summed[1 - side], strict=True))]

    def compute(read: Read, _: Following | None) -> Array:
        x, weights = (read(product.invars[i]) for i in (side, 1 - side))
        rows = x.shape[: -len(paired)]
        weights = jnp.moveaxis(weights, paired, range(len(paired)))
        x, columns = x.reshape(*rows, -1), weights.shape[len(paired) :]
        y = dense(product, x, weights.reshape(x.shape[-1], -1), NO_TAIL).reshape(rows + columns)
        return y if side == 0 else jnp.moveaxis(y, range(len(rows)), range(-len(rows), 0))

    return fusions.ending_in("dense", [product], None, compute)


def dense(equation: JaxprEqn, x: Array, matrix: Array, tail: Tail) -> Array:
    params = equation.params
    (inputs, outputs), precision = matrix.shape, read_precision("dense", params["precision"])
    layer = Layer(Geometry(), inputs, outputs, precision=precision)
    types = read_types("dense", [x, matrix], params["preferred_element_type"])
    return programs.dense(x, matrix, tail.vectors, ProductOptions(layer, types, tail.activation))


def check_convolution(equation: JaxprEqn) -> None:
    """Raises for what no reading of a `conv_general_dilated` takes."""
    params, (lhs, _) = equation.params, _compat.operand_avals(equation)
    spatial = [lhs.shape[i] for i in params["dimension_numbers"].lhs_spec[2:]]
    if not 1 <= len(spatial) <= 3:
        raise LeftToJax(f"it has {len(spatial)} spatial axes, and not 1 to 3")
    if params["out_sharding"] is not None and params["out_sharding"].mesh.explicit_axes:
        raise LeftToJax("it has an out_sharding")
    check_is_ordinary(equation, spatial, params["lhs_dilation"])


def convolution(equation: JaxprEqn, lhs: Array, rhs: Array, tail: Tail = NO_TAIL) -> Array:
    """A `conv_general_dilated` as `conv`, or as `conv_transpose` if it dilates its input."""
    params = equation.params
    stride, spread = params["window_strides"], params["lhs_dilation"]
    data, (outputs, inputs, *window), result = params["dimension_numbers"]
    transposed = any(step != 1 for step in spread)
    check_convolution(equation)
    if params["batch_group_count"] != 1:
        raise LeftToJax("it has batch groups")
    if transposed and any(step != 1 for step in stride):
        raise LeftToJax("it has both strides and lhs_dilation")

    # lax lists the axes channels-first. Data in any other order is made channels-last.
    first = data == tuple(range(lhs.ndim))
    order = range(lhs.ndim) if first else (0, *range(2, lhs.ndim), 1)
    x = lax.transpose(lhs, [data[i] for i in order])
    kernel = lax.transpose(rhs, (*window, inputs, outputs))
    y = (_transposed if transposed else _direct)(equation, x, kernel, tail, first)
    return restore(y, [result[i] for i in order])


def _direct(equation: JaxprEqn, x: Array, kernel: Array, tail: Tail, first: bool) -> Array:
    params = equation.params
    x, padding = crop(x, on_all_axes(params["padding"], first))
    kernel = in_layout(kernel, first)
    layer = conv_layer(
        x.shape,
        kernel.shape,
        stride=params["window_strides"],
        padding=padding[2:] if first else padding[1:-1],
        dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
        channels_first=first,
    )
    return programs.conv(
        x, kernel, tail.vectors, conv_options(equation, x, kernel, layer, tail, first)
    )


def _transposed(equation: JaxprEqn, x: Array, kernel: Array, tail: Tail, first: bool) -> Array:
    params, (*window, inputs, outputs) = equation.params, kernel.shape
    stride, dilation = params["lhs_dilation"], params["rhs_dilation"]
    groups = params["feature_group_count"]
    cuts, extra, zeros = [], [], []
    for k, s, d, (low, high) in zip(window, stride, dilation, params["padding"], strict=True):
        # lax pads the dilated input, and conv_transpose cuts the full output: padding by `full`
        # cuts nothing, and more than that only adds zeros.
        full = d * (k - 1)
        cuts.append((max(full - low, 0), max(full - high, 0)))
        extra.append(min(max(high - full, 0), s - 1))
        zeros.append((max(low - full, 0), max(high - full, 0) - extra[-1]))
    if np.any(zeros) and tail is not NO_TAIL:
        raise LeftToJax("what follows would have to apply to the padding's zeros too")

    kernel = lax.rev(kernel, range(len(window)))
    kernel = kernel.reshape(*window, inputs, groups, outputs // groups).swapaxes(-1, -3)
    kernel = in_layout(kernel.reshape(*window, outputs // groups, groups * inputs), first)
    layer = conv_transpose_layer(
        x.shape,
        kernel.shape,
        stride=stride,
        padding=cuts,
        dilation=dilation,
        output_padding=extra,
        output_size=None,
        groups=groups,
        channels_first=first,
    )
    options = conv_options(equation, x, kernel, layer, tail, first)
    y = programs.conv_transpose(x, kernel, tail.vectors, options)
    return jnp.pad(y, on_all_axes(zeros, first)) if np.any(zeros) else y


def conv_options(
    equation: JaxprEqn, x: Array, kernel: Array, layer: Layer, tail: Tail, first: bool
) -> ProductOptions:
    layer = layer._replace(precision=read_conv_precision("conv", equation.params["precision"]))
    types = read_types("conv", [x, kernel], equation.params["preferred_element_type"])
    return ProductOptions(layer, types, tail.activation, first)


def in_layout(kernel: Array, first: bool) -> Array:
    return jnp.moveaxis(kernel, (-1, -2), (0, 1)) if first else kernel


def on_all_axes(padding: Sequence[tuple[int, int]], first: bool) -> list[tuple[int, int]]:
    return [(0, 0), (0, 0), *padding] if first else [(0, 0), *padding, (0, 0)]
