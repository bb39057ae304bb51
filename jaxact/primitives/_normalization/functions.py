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
    """`(x - mean) / sqrt(var + eps) * scale + bias`, by the batch's own statistics.

    Args:
      x: a real array.
      scale: one entry for each channel.
      bias: one entry for each channel.
      axis: the channel axis. The statistics span all others.
      eps: a number that is not negative. It may be traced.
      where: booleans that broadcast to `x`. Only entries where it is true count, though the others
        are normalised too.
      axis_name: an axis of `shard_map` or `vmap` that the statistics also span.
      activation: the name of an activation to apply to the result, other than `"glu"`.

    Returns:
      The normalised array and its `BatchStats`, which are float32 or wider, and differentiable.

    Raises:
      ShapeError: if `axis` or another array does not fit `x`.
      ValueError: if `eps` is negative or the activation is unknown.
      TypeError: if an array is complex, or `where` has floats.

    Examples:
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
    """`(x - mean) / sqrt(var + eps) * scale + bias`, by given statistics.

    Args:
      x: a real array.
      mean: one entry for each channel.
      var: one entry for each channel.
      scale: one entry for each channel.
      bias: one entry for each channel.
      axis: the channel axis.
      eps: a number that is not negative. It may be traced.
      activation: the name of an activation to apply to the result, other than `"glu"`.

    Returns:
      An array of `x`'s shape and float type.

    Raises:
      ShapeError: if `axis` or another array does not fit `x`.
      ValueError: if `eps` is negative or the activation is unknown.
      TypeError: if an array is complex.

    Examples:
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

    A channel whose count is 0 keeps its values.

    Args:
      mean: the running mean so far.
      var: the running variance so far.
      stats: the batch's, as `batch_norm` returns them.
      momentum: the weight of the old values, from 0 to 1.
      unbiased: whether to scale the batch's variance by `count / (count - 1)`, where `count > 1`.

    Returns:
      The new running mean and variance.

    Raises:
      ShapeError: if `mean` or `var` does not fit `stats`.
      ValueError: if `momentum` is out of range.
      TypeError: if `stats` is not a `BatchStats` or another triple.

    Examples:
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

    Args:
      x: a real array.
      scale: has the shape of the axes in `axis`. With more axes than those, it broadcasts against
        `x` as in NumPy.
      bias: follows the same rule as `scale`.
      axis: an int, a sequence of them, or None for all axes.
      eps: a number that is not negative. It may be traced.

    Returns:
      An array of `x`'s shape and float type.

    Raises:
      ShapeError: if `axis` or another array does not fit `x`.
      ValueError: if `eps` is negative.
      TypeError: if an array is complex.

    Examples:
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

    Args:
      x: a real array.
      scale: has the shape of the axes in `axis`. With more axes than those, it broadcasts against
        `x` as in NumPy.
      axis: an int, a sequence of them, or None for all axes.
      eps: a number that is not negative. It may be traced.

    Returns:
      An array of `x`'s shape and float type.

    Raises:
      ShapeError: if `axis` or another array does not fit `x`.
      ValueError: if `eps` is negative.
      TypeError: if an array is complex.

    Examples:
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

    Args:
      x: `(batch, *spatial, C)`, or channels-first `(batch, C, *spatial)`.
      groups: the number of groups.
      scale: one entry for each channel.
      bias: one entry for each channel.
      eps: a number that is not negative. It may be traced.
      layout: `"channels_last"` or `"channels_first"`.
      activation: the name of an activation to apply to the result, other than `"glu"`.

    Returns:
      An array of `x`'s shape and float type.

    Raises:
      ShapeError: if `groups` does not divide the channels, or `scale` or `bias` does not fit them.
      ValueError: if `eps` is negative, or the layout or the activation is unknown.
      TypeError: if an array is complex.

    Examples:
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
