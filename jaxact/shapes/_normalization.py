"""The shape rules of the normalisations."""

from collections.abc import Sequence

import numpy as np

from jaxact.shapes._core.arguments import integer
from jaxact.shapes._core.axes import Abstract, reduced_axes, shared_axes
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import check_broadcasts, expect, expect_kind
from jaxact.shapes._core.sizes import Shape


def parameter_shape(name: str, argument: str, given: Shape, x: Shape, axes: Sequence[int]) -> Shape:
    """Checks a parameter that varies along `axes` of x; returns its shape at x's rank."""
    wanted = tuple(x[axis] for axis in axes)
    if given not in ((), wanted):
        where = f"axis {axes[0]}" if len(axes) == 1 else f"axes {tuple(axes)}"
        raise ShapeError(
            f"{name}: {argument} must have shape {wanted} ({where} of x, whose shape is {x}), got "
            f"{given}. Is the axis or layout right?"
        )
    return tuple(x[axis] if given and axis in axes else 1 for axis in range(-len(x), 0))


def row_parameter_shape(
    name: str, argument: str, given: Shape, x: Shape, axes: Sequence[int]
) -> Shape:
    """The same for layer and RMS norm, where one with more axes than `axes` broadcasts."""
    if len(given) <= len(axes):
        return parameter_shape(name, argument, given, x, axes)
    check_broadcasts(name, argument, given, x)
    return (1,) * (len(x) - len(given)) + given


def grouped_shape(x: Shape, groups: int, channels_first: bool) -> Shape:
    """x's shape with the channel axis split into (groups, channels per group)."""
    groups = integer("group_norm", "groups", groups, least=1)
    if len(x) < 2:
        raise ShapeError(
            f"group_norm: x must have rank 2 or more, with a batch axis and a channel axis, got "
            f"shape {x}."
        )
    axis = 1 if channels_first else len(x) - 1
    if x[axis] % groups != 0:
        raise ShapeError(
            f"group_norm: groups={groups} does not divide the {x[axis]} channels of x (axis {axis} "
            f"of {x}). Is the layout right?"
        )
    return (*x[:axis], groups, x[axis] // groups, *x[axis + 1 :])


# The rules of the primitives. A statistic has x's shape, with size 1 along the reduced `axes`.


def _statistic(x: Abstract, axes: Sequence[int]) -> Abstract:
    return Abstract(reduced_axes(x.axes, axes), accumulator_type(x.dtype))


def _expect_statistics(name: str, x: Abstract, axes: Sequence[int], **operands: Abstract) -> None:
    statistic = _statistic(x, axes)
    for argument, operand in operands.items():
        expect(name, argument, operand, statistic.shape, statistic.dtype)


def moments(
    name: str,
    x: Abstract,
    least_spread: Abstract,
    mask: Abstract | None = None,
    *,
    axes: Sequence[int],
    **_: object,
) -> list[Abstract]:
    """`prescale`, `center`, `mean` and `var`."""
    expect(name, "least_spread", least_spread, (), accumulator_type(x.dtype))
    if mask is not None:
        expect(name, "where", mask, x.shape, np.bool_)
        x = Abstract(shared_axes(x.axes, mask.axes), x.dtype)
    return [_statistic(x, axes)] * 4


def affine(
    name: str,
    x: Abstract,
    prescale: Abstract,
    center: Abstract,
    slope: Abstract,
    intercept: Abstract,
    *,
    axes: Sequence[int],
    dtype: np.dtype,
    **_: object,
) -> Abstract:
    _expect_statistics(
        name, x, axes, prescale=prescale, center=center, slope=slope, intercept=intercept
    )
    operands = (x, prescale, center, slope, intercept)
    return Abstract(shared_axes(*(operand.axes for operand in operands)), dtype)


def affine_gradient(
    name: str,
    dy: Abstract,
    x: Abstract,
    prescale: Abstract,
    center: Abstract,
    *,
    axes: Sequence[int],
    **_: object,
) -> list[Abstract]:
    """The cotangents of `slope` and `intercept`."""
    expect_kind(name, np.inexact, dy=dy, x=x)
    expect(name, "dy", dy, x.shape)
    _expect_statistics(name, x, axes, prescale=prescale, center=center)
    data = Abstract(shared_axes(dy.axes, x.axes, prescale.axes, center.axes), x.dtype)
    return [_statistic(data, axes)] * 2


def _expect_parameter(name: str, argument: str, parameter: Abstract, x: Abstract) -> None:
    check_broadcasts(name, argument, parameter.shape, x.shape)
    expect(name, argument, parameter, parameter.shape, accumulator_type(x.dtype))


def rms_norm(
    name: str, x: Abstract, eps: Abstract, scale: Abstract, *, axes: Sequence[int], **_: object
) -> list[Abstract]:
    """The result, and the four coefficients that standardise each row."""
    expect_kind(name, np.floating, x=x)
    expect(name, "eps", eps, (), accumulator_type(x.dtype))
    _expect_parameter(name, "scale", scale, x)
    return [Abstract(shared_axes(x.axes, scale.axes), x.dtype), *[_statistic(x, axes)] * 4]


def layer_norm(
    name: str,
    x: Abstract,
    eps: Abstract,
    scale: Abstract,
    bias: Abstract,
    *,
    axes: Sequence[int],
    **_: object,
) -> list[Abstract]:
    y, *coefficients = rms_norm(name, x, eps, scale, axes=axes)
    _expect_parameter(name, "bias", bias, x)
    return [Abstract(shared_axes(y.axes, bias.axes), y.dtype), *coefficients]
