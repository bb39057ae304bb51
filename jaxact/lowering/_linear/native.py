"""Convolution through the kernels of the implicit matrix product, and a bias's sum."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxact.lowering._activations.epilogue import Epilogue
from jaxact.lowering._core.dispatch import Candidate, Formula, Target
from jaxact.lowering._linear import costs
from jaxact.lowering._linear.layouts import ALL_MOVED, Unmoved
from jaxact.lowering._linear.products import with_epilogue
from jaxact.lowering._native import machine
from jaxact.lowering._native.call import (
    Attribute,
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    is_tiny,
    native_candidate,
    unsupported_type,
)
from jaxact.lowering._native.reduce import reduction_attributes
from jaxact.lowering._native.windows import unsupported_window, window_attributes
from jaxact.shapes._core.layouts import ImageShape
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape, other_axes
from jaxact.shapes._linear import Layer, Role

_FLOAT32_ALGORITHMS = (lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.F32_F32_F32)
# The kernel gradient pairs up bfloat16 rows this many channels at a time.
_PAIRED_CHANNELS = 16
# Fewer outputs leave lanes idle in the kernel gradient, whose vectors run along them.
_THIN = 16
# It packs x only for many outputs. Otherwise it reads x in columns, which is slow on wide rows.
_FEW_OUTPUTS, _WIDE = 64, 256


def result_shape(x: Shaped, layer: Layer, transposed: bool, channels_first: bool) -> Shape:
    geometry = layer.geometry
    spatial = geometry.inputs if transposed else geometry.outputs
    channels = layer.in_channels if transposed else layer.out_channels
    return ImageShape(geometry.batch(x.shape), spatial, channels).joined(channels_first)


def layer_attributes(
    x: Shaped, layer: Layer, transposed: bool = False, *, keeps_images: bool = False
) -> dict[str, Attribute]:
    channels = layer.in_channels, layer.out_channels
    read, written = reversed(channels) if transposed else channels
    return {
        **window_attributes(x, layer.geometry, keeps_images=keeps_images),
        "groups": layer.groups,
        "read_per_group": read // layer.groups,
        "written_per_group": written // layer.groups,
    }


def _attributes(
    x: Shaped, layer: Layer, unmoved: Unmoved, transposed: bool = False
) -> dict[str, Attribute]:
    return {
        **layer_attributes(x, layer, transposed, keeps_images=unmoved.read or unmoved.written),
        "reads_channels_first": unmoved.read,
        "writes_channels_first": unmoved.written,
        "outputs_first": unmoved.kernel,
    }


def convolve(
    name: str,
    x: Array,
    kernel: Array,
    bias: Array | None,
    epilogue: Epilogue,
    *,
    layer: Layer,
    dtype: np.dtype,
    transposed: bool,
    unmoved: Unmoved = ALL_MOVED,
    **more: Attribute,
) -> Array:
    """Calls the kernel of that name. With the attribute `bfloat16`, it multiplies that type."""
    factors = [a if more.get("bfloat16") else a.astype(np.float32) for a in (x, kernel)]
    y = epilogue.call_kernel(
        name,
        factors,
        bias,
        layer.in_channels if transposed else layer.out_channels,
        ShapeDtypeStruct(result_shape(x, layer, transposed, unmoved.written), np.float32),
        {**_attributes(x, layer, unmoved, transposed), "transposed": transposed, **more},
        adds_residual=True,
    )
    return y.astype(dtype)


def _is_faster_swapped(layer: Layer, outputs_first: bool) -> bool:
    """Whether a kernel's gradient is better computed with x and dy in each other's place."""
    most = _FEW_OUTPUTS if layer.in_channels >= _WIDE else min(layer.in_channels, _THIN)
    spares_a_transposition = outputs_first and layer.in_channels >= _FEW_OUTPUTS
    return layer.is_matrix and (layer.out_channels < most or spares_a_transposition)


def kernel_gradient(
    name: str,
    x: Array,
    dy: Array,
    *,
    layer: Layer,
    dtype: np.dtype,
    unmoved: Unmoved = ALL_MOVED,
    bfloat16: bool = False,
) -> Array:
    def call(x: Array, dy: Array, layer: Layer, unmoved: Unmoved, shape: Shape) -> Array:
        (gradient,) = call_kernel(
            name,
            [x, dy] if bfloat16 else [x.astype(np.float32), dy.astype(np.float32)],
            [ShapeDtypeStruct(shape, np.float32)],
            **_attributes(x, layer, unmoved),
            bfloat16=bfloat16,
        )
        return gradient.astype(dtype)

    shape = layer._replace(outputs_first=unmoved.kernel).kernel_shape
    if bfloat16 or not _is_faster_swapped(layer, unmoved.kernel):
        return call(x, dy, layer, unmoved, shape)
    # That gives a matrix with the outputs first.
    swapped = layer._replace(in_channels=layer.out_channels, out_channels=layer.in_channels)
    multiply = partial(call, dy, x, swapped, Unmoved(read=unmoved.written, written=unmoved.read))
    return multiply(shape) if unmoved.kernel else multiply(swapped.kernel_shape).mT


def unsupported_precision(layer: Layer) -> str | None:
    is_named = isinstance(layer.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    is_other = is_named and layer.precision not in _FLOAT32_ALGORITHMS
    return "the precision names another algorithm than float32's" if is_other else None


def declines(
    target: Target, *operands: Shaped, layer: Layer, dtype: np.dtype, **_: object
) -> str | None:
    """What no product's kernel takes."""
    return (
        unsupported_precision(layer)
        or unsupported_type(*(x.dtype for x in operands), dtype)
        or unsupported_window(layer.geometry)
    )


