"""Each normalisation as a jitted arrangement of the primitives, for checked arguments."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.arrays import to_rank, widen
from jaxact.lowering._core.setting import is_inline
from jaxact.lowering._normalization.devices import across_devices
from jaxact.lowering._normalization.operands import Coefficients, Moments
from jaxact.lowering._normalization.portable import count_entries, deviation
from jaxact.primitives._core.arguments import as_float, as_mask
from jaxact.primitives._core.avals import weak_like
from jaxact.primitives._core.derivatives import rounded_once
from jaxact.primitives._core.operator import Operator
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced, spread
from jaxact.primitives._normalization import operators
from jaxact.primitives._normalization.operators import measure, standardizing
from jaxact.shapes import _normalization as shapes
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.operands import check_broadcasts, expect
from jaxact.shapes._core.sizes import Shape, other_axes, reduced_shape


class BatchStats(NamedTuple):
    """The statistics of a batch, each a float for each channel.

    Attributes:
      mean: the mean.
      var: the biased variance.
      count: the number of entries that counted.

    Examples:
      >>> print(jaxact.batch_norm([[1.0], [3.0]])[1].count)
      [2.]
    """

    mean: Array
    var: Array
    count: Array  # type: ignore[assignment]  # The name hides tuple.count.


jax.export.register_namedtuple_serialization(BatchStats, serialized_name="jaxact.BatchStats")


def _parameter(name: str, argument: str, value: Array, x: Array, axes: Sequence[int]) -> Array:
    """A parameter that varies along `axes`, at x's rank and in the type of its statistics."""
    value = as_float(name, value).astype(accumulator_type(x.dtype))
    shape = shapes.parameter_shape(name, argument, value.shape, x.shape, axes)
    return spread(value, x, shape)


def _scale_and_bias(
    name: str, scale: Array | None, bias: Array | None, x: Array, axes: Sequence[int]
) -> tuple[Array | None, Array | None]:
    return (
        None if scale is None else _parameter(name, "scale", scale, x, axes),
        None if bias is None else _parameter(name, "bias", bias, x, axes),
    )


def _apply(
    affine: Operator,
    x: Array,
    coefficients: Coefficients,
    axes: tuple[int, ...],
    narrow_dtype: np.dtype,
    activation: Following | None,
) -> Array:
    """Applies an affine map that is constant along `axes`, but for those where it is spread."""
    alike = jnp.broadcast_arrays(*coefficients)
    axes = tuple(axis for axis in axes if alike[0].shape[axis] == 1)
    full = [jnp.broadcast_to(a, reduced_shape(x.shape, axes)) for a in alike]
    call = partial(affine, x, *full, axes=axes, dtype=x.dtype)
    if activation is None:
        return call(narrow_dtype=narrow_dtype)
    # Only through a clamp does a cotangent stay exact in the narrow type.
    exact_in = narrow_dtype if activation.is_clamp else accumulator_type(narrow_dtype)
    return call(narrow_dtype=exact_in, activation=activation)


def _is_apart(scale: Array | None, bias: Array | None) -> bool:
    """Inline, a scale and a bias are steps of their own, which is how K-FAC finds them."""
    return is_inline() and (scale is not None or bias is not None)


def _apply_apart(
    name: str,
    x: Array,
    normalized: Array,
    parameters: tuple[Array | None, Array | None],
    axis: int,
    activation: Following | None,
) -> Array:
    scale, bias = _scale_and_bias(name, *parameters, x, [axis])
    y = normalized if scale is None else normalized * scale
    y = y if bias is None else y + bias
    return weak_like((y if activation is None else activation(y)).astype(x.dtype), x)


def _is_one_entry(shape: Shape, axes: Sequence[int]) -> bool:
    return all(shape[axis] == 1 for axis in axes)


def _only_bias(y: Array, bias: Array | None) -> Array:
    """`y`, where it is the norm of a single entry, with derivatives that are exact.

    That is the bias, or NaN. Its gradient by x would be the difference of two equal terms of size
    `1 / sqrt(eps)`, each rounded in its own way.
    """
    zero = lax.stop_gradient(widen(y)) * 0
    return (zero if bias is None else zero + bias).astype(y.dtype)


