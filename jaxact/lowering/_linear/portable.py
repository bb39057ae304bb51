"""Dense and convolution, and their two gradients, as sums over the window's taps."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core import taps
from jaxact.lowering._core.arrays import pad_spatial, to_rank, widen
from jaxact.lowering._linear.groups import flatten_taps, merge_groups, split_groups, swap_channels
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.sizes import is_empty
from jaxact.shapes._linear import Layer


def matmul(x: Array, matrix: Array, layer: Layer) -> Array:
    """`x` times the block-diagonal matrix whose blocks stand side by side in `matrix`."""
    groups, precision, wide = layer.groups, layer.precision, accumulator_type(x.dtype)
    if groups == 1 and x.shape[-1] == 1:
        # XLA would widen all of a half-precision x before a product, but fuses this.
        return widen(x) * to_rank(widen(matrix[0]), x.ndim)
    if groups == 1:
        return lax.dot_general(x, matrix, (((x.ndim - 1,), (0,)), ((), ())), precision, wide)
    x, blocks = split_groups(x, groups), split_groups(matrix, groups)
    y = jnp.einsum("...gi,igo->...go", x, blocks, precision=precision, preferred_element_type=wide)
    return merge_groups(y)


def outer_sum(x: Array, dy: Array, layer: Layer) -> Array:
    """The gradient of `matmul` by its matrix."""
    groups, precision, wide = layer.groups, layer.precision, accumulator_type(x.dtype)
    rows, group = tuple(range(x.ndim - 1)), (x.ndim - 1,)
    if groups == 1:
        return lax.dot_general(x, dy, ((rows, rows), ((), ())), precision, wide)
    x, dy = split_groups(x, groups), split_groups(dy, groups)
    blocks = lax.dot_general(x, dy, ((rows, rows), (group, group)), precision, wide)
    return merge_groups(jnp.swapaxes(blocks, 0, 1))


def transposed_matmul(dy: Array, kernel: Array, layer: Layer) -> Array:
    """The gradient of `matmul` by x, for a kernel with one tap."""
    return matmul(dy, flatten_taps(swap_channels(kernel, layer.groups))[0], layer)


def forward(x: Array, kernel: Array, layer: Layer) -> Array:
    geometry, matrices = layer.geometry, flatten_taps(kernel)
    zeros = jnp.zeros((*geometry.batch(x.shape), *geometry.outputs, kernel.shape[-1]), x.dtype)
    if is_empty(x.shape):
        return zeros

    def add_tap(y: Array, tap: taps.Index, patch: Array) -> Array:
        return y + matmul(patch, matrices[tap], layer)

    return taps.fold_taps(add_tap, zeros, [taps.Padded(x, 0)], geometry, taps.rolled)


def data_gradient(dy: Array, kernel: Array, layer: Layer) -> Array:
    geometry, matrices = layer.geometry, flatten_taps(swap_channels(kernel, layer.groups))
    batch, channels = geometry.batch(dy.shape), matrices.shape[-1]
    if is_empty(dy.shape):
        return jnp.zeros((*batch, *geometry.inputs, channels), dy.dtype)

    def add_tap(tap: Array, dx: Array) -> Array:
        # Zeros go in between the products, never into them.
        gaps = [stride - 1 for stride in geometry.stride]
        product = pad_spatial(matmul(dy, matrices[tap], layer), [(0, 0)] * geometry.rank, gaps=gaps)
        index = jnp.unravel_index(tap, geometry.window)
        offsets = [k * d for k, d in zip(index, geometry.dilation, strict=True)]
        starts = [*[0 * tap] * len(batch), *offsets, 0 * tap]
        old = lax.dynamic_slice(dx, starts, product.shape, allow_negative_indices=False)
        return lax.dynamic_update_slice(dx, old + product, starts, allow_negative_indices=False)

    padding = geometry.exact_padding
    padded = [n + sum(pair) for n, pair in zip(geometry.inputs, padding, strict=True)]
    dx = lax.fori_loop(0, geometry.taps, add_tap, jnp.zeros((*batch, *padded, channels), dy.dtype))
    return pad_spatial(dx, [(-low, -high) for low, high in padding])


def kernel_gradient(x: Array, dy: Array, layer: Layer) -> Array:
    return tap_by_tap(lambda patch: outer_sum(patch, dy, layer), x, dy, layer, taps.rolled)


def tap_by_tap(
    per_tap: Callable[[Array], Array], x: Array, dy: Array, layer: Layer, unroll: taps.Unroll
) -> Array:
    """A kernel's gradient, where `per_tap` gives one tap's matrix from the inputs that it reads."""
    geometry, matrix = layer.geometry, (x.shape[-1] // layer.groups, dy.shape[-1])
    if is_empty(x.shape) or is_empty(dy.shape):
        return jnp.zeros((*geometry.window, *matrix), x.dtype)

    def set_tap(dw: Array, tap: taps.Index, patch: Array) -> Array:
        return lax.dynamic_update_index_in_dim(dw, per_tap(patch), tap, 0)

    zeros = jnp.zeros((geometry.taps, *matrix), accumulator_type(x.dtype))
    dw = taps.fold_taps(set_tap, zeros, [taps.Padded(x, 0)], geometry, unroll)
    return dw.reshape(*geometry.window, *matrix)


def bias_gradient(dy: Array, *, dtype: np.dtype) -> Array:
    return widen(dy).sum(range(dy.ndim - 1), promote_integers=False).astype(dtype)
