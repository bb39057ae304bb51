"""Which of the plane kernel, the matrix kernel and XLA is the fastest at a product.

A convolution is judged by its channels and by one image, so that its form, and with that the
rounding of an example's result, does not depend on the size of the batch.
"""

import math

import numpy as np

from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._linear.layouts import ALL_MOVED, Unmoved
from jaxact.lowering._native import machine
from jaxact.lowering._native.planes import fills_vectors
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static
from jaxact.shapes._linear import Layer, Role

# Fewer products take XLA less time than a kernel needs to plan its work. It is slower at a batch
# of products, and at a convolution.
LEAST_PRODUCTS, _LEAST_BATCHED_PRODUCTS, _LEAST_CONVOLVED_PRODUCTS = 2**21, 2**18, 2**9
# With fewer rows, the time goes to reading the weights. XLA is as fast at few float32 ones, and
# widens any others first.
FEW_ROWS = 32
_LEAST_WEIGHTS, _LEAST_NARROW_WEIGHTS = 2**16, 2**12
# It multiplies a matrix by one vector as fast while the matrix fits in the shared cache.
_LEAST_WEIGHTS_FOR_A_VECTOR = 2**22
_TINY = "so few products do not repay a kernel's call"
# XLA has loops of its own for a matrix with fewer columns.
_LEAST_COLUMNS = 8
# XLA adds the products with a vector in turn, so that a longer one's sum drifts by over 2e-5.
_LONGEST_VECTOR = 2**14

# For so few outputs, the matrix kernel's vectors run along the channels that it reads.
_FEW_COLUMNS = 4
# Fewer channels make short runs of terms, unless those of neighbouring pixels are adjacent.
_LEAST_PLANES = 16

# The plane kernel moves each channel into a buffer and back, which takes as long as a few taps.
_MOST_CHANNELS_PER_TAP, _MOST_PLANE_CHANNELS = 16, 40
_LEAST_PLANE_ROWS = 256
# A channels-first image of fewer vectors is better transposed, if its channels then fill a vector.
_LEAST_PLANAR_VECTORS = 32


def _read_and_written(role: Role, layer: Layer) -> tuple[int, int]:
    """The channels along which the matrix kernel sums, and those along which its vectors run."""
    channels = layer.in_channels, layer.out_channels
    return channels[::-1] if role == "data" else channels


def only_scales(role: Role, target: Target, *_: Shaped, layer: Layer, **__: object) -> str | None:
    is_scaling = role == "forward" and layer.is_depthwise and layer.geometry.is_pointwise
    return "XLA fuses a mere multiplication with its neighbours" if is_scaling else None


def matrix_kernel_loses(
    role: Role, target: Target, data: Shaped, *_: Shaped, layer: Layer, **__: object
) -> str | None:
    read, written = _read_and_written(role, layer)
    if role != "kernel" and written == 1 and read > _LONGEST_VECTOR:
        return None
    if reason := only_scales(role, target, layer=layer):
        return reason
    if layer.is_matrix and min(read, written) == 1:
        return "XLA is faster with a vector"
    is_thin = (read if role == "kernel" else written) < _LEAST_COLUMNS
    # The convolution's kernel is the faster at all but the very thinnest.
    is_enough = layer.geometry.rank > 0 and role != "kernel" and written > _FEW_COLUMNS
    if layer.is_matrix and is_thin and not is_enough:
        return "XLA is faster with so thin a matrix"
    if layer.geometry.rank == 0:
        return None
    products = math.prod(layer.geometry.outputs) * layer.geometry.taps * read * written
    is_tiny = role == "forward" and layer.groups == 1 and products < _LEAST_CONVOLVED_PRODUCTS
    return _TINY if is_tiny else None


