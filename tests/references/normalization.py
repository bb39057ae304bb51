"""The normalisations and softmax in NumPy, by their textbook formulas."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple


def _along(parameter, x, axis):
    """A parameter that varies along `axis`, made to broadcast against x."""
    axes = normalize_axis_tuple(axis, x.ndim)
    if np.ndim(parameter) > len(axes):
        return parameter
    shape = [n if a in axes else 1 for a, n in enumerate(x.shape)]
    return np.reshape(parameter, shape) if np.ndim(parameter) else parameter


def batch_norm_inference(x, mean, var, scale=1, bias=0, axis=-1, eps=1e-5):
    mean, var, scale, bias = (_along(a, x, axis) for a in (mean, var, scale, bias))
    return (x - mean) / np.sqrt(var + eps) * scale + bias


def batch_norm(x, scale=1, bias=0, axis=-1, eps=1e-5, where=True):
    others = tuple(a for a in range(x.ndim) if a != axis % x.ndim)
    where = np.broadcast_to(where, x.shape)
    count = where.sum(others, float)
    mean = x.sum(others, where=where) / np.maximum(count, 1)
    var = np.square(x - _along(mean, x, axis)).sum(others, where=where) / np.maximum(count, 1)
    return batch_norm_inference(x, mean, var, scale, bias, axis, eps), mean, var, count


def update_running_stats(mean, var, batch_mean, batch_var, count, momentum=0.9, unbiased=False):
    if unbiased:
        batch_var = batch_var * np.where(count > 1, count / np.maximum(count - 1, 1), 1)
    return tuple(
        np.where(count > 0, momentum * old + (1 - momentum) * new, old)
        for old, new in ((mean, batch_mean), (var, batch_var))
    )


def rms_norm(x, scale=1, axis=-1, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, axis, keepdims=True) + eps) * _along(scale, x, axis)


def layer_norm(x, scale=1, bias=0, axis=-1, eps=1e-5):
    return rms_norm(x - x.mean(axis, keepdims=True), scale, axis, eps) + _along(bias, x, axis)


def group_norm(x, groups, scale=1, bias=0, eps=1e-5, layout="channels_last"):
    axis = 1 if layout == "channels_first" else -1
    parts = [
        layer_norm(a, axis=tuple(range(1, x.ndim)), eps=eps) for a in np.split(x, groups, axis)
    ]
    return np.concatenate(parts, axis) * _along(scale, x, axis) + _along(bias, x, axis)


def lrn(x, size, alpha=1e-4, beta=0.75, k=1.0, axis=-1):
    n = x.shape[axis]
    spans = [range(max(i - size // 2, 0), min(i + (size + 1) // 2, n)) for i in range(n)]
    squares = np.stack([np.square(x.take(span, axis)).sum(axis) for span in spans], axis)
    return x / (k + alpha / size * squares) ** beta


def log_softmax(x, axis=-1, where=True, temperature=1.0):
    logits = np.where(where, x / temperature, -np.inf)
    total = np.logaddexp.reduce(logits, axis, keepdims=True)
    return np.where(logits == -np.inf, -np.inf, logits - total)


def softmax(x, **options):
    return np.exp(log_softmax(x, **options))
