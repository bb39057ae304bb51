"""A transposed convolution as one plain convolution for each phase of the stride.

Inputs that are equal modulo the stride meet the same few taps, so no zeros are inserted.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import pad_spatial
from jaxact.lowering._core.dispatch import CPU, Candidate, Target
from jaxact.lowering._linear import portable
from jaxact.lowering._linear.convolution import lax_conv
from jaxact.lowering._linear.groups import swap_channels
from jaxact.lowering._linear.products import widening
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static
from jaxact.shapes._linear import Layer

# Each phase is a convolution of its own for XLA to compile.
_MOST_PHASES = 16


def _by_phases(dy: Array, kernel: Array, layer: Layer) -> Array:
    geometry, kernel = layer.geometry, swap_channels(kernel, layer.groups)
    rank, stride = geometry.rank, geometry.stride
    batch, channels = geometry.batch(dy.shape), kernel.shape[-1]
    blocks = tuple(-(-axis.inputs // axis.stride) for axis in geometry.axes)

    def phase(residues: tuple[int, ...]) -> Array:
        taps, spacing, padding = [], [], []
        for residue, axis in zip(residues, geometry.axes, strict=True):
            offsets = np.arange(axis.window) * axis.dilation - residue - axis.low
            met = np.flatnonzero(offsets % axis.stride == 0)
            if not met.size:
                return jnp.zeros((*batch, *blocks, channels), dy.dtype)
            common = math.gcd(axis.stride, axis.dilation)
            taps.append(slice(int(met[-1]), None, -(axis.stride // common)))
            spacing.append(axis.dilation // common)
            padding.append((int(offsets[met[-1]]) // axis.stride, 0))
        part = kernel[tuple(taps)]
        plain = Geometry(
            inputs=geometry.outputs,
            outputs=blocks,
            window=part.shape[:rank],
            stride=(1,) * rank,
            dilation=tuple(spacing),
            padding=tuple(padding),
        )
        # The padding may be negative by more than dy's size, which a convolution's own may not.
        padded = pad_spatial(dy, plain.exact_padding)
        return lax_conv(padded, part, layer._replace(geometry=plain.without_padding(plain.covered)))

    phases = jnp.stack([phase(r) for r in itertools.product(*map(range, stride))], axis=-2)
    phases = phases.reshape(*batch, *blocks, *stride, channels)
    lead = len(batch)
    interleaved = [lead + axis + side for axis in range(rank) for side in (0, rank)]
    dx = phases.transpose(*range(lead), *interleaved, phases.ndim - 1)
    dx = dx.reshape(*batch, *(q * s for q, s in zip(blocks, stride, strict=True)), channels)
    return lax.slice(dx, (0,) * dx.ndim, (*batch, *geometry.inputs, channels))


def _data_gradient(dy: Array, kernel: Array, layer: Layer) -> Array:
    # The phases pad dy's border with zeros, which an infinite weight would turn into NaNs.
    return lax.cond(
        jnp.isfinite(kernel).all(),
        lambda dy, kernel: _by_phases(dy, kernel, layer),
        lambda dy, kernel: portable.data_gradient(dy, kernel, layer),
        dy,
        kernel,
    )


def _declines(target: Target, *_: Shaped, layer: Layer, **__: object) -> str | None:
    if layer.groups > 1:
        return "the convolution has groups"
    if not is_static(*layer.geometry.low):
        return "the padding is symbolic, so the phases are not known"
    is_short = math.prod(layer.geometry.stride) <= _MOST_PHASES
    return None if is_short else "the stride has too many phases"


DATA_GRADIENT = Candidate("phases", widening(_data_gradient), CPU, _declines)
