"""A depthwise convolution and its gradients as sums of shifted slices."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._core import loops, taps
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._core.dispatch import CPU, GPU, Candidate, Target, overruled
from jaxact.lowering._core.transposed import sum_windows
from jaxact.lowering._linear import portable
from jaxact.lowering._linear.groups import flatten_taps, repeat_channels, sum_channels
from jaxact.lowering._linear.products import Product, keeping_half, widening
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer


def _forward(x: Array, kernel: Array, layer: Layer, unroll: loops.Unroll) -> Array:
    weights = flatten_taps(widen(kernel))[:, 0]
    x = repeat_channels(x, kernel.shape[-1])

    def term(tap: loops.Index, patch: Array) -> Array:
        return widen(patch) * to_rank(weights[tap], patch.ndim)

    zeros = jnp.zeros(layer.geometry.output_shape(x.shape), weights.dtype)
    return taps.sum_taps(term, zeros, [taps.Padded(x, 0)], [], layer.geometry, unroll)


def _data_gradient(dy: Array, kernel: Array, layer: Layer, unroll: loops.Unroll) -> Array:
    weights = flatten_taps(widen(kernel))[:, 0]

    def term(tap: Array, value: Array, inside: Array) -> Array:
        return jnp.where(inside, widen(value) * to_rank(weights[tap], value.ndim), 0)

    operands = [taps.Padded(dy, 0), taps.inside(layer.geometry.outputs, dy.ndim)]
    dx = sum_windows(term, [], operands, layer.geometry, weights.dtype, unroll)
    return sum_channels(dx, layer.groups)


def _kernel_gradient(x: Array, dy: Array, layer: Layer, unroll: loops.Unroll) -> Array:
    def per_tap(patch: Array) -> Array:
        return (widen(patch) * widen(dy)).sum(range(dy.ndim - 1), promote_integers=False)[None]

    channels = dy.shape[-1]
    x, layer = repeat_channels(x, channels), layer._replace(groups=channels)
    return portable.tap_by_tap(per_tap, x, dy, layer, unroll)


def _declines(target: Target, *_: Shaped, layer: Layer, **__: object) -> str | None:
    if target.platform in GPU and target.setting.implementation != "decomposed":
        return overruled(target)
    return None if layer.is_depthwise else "the convolution is not depthwise"


def _on_cpu(product: Product) -> Candidate:
    return Candidate("shifted_slices", widening(product), CPU, _declines)


def _on_gpu(product: Product) -> Candidate:
    return Candidate("unrolled_slices", keeping_half(product), GPU, _declines)


CPU_FORWARD = _on_cpu(partial(_forward, unroll=loops.by_rows))
CPU_DATA_GRADIENT = _on_cpu(partial(_data_gradient, unroll=loops.by_rows))
CPU_KERNEL_GRADIENT = _on_cpu(partial(_kernel_gradient, unroll=loops.rolled))
GPU_FORWARD = _on_gpu(partial(_forward, unroll=loops.unrolled))
GPU_DATA_GRADIENT = _on_gpu(partial(_data_gradient, unroll=loops.unrolled))
GPU_KERNEL_GRADIENT = _on_gpu(partial(_kernel_gradient, unroll=loops.unrolled))
