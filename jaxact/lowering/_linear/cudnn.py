"""Convolution in the forms that XLA hands to cuDNN.

Half-precision operands stay half, and so does the result, because XLA would otherwise widen the
operands and lose the tensor cores. cuDNN accumulates in float32 by itself. XLA recognises its two
backward convolutions in the transposes that JAX derives.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import GPU, Candidate
from jaxact.lowering._linear.convolution import declines_integers, lax_conv
from jaxact.lowering._linear.products import keeping_half
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.sizes import is_static
from jaxact.shapes._linear import Layer

# cuDNN limits a tensor to "2 Giga-elements", without saying which giga. This is the lower reading.
MAX_ELEMENTS = 2 * 10**9


def _batch_parts(data: Array, layer: Layer) -> list[Array]:
    """`data` in slices along the batch, for which x and y are both small enough."""
    geometry = layer.geometry
    batch = geometry.batch(data.shape)
    examples = math.prod(batch)
    sizes = (
        math.prod(geometry.inputs) * layer.in_channels,
        math.prod(geometry.outputs) * layer.out_channels,
    )
    if not is_static(examples, *sizes) or examples * max(sizes) <= MAX_ELEMENTS:
        return [data]
    step = max(MAX_ELEMENTS // max(sizes), 1)
    flat = data.reshape(examples, *data.shape[len(batch) :])
    return [flat[start : start + step] for start in range(0, examples, step)]


def in_batch_parts(fn: Callable[[Array], Array], data: Array, layer: Layer) -> Array:
    """`fn(data)`, a few examples at a time if cuDNN needs that."""
    whole = jnp.concatenate([fn(part) for part in _batch_parts(data, layer)])
    return whole.reshape(
        *layer.geometry.batch(data.shape), *whole.shape[-layer.geometry.rank - 1 :]
    )


def _forward(x: Array, kernel: Array, layer: Layer) -> Array:
    return in_batch_parts(lambda x: lax_conv(x, kernel, layer), x, layer)


def _safe_to_transpose(geometry: Geometry) -> Geometry:
    """The geometry with the padding of each axis of window 2 and stride 2 counted as input.

    Such an axis, padded by 1, transposes into a form that XLA's simplifier takes for a grouped
    convolution; it may then abort the process.
    """
    inputs, padding = list(geometry.inputs), list(geometry.padding)
    for i, axis in enumerate(geometry.axes):
        if axis.window == axis.stride == 2:
            inputs[i], padding[i] = axis.low + axis.inputs + axis.high, (0, 0)
    return geometry._replace(inputs=tuple(inputs), padding=tuple(padding))


def _data_gradient(dy: Array, kernel: Array, layer: Layer) -> Array:
    wider = _safe_to_transpose(layer.geometry)

    def transposed(dy: Array) -> Array:
        x = jax.ShapeDtypeStruct(
            (*wider.batch(dy.shape), *wider.inputs, layer.in_channels), dy.dtype
        )
        wider_layer = layer._replace(geometry=wider)
        (dx,) = jax.linear_transpose(lambda x: lax_conv(x, kernel, wider_layer), x)(dy)
        for axis, remaining_padding in zip(layer.geometry.axes, wider.low, strict=True):
            start = axis.low - remaining_padding
            dx = lax.slice_in_dim(dx, start, start + axis.inputs, axis=axis.dimension)
        return dx

    return in_batch_parts(transposed, dy, layer)


def _kernel_gradient(x: Array, dy: Array, layer: Layer) -> Array:
    def transposed(x: Array, dy: Array) -> Array:
        shape = (*layer.geometry.window, x.shape[-1] // layer.groups, dy.shape[-1])
        kernel = jax.ShapeDtypeStruct(shape, x.dtype)
        return jax.linear_transpose(lambda kernel: lax_conv(x, kernel, layer), kernel)(dy)[0]

    parts = list(zip(_batch_parts(x, layer), _batch_parts(dy, layer), strict=True))
    if len(parts) == 1:
        return transposed(*parts[0])
    # Partial sums in half precision would each be rounded before they cancel.
    first, *rest = (transposed(widen(x), widen(dy)) for x, dy in parts)
    return sum(rest, first)


FORWARD = Candidate("cudnn", keeping_half(_forward), GPU, declines_integers)
DATA_GRADIENT = Candidate("cudnn", keeping_half(_data_gradient), GPU, declines_integers)
KERNEL_GRADIENT = Candidate("cudnn", keeping_half(_kernel_gradient), GPU)
