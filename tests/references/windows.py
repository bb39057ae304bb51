"""Dense, convolution and pooling in NumPy, as look-ups in a table of what each window reads."""

import functools
import math

import numpy as np


def _per_axis(value, rank):
    return [value] * rank if np.ndim(value) == 0 else list(value)


def _padding(padding, sizes, spans, strides):
    if not isinstance(padding, str):
        entries = [padding] * len(sizes) if isinstance(padding, int) else padding
        return [_per_axis(entry, 2) for entry in entries]
    pairs = []
    for n, span, s in zip(sizes, spans, strides, strict=True):
        total = max((math.ceil(n / s) - 1) * s + span - n, 0)
        small, large = total // 2, total - total // 2
        named = {"SAME": (small, large), "SAME_LOWER": (large, small), "CAUSAL": (span - 1, 0)}
        pairs.append({"VALID": (0, 0), **named}[padding])
    return pairs


def _place(sizes, window, stride, padding, dilation, ceil_mode=False):
    """Per axis, the position that each (output, tap) reads; and the padding."""
    strides, dilations = _per_axis(stride, len(sizes)), _per_axis(dilation, len(sizes))
    spans = [d * (k - 1) + 1 for k, d in zip(window, dilations, strict=True)]
    pairs = _padding(padding, sizes, spans, strides)
    positions = []
    for n, span, s, d, (low, high) in zip(sizes, spans, strides, dilations, pairs, strict=True):
        starts = list(range(-low, n + high - span + 1, s))
        if ceil_mode and not starts:
            starts = [-low]
        elif ceil_mode and starts[-1] + span < n + high and starts[-1] + s < n:
            starts.append(starts[-1] + s)
        positions.append(np.add.outer(np.array(starts, int), np.arange(0, span, d)))
    return positions, pairs


def _flat(positions, sizes):
    """`(*outputs, taps)` flat indices into `sizes`, with -1 for a position outside."""
    rank = len(sizes)
    index, inside = 0, True
    for axis, (p, n) in enumerate(zip(positions, sizes, strict=True)):
        p = np.expand_dims(p, [a for a in range(2 * rank) if a % rank != axis])
        index, inside = index * n + p, inside & (p >= 0) & (p < n)
    return np.where(inside, index, -1).reshape(*index.shape[:rank], math.prod(index.shape[rank:]))


def _sizes(x, rank):
    return x.shape[-rank - 1 : -1]


def _read(x, index, fill):
    """`(*batch, *outputs, taps, channels)` from channels-last data."""
    rank = index.ndim - 1
    flat = x.reshape(*x.shape[: -rank - 1], math.prod(_sizes(x, rank)), x.shape[-1])
    outside = np.full((*flat.shape[:-2], 1, x.shape[-1]), fill, x.dtype)
    return np.concatenate([flat, outside], -2)[..., index, :]


def _in_either_layout(rank_of):
    """Extends a channels-last function, whose `rank_of(arguments)` counts the spatial axes."""

    def decorate(fn):
        @functools.wraps(fn)
        def wrapped(*, layout="channels_last", **arguments):
            if layout == "channels_last":
                return fn(**arguments)
            rank = rank_of(arguments)
            for name in arguments.keys() & {"x", "y", "indices"}:
                arguments[name] = np.moveaxis(arguments[name], -rank - 1, -1)
            if "kernel" in arguments:
                arguments["kernel"] = np.moveaxis(arguments["kernel"], (0, 1), (-1, -2))
            result = fn(**arguments)
            if isinstance(result, tuple):
                return tuple(np.moveaxis(a, -1, -rank - 1) for a in result)
            return np.moveaxis(result, -1, -rank - 1)

        return wrapped

    return decorate


_convolution = _in_either_layout(lambda arguments: arguments["kernel"].ndim - 2)
_pool = _in_either_layout(lambda arguments: len(arguments["window"]))
_resize = _in_either_layout(lambda arguments: len(arguments["output_size"]))


