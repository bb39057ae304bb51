"""Convolution in the forms that XLA hands to cuDNN.

Half-precision operands stay half, and so does the result, because XLA would otherwise widen the
operands and lose the tensor cores. cuDNN accumulates in float32 by itself. The gradients are the
transposes that JAX derives, in most of which XLA recognises cuDNN's backward convolutions.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import GPU, Candidate
from jaxact.lowering._linear.convolution import declines_integers, lax_conv
from jaxact.lowering._linear.products import keeping_half
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.sizes import Dim, is_static
from jaxact.shapes._linear import Layer

# cuDNN limits a tensor to "2 Giga-elements", without saying which giga. This is the lower reading.
MAX_ELEMENTS = 2 * 10**9


def _sizes(layer: Layer) -> list[Dim]:
    """One example's entries in x and in y. XLA copies x into its padding where that is uneven."""
    geometry = layer.geometry
    return [
        math.prod(geometry.padded) * layer.in_channels,
        math.prod(geometry.outputs) * layer.out_channels,
    ]


def _sizes_with_zeros(layer: Layer) -> list[Dim]:
    """Those of a gradient, which XLA may run as a forward convolution on a copy of dy.

    It does so for a strided layer that is grouped or dilated. The copy has zeros between its
    entries and around them.
    """
    geometry = layer.geometry
    is_strided, is_dilated = (set(steps) != {1} for steps in (geometry.stride, geometry.dilation))
    if not is_strided or (layer.groups == 1 and not is_dilated):
        return _sizes(layer)
    spread = (n + extent - 1 for n, extent in zip(geometry.padded, geometry.extent, strict=True))
    return [*_sizes(layer), math.prod(spread) * layer.out_channels]


def _batch_parts(data: Array, layer: Layer, sizes: Sequence[Dim]) -> list[Array]:
    """`data` in slices along the batch, whose arrays of `sizes` an example are small enough."""
    batch = layer.geometry.batch(data.shape)
    examples = math.prod(batch)
    if not is_static(examples, *sizes) or examples * max(sizes) <= MAX_ELEMENTS:
        return [data]
    step = max(MAX_ELEMENTS // max(sizes), 1)
    flat = data.reshape(examples, *data.shape[len(batch) :])
    return [flat[start : start + step] for start in range(0, examples, step)]


def _in_batch_parts(
    fn: Callable[[Array], Array], data: Array, layer: Layer, sizes: Sequence[Dim]
) -> Array:
    """`fn(data)`, a few examples at a time if cuDNN needs that."""
    whole = jnp.concatenate([fn(part) for part in _batch_parts(data, layer, sizes)])
    return whole.reshape(
        *layer.geometry.batch(data.shape), *whole.shape[-layer.geometry.rank - 1 :]
    )


def _forward(x: Array, kernel: Array, layer: Layer) -> Array:
    return _in_batch_parts(lambda x: lax_conv(x, kernel, layer), x, layer, _sizes(layer))


def safe_to_transpose(geometry: Geometry) -> Geometry:
    """The geometry with the padding of each axis of window 2 and stride 2 counted as input.

    Such an axis, padded by 1, transposes into a form that XLA's simplifier takes for a grouped
    convolution; it may then abort the process.
    """
    inputs, padding = list(geometry.inputs), list(geometry.padding)
    for i, axis in enumerate(geometry.axes):
        if axis.window == axis.stride == 2:
            inputs[i], padding[i] = axis.low + axis.inputs + axis.high, (0, 0)
    return geometry._replace(inputs=tuple(inputs), padding=tuple(padding))


def without_added_inputs(dx: Array, geometry: Geometry) -> Array:
    """A data gradient for `geometry`, from the one for `safe_to_transpose(geometry)`."""
    for axis, remaining_padding in zip(geometry.axes, safe_to_transpose(geometry).low, strict=True):
        start = axis.low - remaining_padding
        dx = lax.slice_in_dim(dx, start, start + axis.inputs, axis=axis.dimension)
    return dx


def _data_gradient(dy: Array, kernel: Array, layer: Layer) -> Array:
    wider = safe_to_transpose(layer.geometry)

    def transposed(dy: Array) -> Array:
        x = jax.ShapeDtypeStruct(
            (*wider.batch(dy.shape), *wider.inputs, layer.in_channels), dy.dtype
        )
        wider_layer = layer._replace(geometry=wider)
        (dx,) = jax.linear_transpose(lambda x: lax_conv(x, kernel, wider_layer), x)(dy)
        return without_added_inputs(dx, layer.geometry)

    return _in_batch_parts(transposed, dy, layer, _sizes_with_zeros(layer))


def kernel_gradient(x: Array, dy: Array, layer: Layer) -> Array:
    def transposed(x: Array, dy: Array) -> Array:
        shape = (*layer.geometry.window, x.shape[-1] // layer.groups, dy.shape[-1])
        kernel = jax.ShapeDtypeStruct(shape, x.dtype)
        return jax.linear_transpose(lambda kernel: lax_conv(x, kernel, layer), kernel)(dy)[0]

    sizes = _sizes_with_zeros(layer)
    parts = list(zip(_batch_parts(x, layer, sizes), _batch_parts(dy, layer, sizes), strict=True))
    if len(parts) == 1:
        return transposed(*parts[0])
    # Partial sums in half precision would each be rounded before they cancel.
    first, *rest = (transposed(widen(x), widen(dy)) for x, dy in parts)
    return sum(rest, first)


FORWARD = Candidate("cudnn", keeping_half(_forward), GPU, declines_integers)
DATA_GRADIENT = Candidate("cudnn", keeping_half(_data_gradient), GPU, declines_integers)
KERNEL_GRADIENT = Candidate("cudnn", keeping_half(kernel_gradient), GPU)