@jitted("axis", "axis_name", "activation")
@accepts_reduced("batch_norm")
def batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    where: Array | None,
    eps: Array,
    axis: int,
    axis_name: Hashable | None,
    activation: Following | None,
) -> tuple[Array, BatchStats]:
    name = "batch_norm"
    x, axes = as_float(name, x), other_axes(x.ndim, [axis])
    if _is_apart(scale, bias):
        y, stats = batch_norm(widen(x), None, None, where, eps, axis, axis_name, None)
        return _apply_apart(name, x, y, (scale, bias), axis, activation), stats
    if activation is not None and (where is not None or _is_one_entry(x.shape, axes)):
        y, stats = batch_norm(widen(x), scale, bias, where, eps, axis, axis_name, None)
        return weak_like(activation(y).astype(x.dtype), x), stats
    mask = None if where is None else as_mask(name, where, x.shape)
    dtype = x.dtype

    def run(
        x: Array, mask: Array | None, eps: Array, scale: Array | None, bias: Array | None
    ) -> tuple[Array, BatchStats]:
        moments = measure(x, eps, mask, axes=axes, narrow_dtype=dtype)
        count = jnp.zeros_like(moments.var) + count_entries(x.shape, mask, axes, moments.var.dtype)
        if axis_name is not None:
            moments, count = across_devices(moments, count, axis_name)
        prescale, center, mean, var = moments
        coefficients = standardizing(moments, eps, scale, bias)

        def normalize(x: Array) -> Array:
            return _apply(operators.batch_norm, x, coefficients, axes, dtype, activation)

        if mask is None:
            y = normalize(x)
        else:
            # A masked NaN times its zero cotangent would reach the gradient of every other entry.
            harmless = mask | jnp.isfinite(deviation(x, prescale, center))
            y = normalize(jnp.where(harmless, x, center.astype(x.dtype)))
            y = jnp.where(harmless, y, lax.stop_gradient(normalize(x)))
        if mask is not None or _is_one_entry(x.shape, axes):
            alone = count == 1 if mask is None else mask & (count == 1)
            y = jnp.where(alone, _only_bias(y, bias), y)
        inverse = 1 / prescale
        stats = center + mean * inverse, var * inverse * inverse, count
        return y, BatchStats(*(jnp.squeeze(statistic, axes) for statistic in stats))

    y, stats = rounded_once(run, x, mask, eps, *_scale_and_bias(name, scale, bias, x, [axis]))
    return weak_like(y, x), stats


@jitted("axis", "activation")
@accepts_reduced("batch_norm_inference", as_they_are=["mean", "var", "scale", "bias"])
def batch_norm_inference(
    x: Array,
    mean: Array,
    var: Array,
    scale: Array | None,
    bias: Array | None,
    eps: Array,
    axis: int,
    activation: Following | None,
) -> Array:
    name = "batch_norm_inference"
    x = as_float(name, x)
    if _is_apart(scale, bias):
        y = batch_norm_inference(widen(x), mean, var, None, None, eps, axis, None)
        return _apply_apart(name, x, y, (scale, bias), axis, activation)
    mean, var = _parameter(name, "mean", mean, x, [axis]), _parameter(name, "var", var, x, [axis])
    center = lax.stop_gradient(jnp.where(jnp.isfinite(mean), mean, 0.0))
    moments = Moments(jnp.ones_like(center), center, mean - center, var)
    coefficients = standardizing(moments, eps, *_scale_and_bias(name, scale, bias, x, [axis]))
    axes = other_axes(x.ndim, [axis])
    y = _apply(operators.batch_norm, x, coefficients, axes, x.dtype, activation)
    return weak_like(y, x)


@jitted("unbiased")
@accepts_reduced("update_running_stats")
def update_running_stats(
    mean: Array,
    var: Array,
    stats: BatchStats,
    keep: Array,
    take: Array,
    unbiased: bool,
) -> tuple[Array, Array]:
    batch_mean, batch_var, count = stats
    name = "update_running_stats"
    for argument, operand in (("mean", mean), ("var", var), ("stats.var", batch_var)):
        expect(name, argument, operand, batch_mean.shape)
    batch_var = widen(as_float(name, batch_var))
    check_broadcasts(name, "stats.count", count.shape, batch_mean.shape)
    count = to_rank(count.astype(batch_var.dtype), batch_mean.ndim)
    if unbiased:
        batch_var = batch_var * (count / jnp.where(count > 1, count - 1, jnp.maximum(count, 1)))

    def blend(old: Array, new: Array) -> Array:
        old, new = widen(as_float(name, old)), widen(as_float(name, new))
        # A weight of 0 must also discard an infinite variance.
        blended = jnp.where(keep == 0, 0, keep * old) + jnp.where(take == 0, 0, take * new)
        return jnp.where(count == 0, old, blended)

    return blend(mean, batch_mean), blend(var, batch_var)


