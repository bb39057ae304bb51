"""Products as JAX's own: for `implementation("inline")`, and for a TPU."""

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.dispatch import UNTUNED, Candidate
from jaxact.lowering._linear import cudnn
from jaxact.lowering._linear.convolution import declines_integers, lax_conv
from jaxact.lowering._linear.groups import swap_channels
from jaxact.lowering._linear.layouts import formula_in_any_layout
from jaxact.lowering._linear.products import keeping_half, widening
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._linear import Layer


def _matmul(x: Array, matrix: Array, layer: Layer) -> Array:
    numbers = (((x.ndim - 1,), (0,)), ((), ()))
    return lax.dot_general(x, matrix, numbers, layer.precision, accumulator_type(x.dtype))


def _transposed(dy: Array, kernel: Array, layer: Layer) -> Array:
    geometry = cudnn.safe_to_transpose(layer.geometry)
    ones, stride = (1,) * geometry.rank, geometry.stride
    # With zeros between dy's entries, the layer has a stride of 1.
    spread = tuple((n - 1) * step + 1 for n, step in zip(geometry.outputs, stride, strict=True))
    mirrored = geometry._replace(outputs=spread, stride=ones).mirrored()
    flipped = jnp.flip(swap_channels(kernel, layer.groups), range(geometry.rank))
    dx = lax_conv(dy, flipped, layer._replace(geometry=mirrored), stride)
    return cudnn.without_added_inputs(dx, layer.geometry)


dense = keeping_half(_matmul)
conv = formula_in_any_layout("forward", keeping_half(lax_conv))
conv_transpose = formula_in_any_layout("data", keeping_half(_transposed))

FORWARD = Candidate("as_in_jax", widening(lax_conv), UNTUNED, declines_integers)
DATA_GRADIENT = Candidate("as_in_jax", widening(_transposed), UNTUNED, declines_integers)
KERNEL_GRADIENT = Candidate("as_in_jax", widening(cudnn.kernel_gradient), UNTUNED)
