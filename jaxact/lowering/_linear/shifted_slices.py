"""A depthwise convolution and its gradients as sums of shifted slices."""

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._core import loops, taps
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._core.dispatch import CPU, Candidate, Target
from jaxact.lowering._core.transposed import sum_windows
from jaxact.lowering._linear import portable
from jaxact.lowering._linear.groups import flatten_taps, repeat_channels, sum_channels
from jaxact.lowering._linear.products import widening
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer


def _forward(x: Array, kernel: Array, layer: Layer) -> Array:
    weights = flatten_taps(widen(kernel))[:, 0]
    x = repeat_channels(x, kernel.shape[-1])

    def term(tap: loops.Index, patch: Array) -> Array:
        return widen(patch) * to_rank(weights[tap], patch.ndim)

    zeros = jnp.zeros(layer.geometry.output_shape(x.shape), weights.dtype)
    return taps.sum_taps(term, zeros, [taps.Padded(x, 0)], [], layer.geometry, loops.by_rows)


def _data_gradient(dy: Array, kernel: Array, layer: Layer) -> Array:
    weights = flatten_taps(widen(kernel))[:, 0]

    def term(tap: Array, value: Array, inside: Array) -> Array:
        return jnp.where(inside, widen(value) * to_rank(weights[tap], value.ndim), 0)

    operands = [taps.Padded(dy, 0), taps.inside(layer.geometry.outputs, dy.ndim)]
    dx = sum_windows(term, [], operands, layer.geometry, weights.dtype, loops.by_rows)
    return sum_channels(dx, layer.groups)


def _kernel_gradient(x: Array, dy: Array, layer: Layer) -> Array:
    def per_tap(patch: Array) -> Array:
        return (widen(patch) * widen(dy)).sum(range(dy.ndim - 1), promote_integers=False)[None]

    channels = dy.shape[-1]
    x, layer = repeat_channels(x, channels), layer._replace(groups=channels)
    return portable.tap_by_tap(per_tap, x, dy, layer)


def _declines(target: Target, *_: Shaped, layer: Layer, **__: object) -> str | None:
    return None if layer.is_depthwise else "the convolution is not depthwise"


FORWARD = Candidate("shifted_slices", widening(_forward), CPU, _declines)
DATA_GRADIENT = Candidate("shifted_slices", widening(_data_gradient), CPU, _declines)
KERNEL_GRADIENT = Candidate("shifted_slices", widening(_kernel_gradient), CPU, _declines)
