"""For each entry of PyTorch's `op_db` that has a counterpart, the same call written with jaxact.

Each function takes PyTorch's arguments, with arrays for tensors. A bad call must reach jaxact,
whose error is what is tested. Where the bad argument is one that jaxact lacks, the call has no
counterpart.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxact

FIRST = {"layout": "channels_first"}


class NoCounterpart(Exception):
    """The call uses an option that jaxact's operators cannot express."""


def _per_axis(value, rank):
    """PyTorch repeats an int, or a sequence of one, over the spatial axes."""
    if isinstance(value, str):
        return value
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * rank if len(values) == 1 else values


def _each_per_axis(rank, **options):
    return {name: _per_axis(value, rank) for name, value in options.items()}


def _plain(activation):
    return lambda x, inplace=False: activation(x)


def _with_alpha(activation):
    return lambda x, alpha=1.0, inplace=False: activation(x, alpha)


def leaky_relu(x, negative_slope=0.01):
    return jaxact.leaky_relu(x, negative_slope)


def prelu(x, weight):
    if weight.size == 1:
        return jaxact.leaky_relu(x, weight.reshape(()))
    return jaxact.leaky_relu(x, weight.reshape(*weight.shape, *[1] * (x.ndim - 2)))


def rrelu(x, lower=1 / 8, upper=1 / 3, training=False):
    if training:
        raise NoCounterpart("random slopes")
    if lower > upper:
        raise NoCounterpart("a check of the slope's bounds")
    return jaxact.leaky_relu(x, (lower + upper) / 2)


def gelu(x, approximate="none"):
    return jaxact.gelu(x, {"none": False, "tanh": True}.get(approximate, approximate))


def glu(x, dim=-1):
    return jaxact.glu(x, dim)


def hardtanh(x, min_val=-1.0, max_val=1.0):
    if min_val >= max_val:
        raise NoCounterpart("bounds that span no interval")
    middle, radius = (max_val + min_val) / 2, (max_val - min_val) / 2
    return middle + radius * jaxact.hard_tanh((x - middle) / radius)


def softplus(x, beta=1.0, threshold=20.0):
    return jnp.where(beta * x > threshold, x, jaxact.softplus(beta * x) / beta)


def _softmax(operator, sign=1):
    # The only `dtype` among the samples is their own.
    return lambda x, dim, dtype=None, mask=None: operator(sign * x, dim, where=mask)


def linear(x, weight, bias=None):
    return jaxact.dense(x, weight.T, bias)


def conv(rank, x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    options = _each_per_axis(rank, stride=stride, padding=padding, dilation=dilation)
    return jaxact.conv(x, weight, bias, groups=groups, **options, **FIRST)


def conv_transpose(
    rank, x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
):
    options = _each_per_axis(
        rank, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )
    return jaxact.conv_transpose(x, weight, bias, groups=groups, **options, **FIRST)


def _windows(rank, window, stride, **options):
    stride = window if stride in (None, ()) else stride
    return _each_per_axis(rank, window=window, stride=stride, **options) | FIRST


def max_pool(
    rank, x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False
):
    pool = jaxact.max_pool_with_indices if return_indices else jaxact.max_pool
    options = _windows(rank, kernel_size, stride, padding=padding, dilation=dilation)
    return pool(x, ceil_mode=ceil_mode, **options)


def avg_pool(
    rank,
    x,
    kernel_size,
    stride=None,
    padding=0,
    ceil_mode=False,
    count_include_pad=True,
    divisor_override=None,
):
    options = _windows(rank, kernel_size, stride, padding=padding) | {"ceil_mode": ceil_mode}
    if divisor_override is None:
        return jaxact.avg_pool(x, count_include_pad=count_include_pad, **options)
    if divisor_override == 0:
        raise NoCounterpart("a check of divisor_override")
    return jaxact.sum_pool(x, **options) / divisor_override


def adaptive_avg_pool(rank, x, output_size):
    return jaxact.adaptive_avg_pool(x, _per_axis(output_size, rank), **FIRST)


def adaptive_max_pool(rank, x, output_size, return_indices=False):
    if return_indices:
        raise NoCounterpart("the indices of an adaptive pool")
    return jaxact.adaptive_max_pool(x, _per_axis(output_size, rank), **FIRST)


def interpolate_area(x, size=None, scale_factor=None, **unused):
    if size is None:
        size = np.multiply(x.shape[2:], scale_factor).astype(int).tolist()
    return adaptive_avg_pool(x.ndim - 2, x, size)


def max_unpool(rank, x, indices, kernel_size, stride=None, padding=0, output_size=None):
    if output_size is None:
        options = _windows(rank, kernel_size, stride, padding=padding)
        window, stride, padding = (np.array(options[k]) for k in ("window", "stride", "padding"))
        output_size = (np.subtract(x.shape[-rank:], 1) * stride + window - 2 * padding).tolist()
    return jaxact.max_unpool(x, indices, tuple(output_size[-rank:]), **FIRST)


def _updated(running_mean, running_var, stats, momentum):
    """What PyTorch writes into the running statistics, through which it passes no gradient."""
    if running_mean is None:
        return None, None
    stats = jax.lax.stop_gradient(stats)
    return jaxact.update_running_stats(
        running_mean, running_var, stats, momentum=1 - momentum, unbiased=True
    )


def batch_norm(
    x, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
):
    if training:
        y, stats = jaxact.batch_norm(x, weight, bias, axis=1, eps=eps)
        return y, *_updated(running_mean, running_var, stats, momentum)
    y = jaxact.batch_norm_inference(x, running_mean, running_var, weight, bias, axis=1, eps=eps)
    return y, running_mean, running_var


def native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    return batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)