def dense(x, kernel, bias=0, kernel_scale=1, kernel_zero_point=0):
    zero_point, scale = (
        np.repeat(values, len(kernel) // len(values), 0) if np.ndim(values) == 2 else values
        for values in (kernel_zero_point, kernel_scale)
    )
    kernel = (kernel - zero_point) * scale
    return np.einsum("...i,io->...o", x, kernel) + bias


_BORDERS = {
    "zeros": lambda p, n: p,
    "circular": lambda p, n: p % n,
    "replicate": lambda p, n: np.clip(p, 0, n - 1),
    "reflect": lambda p, n: n - 1 - abs(p % max(2 * n - 2, 1) - (n - 1)),
}


def _blocks(kernel, groups):
    *window, rows, columns = kernel.shape
    return kernel.reshape(math.prod(window), rows, groups, columns // groups)


@_convolution
def conv(x, kernel, bias=0, stride=1, padding="VALID", dilation=1, groups=1, padding_mode="zeros"):
    sizes = _sizes(x, kernel.ndim - 2)
    positions, _ = _place(sizes, kernel.shape[:-2], stride, padding, dilation)
    patches = _read(x, _flat(list(map(_BORDERS[padding_mode], positions, sizes)), sizes), 0)
    patches = patches.reshape(*patches.shape[:-1], groups, kernel.shape[-2])
    y = np.einsum("...tgi,tigo->...go", patches, _blocks(kernel, groups))
    return y.reshape(*y.shape[:-2], kernel.shape[-1]) + bias


@_convolution
def conv_transpose(
    x,
    kernel,
    bias=0,
    stride=1,
    padding="VALID",
    output_padding=0,
    dilation=1,
    groups=1,
    output_size=None,
):
    rank, window = kernel.ndim - 2, kernel.shape[:-2]
    n, s, d = (np.array(_per_axis(a, rank)) for a in (_sizes(x, rank), stride, dilation))
    if output_size is not None:
        sizes = _per_axis(output_size, rank)
    elif isinstance(padding, str) and padding != "VALID":
        sizes = n * s
    else:
        cut = np.sum(_padding(padding, n, window, s), 1)
        sizes = (n - 1) * s + d * (np.array(window) - 1) + 1 - cut + output_padding
    positions, _ = _place(sizes, window, stride, padding, dilation)
    index = _flat([p[:count] for p, count in zip(positions, n, strict=True)], sizes)
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    terms = np.einsum("...gi,togi->...tgo", grouped, _blocks(kernel, groups))
    batch, channels = x.shape[: -rank - 1], groups * kernel.shape[-2]
    y = np.zeros((*batch, math.prod(sizes) + 1, channels), terms.dtype)
    np.add.at(y, (..., index, slice(None)), terms.reshape(*terms.shape[:-2], channels))
    return y[..., :-1, :].reshape(*batch, *sizes, channels) + bias


def _windows(x, window, stride=None, padding="VALID", dilation=1, ceil_mode=False):
    """What each window reads, and how many of its taps lie within the padded input."""
    sizes = _sizes(x, len(window))
    stride = window if stride is None else stride
    positions, pairs = _place(sizes, window, stride, padding, dilation, ceil_mode)
    shifted = [p + low for p, (low, _) in zip(positions, pairs, strict=True)]
    padded = _flat(shifted, np.add(sizes, np.sum(pairs, 1)))
    return _flat(positions, sizes), (padded >= 0).sum(-1, keepdims=True)


@_pool
def max_pool(x, **placement):
    return _read(x, _windows(x, **placement)[0], -np.inf).max(-2)


@_pool
def max_pool_with_indices(x, **placement):
    index = _windows(x, **placement)[0]
    index = np.take_along_axis(index, np.argsort(index < 0, -1, kind="stable"), -1)
    patches = _read(x, index, -np.inf)
    choices = np.broadcast_to(index[..., None], patches.shape)
    winners = np.take_along_axis(choices, patches.argmax(-2, keepdims=True), -2)
    return patches.max(-2), winners[..., 0, :]


@_pool
def sum_pool(x, **placement):
    return _read(x, _windows(x, **placement)[0], 0).sum(-2)


@_pool
def avg_pool(x, count_include_pad=True, **placement):
    index, padded = _windows(x, **placement)
    count = padded if count_include_pad else (index >= 0).sum(-1, keepdims=True)
    return _read(x, index, 0).sum(-2) / np.maximum(count, 1)


@_pool
def lp_pool(x, p=2, **placement):
    return np.linalg.norm(_read(x, _windows(x, **placement)[0], 0), p, axis=-2)


@_resize
def max_unpool(y, indices, output_size):
    batch, channels, size = y.shape[: -len(output_size) - 1], y.shape[-1], math.prod(output_size)
    flat = (*batch, math.prod(_sizes(y, len(output_size))), channels)
    y, indices = y.reshape(flat), np.broadcast_to(indices, y.shape).reshape(flat)
    x = np.zeros((*batch, size, channels))
    for *example, entry, channel in np.ndindex(flat):
        index = indices[(*example, entry, channel)]
        if 0 <= index < size:
            x[(*example, index, channel)] = y[(*example, entry, channel)]
    return x.reshape(*batch, *output_size, channels)


def _adaptive(reduce, x, output_size):
    for axis, bins in enumerate(output_size, -len(output_size) - 1):
        n = x.shape[axis]
        bins = n if bins is None else bins
        spans = [range(i * n // bins, math.ceil((i + 1) * n / bins)) for i in range(bins)]
        x = np.stack([reduce(x.take(span, axis), axis) for span in spans], axis)
    return x


@_resize
def adaptive_avg_pool(x, output_size):
    return _adaptive(np.mean, x, output_size)


@_resize
def adaptive_max_pool(x, output_size):
    return _adaptive(np.max, x, output_size)