def why_xla_keeps_up(
    role: Role, rows: int, weights: int, examples: int, *, is_float32: bool
) -> str | None:
    """With a dense layer of so many rows and weights in each example."""
    if role != "kernel" and not is_float32:
        is_small = examples * weights < _LEAST_NARROW_WEIGHTS
        return "so few weights are widened in no time" if is_small else None
    if role == "kernel" and rows == 1:
        return "XLA fuses an outer product with its neighbours"
    if role == "kernel" or rows >= FEW_ROWS:
        least = _LEAST_BATCHED_PRODUCTS if examples > 1 else LEAST_PRODUCTS
        return _TINY if examples * rows * weights < least else None
    if examples > 1 and rows > 1 and examples * rows * weights >= _LEAST_BATCHED_PRODUCTS:
        return None
    if role == "forward":
        gains = weights >= _LEAST_WEIGHTS
    elif rows == 1:
        gains = weights >= _LEAST_WEIGHTS_FOR_A_VECTOR
    else:
        gains = examples * weights >= _LEAST_WEIGHTS
    return None if gains else "XLA is as fast with so few rows and weights"


def dense_kernel_loses(
    role: Role, target: Target, data: Shaped, other: Shaped, *_: Shaped, layer: Layer, **__: object
) -> str | None:
    read, written = _read_and_written(role, layer)
    if reason := matrix_kernel_loses(role, target, data, layer=layer):
        return reason
    if role != "kernel" and read < _LEAST_COLUMNS:
        return "XLA is faster with such short sums"
    if role != "kernel" and written == 1:
        return None
    rows, is_float32 = math.prod(data.shape[:-1]), other.dtype == np.float32
    return why_xla_keeps_up(role, rows, read * written, target.examples, is_float32=is_float32)


def narrow_kernel_loses(
    target: Target, x: Shaped, kernel: Shaped, *_: Shaped, **__: object
) -> str | None:
    rows, weights = math.prod(x.shape[:-1]), math.prod(kernel.shape)
    return why_xla_keeps_up("forward", rows, weights, target.examples, is_float32=False)


def unmoved_for_matrix_kernel(role: Role, layer: Layer) -> Unmoved:
    """What it is better to transpose piece by piece, in the kernel, than as a whole."""
    read, written = (count // layer.groups for count in _read_and_written(role, layer))
    if not is_static(read, written, *layer.geometry.stride):
        return ALL_MOVED
    if role != "kernel" and written <= _FEW_COLUMNS:
        return ALL_MOVED
    # With a stride, a transposed convolution writes no two adjacent outputs together.
    is_scattered = role == "data" and layer.geometry.stride[-1] > 1
    return Unmoved(role == "kernel" or read >= _LEAST_PLANES, not is_scattered, kernel=True)


def plane_kernel_loses(
    role: Role,
    target: Target,
    data: Shaped,
    *_: Shaped,
    layer: Layer,
    unmoved: Unmoved = ALL_MOVED,
    **__: object,
) -> str | None:
    geometry, lanes = layer.geometry, machine.current().lanes
    read, written = _read_and_written(role, layer)
    if geometry.rank == 0:
        is_large = math.prod(data.shape[:-1]) >= _LEAST_PLANE_ROWS
    elif unmoved.read and written >= lanes:
        vectors = math.prod(geometry.outputs) // lanes
        is_large = fills_vectors(geometry) and vectors >= _LEAST_PLANAR_VECTORS
    else:
        is_large = fills_vectors(geometry)
    if reason := only_scales(role, target, layer=layer):
        return reason
    if not is_large:
        return "the image is too small to fill the vectors"
    if unmoved.read:
        return None
    if layer.is_matrix and read == 1 and role != "kernel":
        return "XLA is faster with a vector"
    most = min(_MOST_CHANNELS_PER_TAP * geometry.taps, _MOST_PLANE_CHANNELS)
    # Unlike the matrix kernel, it loads an input for each product. The depthwise kernel does too.
    fill = lanes // 2 if layer.groups > 1 or layer.is_matrix else lanes // 3
    if written > fill or read + written > most:
        return "there are enough channels to fill the vectors"
    return None