def batch_norm_legit(x, weight, bias, running_mean, running_var, training, momentum=None, eps=None):
    if eps is None:  # The overload without statistics, whose last three arguments come earlier.
        return native_batch_norm(x, weight, bias, None, None, running_mean, running_var, training)
    return native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)


def batch_norm_with_update(x, weight, bias, running_mean, running_var, momentum, eps):
    return batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)


def instance_norm(
    x,
    running_mean=None,
    running_var=None,
    weight=None,
    bias=None,
    use_input_stats=True,
    momentum=0.1,
    eps=1e-5,
):
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    y = jaxact.group_norm(x, x.shape[1], weight, bias, eps=eps, **FIRST)
    each = jax.vmap(lambda example: jaxact.batch_norm(example, axis=0)[1])(x)
    stats = jax.tree.map(lambda statistic: statistic.mean(0), each)
    return y, *_updated(running_mean, running_var, stats, momentum)


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    return jaxact.group_norm(x, num_groups, weight, bias, eps=eps, **FIRST)


def native_group_norm(x, weight, bias, batch, channels, size, num_groups, eps):
    return group_norm(x, num_groups, weight, bias, eps)


def _last_axes(x, normalized_shape):
    """jaxact takes the axes, and has no sizes to check against x's."""
    rank = len(normalized_shape)
    if x.shape[x.ndim - rank :] != tuple(normalized_shape):
        raise NoCounterpart("a check of normalized_shape")
    return tuple(range(-rank, 0))


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    return jaxact.layer_norm(x, weight, bias, axis=_last_axes(x, normalized_shape), eps=eps)


def rms_norm(x, normalized_shape, weight=None, eps=2.0**-52):
    return jaxact.rms_norm(x, weight, axis=_last_axes(x, normalized_shape), eps=eps)


def local_response_norm(x, size, alpha=1e-4, beta=0.75, k=1.0):
    return jaxact.lrn(x, size, alpha=alpha, beta=beta, k=k, axis=1)


_SPATIAL = [
    *(conv, conv_transpose),
    *(max_pool, avg_pool, adaptive_avg_pool, adaptive_max_pool, max_unpool),
]
_SAME_NAME = [
    *(leaky_relu, prelu, rrelu, gelu, glu, hardtanh, softplus, linear),
    *(batch_norm, instance_norm, group_norm, layer_norm, rms_norm, local_response_norm),
]

# By an entry's name without "nn.functional.". A name stands for all of its variants.
CALLS = {
    **{f"{fn.__name__}{rank}d": partial(fn, rank) for fn in _SPATIAL for rank in (1, 2, 3)},
    **{fn.__name__: fn for fn in _SAME_NAME},
    **{
        name: _plain(getattr(jaxact, name))
        for name in ("relu", "relu6", "selu", "silu", "mish", "sigmoid", "tanh", "softsign")
    },
    "elu": _with_alpha(jaxact.elu),
    "celu": _with_alpha(jaxact.celu),
    "logsigmoid": _plain(jaxact.log_sigmoid),
    "hardsigmoid": _plain(jaxact.hard_sigmoid),
    "hardswish": _plain(jaxact.hard_swish),
    "softmax": _softmax(jaxact.softmax),
    "log_softmax": _softmax(jaxact.log_softmax),
    "softmin": _softmax(jaxact.softmax, -1),
    "masked.softmax": _softmax(jaxact.softmax),
    "masked.log_softmax": _softmax(jaxact.log_softmax),
    "masked.softmin": _softmax(jaxact.softmax, -1),
    "torch.ops.aten._safe_softmax.default": _softmax(jaxact.softmax),
    "interpolate.area": interpolate_area,
    "native_batch_norm": native_batch_norm,
    "_native_batch_norm_legit": batch_norm_legit,
    "_batch_norm_with_update": batch_norm_with_update,
    "native_group_norm": native_group_norm,
    "native_layer_norm": layer_norm,
}