def _row_parameter(name: str, argument: str, value: Array, x: Array, axes: Sequence[int]) -> Array:
    value = as_float(name, value).astype(accumulator_type(x.dtype))
    shape = shapes.row_parameter_shape(name, argument, value.shape, x.shape, axes)
    return spread(value, x, shape)


def _row_operands(
    name: str, x: Array, eps: Array, scale: Array | None, axes: Sequence[int]
) -> list[Array]:
    """What layer and RMS normalisation both take."""
    x = as_float(name, x)
    wide = accumulator_type(x.dtype)
    scale = jnp.ones((), wide) if scale is None else scale
    return [x, jnp.asarray(eps, wide), _row_parameter(name, "scale", scale, x, axes)]


@jitted("axes")
@accepts_reduced("layer_norm", as_they_are=["scale", "bias"])
def layer_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    eps: Array,
    axes: tuple[int, ...],
) -> Array:
    x, eps, scale = _row_operands("layer_norm", x, eps, scale, axes)
    # Unlike 0, adding -0 changes no value.
    bias = jnp.full((), -0.0, scale.dtype) if bias is None else bias
    bias = _row_parameter("layer_norm", "bias", bias, x, axes)
    y = operators.layer_norm(x, eps, scale, bias, axes=axes, centered=True)
    return weak_like(_only_bias(y, bias) if _is_one_entry(x.shape, axes) else y, x)


@jitted("axes")
@accepts_reduced("rms_norm", as_they_are=["scale"])
def rms_norm(x: Array, scale: Array | None, eps: Array, axes: tuple[int, ...]) -> Array:
    x, eps, scale = _row_operands("rms_norm", x, eps, scale, axes)
    y = operators.rms_norm(x, eps, scale, axes=axes, centered=False)
    return weak_like(y, x)


@jitted("grouped_shape", "channels_first", "activation")
@accepts_reduced("group_norm", as_they_are=["scale", "bias"])
def group_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    eps: Array,
    grouped_shape: Shape,
    channels_first: bool,
    activation: Following | None,
) -> Array:
    name = "group_norm"
    x = as_float(name, x)
    dtype, rank = x.dtype, x.ndim
    channel = 1 - rank if channels_first else -1
    if _is_apart(scale, bias):
        y = group_norm(widen(x), None, None, eps, grouped_shape, channels_first, None)
        return _apply_apart(name, x, y, (scale, bias), channel, activation)
    # The axes of the grouped data that count the examples and the groups.
    example, group = -rank - 1, channel - 1
    per_channel = reduced_shape(grouped_shape, other_axes(rank + 1, [example, group, channel]))
    pixels = other_axes(rank, [-rank, channel])

    def run(x: Array, eps: Array, scale: Array | None, bias: Array | None) -> Array:
        axes = other_axes(rank + 1, [example, group])
        moments = measure(x.reshape(grouped_shape), eps, axes=axes, narrow_dtype=dtype)
        # Per channel, the statistics apply to x as it is, just as the scale and bias do.
        merged = reduced_shape(x.shape, pixels)
        moments = Moments(*(jnp.broadcast_to(a, per_channel).reshape(merged) for a in moments))
        coefficients = standardizing(moments, eps, scale, bias)
        if not _is_one_entry(grouped_shape, axes):
            return _apply(operators.group_norm, x, coefficients, pixels, dtype, activation)
        y = _only_bias(
            _apply(operators.group_norm, widen(x), coefficients, pixels, dtype, None), bias
        )
        return (y if activation is None else activation(y)).astype(x.dtype)

    return weak_like(
        rounded_once(run, x, eps, *_scale_and_bias(name, scale, bias, x, [channel])), x
    )