def _pairs_decline(
    multiple: int,
    target: Target,
    a: Shaped,
    b: Shaped,
    *rest: Shaped,
    layer: Layer,
    dtype: np.dtype,
    **_: object,
) -> str | None:
    if not a.dtype == b.dtype == jnp.bfloat16:
        return "the operands are not bfloat16"
    if a.shape[-1] // layer.groups % multiple:
        return f"a group's channels are not a multiple of {multiple}"
    return declines(target, a, b, *rest, layer=layer, dtype=dtype)


def _pairs_lose(role: Role, target: Target, *operands: Shaped, **params: Any) -> str | None:
    if not machine.current().multiplies_bfloat16:
        return "this CPU has no AVX512-BF16"
    return costs.matrix_kernel_loses(role, target, *operands, **params)


def _candidates(role: Role, run: Formula, multiple: int) -> list[Candidate]:
    return [
        native_candidate(
            "bfloat16_kernel",
            partial(run, bfloat16=True),
            partial(_pairs_decline, multiple),
            partial(_pairs_lose, role),
            niche=True,
        ),
        native_candidate(
            "matrix_kernel",
            partial(run, bfloat16=False),
            declines,
            partial(costs.matrix_kernel_loses, role),
        ),
    ]


PAIRED_FORWARD, FORWARD = _candidates(
    "forward", partial(with_epilogue(partial(convolve, "conv")), transposed=False), 2
)
PAIRED_DATA_GRADIENT, DATA_GRADIENT = _candidates(
    "data", partial(with_epilogue(partial(convolve, "conv")), transposed=True), 2
)
PAIRED_KERNEL_GRADIENT, KERNEL_GRADIENT = _candidates(
    "kernel", partial(kernel_gradient, "conv_kernel_grad"), _PAIRED_CHANNELS
)


def _bias_gradient(dy: Array, *, dtype: np.dtype, axis: int = -1) -> Array:
    (data,) = in_kernel_type(dy)
    (gradient,) = call_kernel(
        "bias_grad",
        [data],
        [ShapeDtypeStruct((dy.shape[axis],), np.float32)],
        **reduction_attributes(dy.shape, other_axes(dy.ndim, [axis])),
        bfloat16=is_bfloat16(data),
    )
    return gradient.astype(dtype)


def _bias_declines(target: Target, dy: Shaped, *, dtype: np.dtype, **_: object) -> str | None:
    return unsupported_type(dy.dtype, dtype)


BIAS_GRADIENT = native_candidate("reduction_kernel", _bias_gradient, _bias_declines, is_tiny)
