"""XLA's own convolution."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.arrays import pad_spatial
from jaxact.lowering._core.dispatch import Candidate, Target
from jaxact.lowering._linear.products import widening
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape, is_empty, is_static
from jaxact.shapes._linear import Layer


def lax_conv(x: Array, kernel: Array, layer: Layer, spread: Shape | None = None) -> Array:
    """With `spread`, the entries of x are that far apart."""
    geometry = layer.geometry
    batch, rank = geometry.batch(x.shape), geometry.rank
    data = (0, rank + 1, *range(1, rank + 1))
    x, padding = x.reshape(math.prod(batch), *x.shape[len(batch) :]), geometry.lax_padding
    if not is_static(*(size for pair in padding for size in pair)):  # lax takes only ints.
        x, padding = pad_spatial(x, padding), ((0, 0),) * rank
    y = lax.conv_general_dilated(
        x,
        kernel,
        geometry.stride,
        padding,
        lhs_dilation=spread,
        rhs_dilation=geometry.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data),
        feature_group_count=layer.groups,
        precision=layer.precision,
    )
    return y.reshape(*batch, *y.shape[1:])


def declines_integers(target: Target, a: Shaped, *_: Shaped, **__: object) -> str | None:
    """cuDNN convolves no such arrays, and JAX does not transpose their convolution."""
    return "the operands are integers" if jnp.issubdtype(a.dtype, jnp.integer) else None


def _declines(target: Target, x: Shaped, *_: Shaped, layer: Layer, **__: object) -> str | None:
    if layer.groups > 1:
        return "with groups, XLA's CPU convolution multiplies by zeros, which spreads NaNs"
    return "x is empty" if is_empty(x.shape) else declines_integers(target, x)


FORWARD = Candidate("convolution", widening(lax_conv), declines=_declines)
