"""Dense and convolution, and their two gradients, as sums over the window's taps."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core import loops, taps
from jaxact.lowering._core.arrays import add_spatial, pad_spatial, to_rank, widen
from jaxact.lowering._linear.groups import flatten_taps, merge_groups, split_groups, swap_channels
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.geometry import WindowAxis
from jaxact.shapes._core.sizes import Dim, is_empty, other_axes
from jaxact.shapes._linear import Layer


def _product_type(x: Array, layer: Layer) -> np.dtype:
    """A product is summed in float32 even where it is asked for in half precision."""
    return x.dtype if layer.half_type is not None and x.itemsize == 2 else accumulator_type(x.dtype)


def matmul(x: Array, matrix: Array, layer: Layer) -> Array:
    """`x` times the block-diagonal matrix whose blocks stand side by side in `matrix`."""
    groups, precision, dtype = layer.groups, layer.precision, _product_type(x, layer)
    if groups == 1 and x.shape[-1] == 1:
        # XLA would widen all of a half-precision x before a product, but fuses this.
        return widen(x) * to_rank(widen(matrix[0]), x.ndim)
    if groups == 1:
        return lax.dot_general(x, matrix, (((x.ndim - 1,), (0,)), ((), ())), precision, dtype)
    x, blocks = split_groups(x, groups), split_groups(matrix, groups)
    y = jnp.einsum("...gi,igo->...go", x, blocks, precision=precision, preferred_element_type=dtype)
    return merge_groups(y)


def outer_sum(x: Array, dy: Array, layer: Layer) -> Array:
    """The gradient of `matmul` by its matrix."""
    groups, precision, dtype = layer.groups, layer.precision, _product_type(x, layer)
    rows, group = tuple(range(x.ndim - 1)), (x.ndim - 1,)
    if groups == 1 and dy.shape[-1] == 1:  # In the other order, XLA would transpose x.
        return lax.dot_general(dy, x, ((rows, rows), ((), ())), precision, dtype).T
    if groups == 1:
        return lax.dot_general(x, dy, ((rows, rows), ((), ())), precision, dtype)
    x, dy = split_groups(x, groups), split_groups(dy, groups)
    blocks = lax.dot_general(x, dy, ((rows, rows), (group, group)), precision, dtype)
    return merge_groups(jnp.swapaxes(blocks, 0, 1))


def transposed_matmul(dy: Array, kernel: Array, layer: Layer) -> Array:
    """The gradient of `matmul` by x, for a kernel with one tap."""
    if layer.groups > 1 or dy.shape[-1] == 1:
        return matmul(dy, flatten_taps(swap_channels(kernel, layer.groups))[0], layer)
    summed, dtype = ((dy.ndim - 1,), (1,)), _product_type(dy, layer)
    return lax.dot_general(dy, flatten_taps(kernel)[0], (summed, ((), ())), layer.precision, dtype)


def forward(x: Array, kernel: Array, layer: Layer) -> Array:
    geometry, matrices = layer.geometry, flatten_taps(kernel)
    zeros = jnp.zeros((*geometry.batch(x.shape), *geometry.outputs, kernel.shape[-1]), x.dtype)
    if is_empty(x.shape):
        return zeros

    def add_tap(y: Array, tap: loops.Index, patch: Array) -> Array:
        return y + matmul(patch, matrices[tap], layer)

    inputs = [taps.Padded(x, 0)]
    return taps.fold_taps(add_tap, zeros, inputs, geometry, loops.rolled, loops.accumulate)


def data_gradient(dy: Array, kernel: Array, layer: Layer) -> Array:
    geometry, matrices = layer.geometry, flatten_taps(swap_channels(kernel, layer.groups))
    batch, channels = geometry.batch(dy.shape), matrices.shape[-1]
    if is_empty(dy.shape):
        return jnp.zeros((*batch, *geometry.inputs, channels), dy.dtype)

    splits = [_Blocks.of(axis) for axis in geometry.axes]
    written = tuple(size for count in geometry.outputs for size in (count, 1))

    def add_tap(dx: Array, index: list[loops.Index]) -> Array:
        product = matmul(dy, matrices[taps.tap_number(index, geometry.window)], layer)
        starts = [i for k, split in zip(index, splits, strict=True) for i in split.start(k)]
        return add_spatial(dx, product.reshape(*batch, *written, channels), starts)

    shape = [size for split in splits for size in (split.total, split.axis.stride)]
    zeros = jnp.zeros((*batch, *shape, channels), dy.dtype)
    dx = loops.accumulate(add_tap, zeros, geometry.window, loops.rolled)
    cuts = [(-split.lead, split.lead + split.own - split.total) for split in splits]
    dx = pad_spatial(dx, [pair for cut in cuts for pair in (cut, (0, 0))])
    dx = dx.reshape(*batch, *(split.own * split.axis.stride for split in splits), channels)
    return lax.slice(dx, (0,) * dx.ndim, (*batch, *geometry.inputs, channels))


class _Blocks(NamedTuple):
    """A padded input axis as (block, phase of the stride). A tap writes to one phase only."""

    axis: WindowAxis
    lead: Dim  # The blocks before the input's first entry, which starts one.
    own: Dim  # Those that hold the input.
    total: Dim  # All that any tap writes to.

    @classmethod
    def of(cls, axis: WindowAxis) -> "_Blocks":
        lead = -(-axis.low // axis.stride)
        last_shift = ((axis.window - 1) * axis.dilation - axis.low) // axis.stride
        return cls(axis, lead, -(-axis.inputs // axis.stride), lead + last_shift + axis.outputs)

    def start(self, k: loops.Index) -> tuple[loops.Index, loops.Index]:
        """The block and the phase that tap `k` of the first window writes to."""
        position = k * self.axis.dilation + (self.lead * self.axis.stride - self.axis.low)
        return position // self.axis.stride, position % self.axis.stride


def kernel_gradient(x: Array, dy: Array, layer: Layer) -> Array:
    return tap_by_tap(lambda patch: outer_sum(patch, dy, layer), x, dy, layer)


def tap_by_tap(per_tap: Callable[[Array], Array], x: Array, dy: Array, layer: Layer) -> Array:
    """A kernel's gradient, where `per_tap` gives one tap's matrix from the inputs that it reads."""
    geometry, matrix = layer.geometry, (x.shape[-1] // layer.groups, dy.shape[-1])
    if is_empty(x.shape) or is_empty(dy.shape):
        return jnp.zeros((*geometry.window, *matrix), x.dtype)

    def set_tap(dw: Array, tap: loops.Index, patch: Array) -> Array:
        return lax.dynamic_update_index_in_dim(dw, widen(per_tap(patch)), tap, 0)

    zeros = jnp.zeros((geometry.taps, *matrix), accumulator_type(x.dtype))
    dw = taps.fold_taps(set_tap, zeros, [taps.Padded(x, 0)], geometry, loops.rolled)
    return dw.reshape(*geometry.window, *matrix)


def bias_gradient(dy: Array, *, dtype: np.dtype, axis: int = -1) -> Array:
    return widen(dy).sum(other_axes(dy.ndim, [axis]), promote_integers=False).astype(dtype)
