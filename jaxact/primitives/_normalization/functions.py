"""The public functions of batch, layer, RMS and group normalisation."""

from collections.abc import Hashable

import jax
from jax import Array

from jaxact.primitives._activations.registry import read_activation
from jaxact.primitives._core.arguments import Operand, as_array, as_arrays
from jaxact.primitives._normalization import programs
from jaxact.primitives._normalization.programs import BatchStats
from jaxact.shapes import _normalization as shapes
from jaxact.shapes._core.arguments import Axes, axes_from_end, axis_from_end, flag, real
from jaxact.shapes._core.layouts import Layout, is_channels_first
from jaxact.shapes._core.operands import expect


def batch_norm(
    x: Operand,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    eps: float | Array = 1e-5,
    where: Operand | None = None,
    axis_name: Hashable | None = None,
    activation: str | None = None,
) -> tuple[Array, BatchStats]:
    """`(x - mean) / sqrt(var + eps) * scale + bias` by the batch's own statistics, and those.

    `axis` is the channel axis; all others are reduced. Only entries that are true in `where` count,
    though the others are normalised too. With `axis_name`, the statistics span that axis of
    `shard_map` or `vmap`. They are float32 or wider, and differentiable. `activation` is as in
    `dense`.

    >>> y, stats = jaxact.batch_norm([[9999.0], [10001.0]], eps=0)
    >>> print(y[:, 0], stats.mean, stats.var)
    [-1.  1.] [10000.] [1.]
    """
    name = "batch_norm"
    x, (scale, bias, where) = as_array(name, x), as_arrays(name, scale, bias, where)
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    axis = axis_from_end(name, axis, x.shape)
    eps, following = _read_eps(name, eps), read_activation(name, activation)
    return programs.batch_norm(x, scale, bias, where, eps, axis, axis_name, following)


def batch_norm_inference(
    x: Operand,
    mean: Operand,
    var: Operand,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    eps: float | Array = 1e-5,
    activation: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * scale + bias` by given statistics along the channel `axis`.

    `activation` is as in `dense`.

    >>> print(jaxact.batch_norm_inference([[3.0], [5.0]], [1.0], [4.0], eps=0)[:, 0])
    [1. 2.]
    """
    name = "batch_norm_inference"
    x, mean, var = (as_array(name, operand) for operand in (x, mean, var))
    eps = _read_eps(name, eps)
    axis = axis_from_end(name, axis, x.shape)
    parameters, following = as_arrays(name, scale, bias), read_activation(name, activation)
    return programs.batch_norm_inference(x, mean, var, *parameters, eps, axis, following)


def update_running_stats(
    mean: Operand,
    var: Operand,
    stats: BatchStats,
    *,
    momentum: float | Array = 0.9,
    unbiased: bool = False,
) -> tuple[Array, Array]:
    """The running mean and variance after a batch: `momentum * old + (1 - momentum) * new`.

    `unbiased` scales the batch's variance by `count / (count - 1)` if `count > 1`. A channel whose
    count is 0 keeps its values.

    >>> _, stats = jaxact.batch_norm([[1.0], [3.0]])
    >>> print(*jaxact.update_running_stats([0.0], [3.0], stats, momentum=0.5))
    [1.] [2.]
    """
    name = "update_running_stats"
    if not isinstance(stats, tuple | list) or len(stats) != len(BatchStats._fields):
        raise TypeError(f"{name}: stats must be the BatchStats that batch_norm returns.")
    mean, var = as_array(name, mean), as_array(name, var)
    stats = BatchStats(*(as_array(name, statistic) for statistic in stats))
    if not isinstance(momentum, jax.core.Tracer):
        momentum = real(name, "momentum", momentum)
        if not 0 <= momentum <= 1:
            raise ValueError(f"{name}: momentum must lie between 0 and 1, got {momentum}.")
    unbiased = flag(name, "unbiased", unbiased)
    return programs.update_running_stats(mean, var, stats, momentum, 1 - momentum, unbiased)


def layer_norm(
    x: Operand,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    axis: Axes = -1,
    eps: float | Array = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * scale + bias`, with the statistics taken over `axis`.

    `axis` is an int or a tuple, and `scale` and `bias` have the shape of those axes. With more axes
    than those, they broadcast against x as in NumPy.

    >>> print(jaxact.layer_norm([1e7, 1e7 + 2], eps=0))
    [-1.  1.]
    """
    name = "layer_norm"
    x, parameters = as_array(name, x), as_arrays(name, scale, bias)
    axes = axes_from_end(name, axis, x.shape)
    return programs.layer_norm(x, *parameters, _read_eps(name, eps), axes)


def rms_norm(
    x: Operand, scale: Operand | None = None, *, axis: Axes = -1, eps: float | Array = 1e-6
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * scale`, with the mean taken over `axis`.

    `axis` and `scale` are as in `layer_norm`.

    >>> print(jaxact.rms_norm([2.0**100, -(2.0**100)]))
    [ 1. -1.]
    """
    name = "rms_norm"
    x, parameters = as_array(name, x), as_arrays(name, scale)
    axes = axes_from_end(name, axis, x.shape)
    return programs.rms_norm(x, *parameters, _read_eps(name, eps), axes)


def group_norm(
    x: Operand,
    groups: int,
    scale: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float | Array = 1e-5,
    layout: Layout = "channels_last",
    activation: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * scale + bias` within each example and group of channels.

    `x` has one batch axis, and `scale` and `bias` have one entry per channel. `activation` is as in
    `dense`.

    >>> print(jaxact.group_norm([[1.0, 3.0, 10.0, 30.0]], 2, eps=0).round(4))
    [[-1.  1. -1.  1.]]
    """
    name = "group_norm"
    x, parameters = as_array(name, x), as_arrays(name, scale, bias)
    channels_first = is_channels_first(name, layout)
    shape = shapes.grouped_shape(x.shape, groups, channels_first)
    eps, following = _read_eps(name, eps), read_activation(name, activation)
    return programs.group_norm(x, *parameters, eps, shape, channels_first, following)


def _read_eps(name: str, eps: float | Array) -> float | Array:
    if isinstance(eps, jax.core.Tracer):
        expect(name, "eps", eps, ())
        return eps
    eps = real(name, "eps", eps)
    if eps < 0:
        raise ValueError(f"{name}: eps must not be negative, got {eps}.")
    return eps
