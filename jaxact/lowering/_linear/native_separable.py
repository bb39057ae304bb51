"""A depthwise convolution with the pointwise ones around it, through src/separable.cc."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations.epilogue import Epilogue
from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._linear import native
from jaxact.lowering._native.call import Attribute, call_kernel, native_candidate
from jaxact.lowering._native.windows import window_attributes
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer, Link, operands_by_link

# The kernel takes each of these sums in one run, and a longer one would be less accurate.
_MOST_TAPS, _MOST_EXPANDED_CHANNELS = 64, 576
# A patch holds about 1,000 inputs, and is to be much larger than a window.
_LARGEST_WINDOW = 256
# The kernel reads all the weights for each image.
_LEAST_CHANNELS, _LEAST_PIXELS = 16, 16
# It adds to the result once for each slice of the channels. So that must be narrow, or else far
# narrower than they are.
_NARROW, _WIDEST = 128, 384


def is_depthwise(layer: Layer) -> bool:
    """Whether it may be the kernel's middle layer."""
    geometry = layer.geometry
    is_small = geometry.taps <= _MOST_TAPS and math.prod(geometry.extent) <= _LARGEST_WINDOW
    fills_vectors = layer.in_channels == layer.out_channels == layer.groups >= _LEAST_CHANNELS
    return (
        is_small
        and fills_vectors
        and geometry.rank <= 2
        and math.prod(geometry.outputs) >= _LEAST_PIXELS
    )


def is_expansion(layer: Layer) -> bool:
    """Whether it may come before that."""
    return layer.is_matrix and layer.in_channels <= min(layer.out_channels, _MOST_EXPANDED_CHANNELS)


def is_projection(layer: Layer) -> bool:
    """Whether it may come after that."""
    most = min(max(layer.in_channels // 2, _NARROW), _WIDEST)
    return layer.is_matrix and layer.out_channels <= most


def _convolve(x: Array, *weights: Array, links: Sequence[Link], sums: bool) -> list[Array]:
    names = ("expand", "depthwise", "project")[not links[0].layer.is_matrix :][: len(links)]
    operands, attributes = [x], dict[str, Attribute]()
    for name, (link, own) in zip(names, operands_by_link(weights, links), strict=True):
        kernel, (bias, scale, shift, residual) = own[0], (*own[1:], None, None, None, None)[:4]
        epilogue = Epilogue(scale, shift, link.activation, residual)
        more, named = epilogue.in_kernel(
            bias, link.layer.out_channels, adds_residual=name == "project"
        )
        operands += [kernel, *more]
        attributes.update({f"{name}_{key}": value for key, value in named.items()})
    geometry, written = links[names.index("depthwise")].layer.geometry, links[-1].layer.out_channels
    attributes.update({"read": x.shape[-1]} if "expand" in names else {})
    attributes.update({"written": written} if "project" in names else {"sums": sums})
    batch = geometry.batch(x.shape)
    shapes = [(*batch, *geometry.outputs, written), (*batch, written)][: 1 + sums]
    return call_kernel(
        "separable",
        operands,
        [ShapeDtypeStruct(shape, np.float32) for shape in shapes],
        **window_attributes(x, geometry, keeps_images=sums),
        channels=links[names.index("depthwise")].layer.groups,
        expands="expand" in names,
        projects="project" in names,
        **attributes,
    )


def _declines(target: Target, *operands: Shaped, links: Sequence[Link], **_: object) -> str | None:
    for link in links:
        if link.activation is not None and link.activation.attributes() is None:
            return f"the kernels do not have {link.activation}"
        if reason := native.declines(
            target, *operands, layer=link.layer, dtype=np.dtype(np.float32)
        ):
            return reason
    return None


FORWARD = native_candidate("separable_kernel", _convolve, _declines)
