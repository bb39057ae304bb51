"""FullyConnected, Convolution and Deconvolution."""

import math

from jax import Array

from jaxact._sparse import is_sparse, transposed
from jaxact.mx import _arguments
from jaxact.mx._arguments import Sizes, per_axis, required
from jaxact.mx._symbols import takes_symbol_attributes
from jaxact.primitives._core.arguments import Operand, as_array
from jaxact.primitives._linear.functions import conv, conv_transpose, dense
from jaxact.shapes._core.arguments import integer
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.operands import expect
from jaxact.shapes._core.sizes import Shape


@takes_symbol_attributes
def FullyConnected(
    data: Operand,
    weight: Operand,
    bias: Operand | None = None,
    num_hidden: int | None = None,
    no_bias: bool = False,
    flatten: bool = True,
    *,
    name: str | None = None,
) -> Array:
    """`data @ weight.T + bias`.

    Args:
      data: an array of at least one axis.
      weight: `(num_hidden, in)`.
      bias: `(num_hidden,)`.
      num_hidden: the number of outputs. It is required.
      no_bias: whether there is no bias.
      flatten: whether to merge all axes of `data` after the first. Otherwise only the last is
        contracted.
      name: ignored.

    Returns:
      An array whose last axis has `num_hidden` entries.

    Raises:
      ShapeError: if the shapes do not fit the attributes, or `bias` disagrees with `no_bias`.
      TypeError: if a required attribute is missing.

    Examples:
      >>> print(jaxact.mx.FullyConnected([[1.0, 2.0]], [[1.0, 10.0]], [0.5], num_hidden=1))
      [[21.5]]
    """
    name = "FullyConnected"
    _check_bias(name, bias, no_bias)
    num_hidden = integer(name, "num_hidden", required(name, "num_hidden", num_hidden), least=1)
    # `dense` multiplies a sparse operand as it is, provided that it needs no new shape.
    x = data if is_sparse(data) and (len(data.shape) == 2 or not flatten) else as_array(name, data)
    if not x.shape:
        raise ShapeError(f"{name}: data must have at least one axis, got a scalar.")
    if flatten and len(x.shape) != 2:
        x = as_array(name, x).reshape(x.shape[0], math.prod(x.shape[1:]))
    matrix = weight if is_sparse(weight) and weight.n_sparse == 2 else as_array(name, weight)
    expect(name, "weight", matrix, (num_hidden, x.shape[-1]))
    return dense(x, matrix.T if isinstance(matrix, Array) else transposed(name, matrix), bias)


@takes_symbol_attributes
def Convolution(
    data: Operand,
    weight: Operand,
    bias: Operand | None = None,
    kernel: Sizes = None,
    stride: Sizes = (),
    dilate: Sizes = (),
    pad: Sizes = (),
    num_filter: int | None = None,
    num_group: int = 1,
    workspace: int = 1024,
    no_bias: bool = False,
    cudnn_tune: str | None = None,
    cudnn_off: bool = False,
    layout: str | None = None,
    *,
    name: str | None = None,
) -> Array:
    """Correlates channels-first data with a weight.

    Args:
      data: `(N, C, *spatial)`.
      weight: `(num_filter, C/num_group, *kernel)`.
      bias: `(num_filter,)`.
      kernel: the window's size along each spatial axis. It is required.
      stride: one entry for each spatial axis, or none for 1.
      dilate: one entry for each spatial axis, or none for 1.
      pad: one entry for each spatial axis, or none for 0.
      num_filter: the number of output channels. It is required.
      num_group: the number of groups of channels.
      workspace: ignored.
      no_bias: whether there is no bias.
      cudnn_tune: ignored.
      cudnn_off: ignored.
      layout: None, or a channels-first one such as `"NCHW"`.
      name: ignored.

    Returns:
      An array of shape `(N, num_filter, *spatial)`.

    Raises:
      ShapeError: if the shapes do not fit the attributes, or `bias` disagrees with `no_bias`.
      ValueError: if `layout` is not channels-first.
      TypeError: if a required attribute is missing.

    Examples:
      >>> x, weight = [[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]]
      >>> print(jaxact.mx.Convolution(x, weight, kernel=(2,), num_filter=1, no_bias=True))
      [[[21. 32.]]]
    """
    name = "Convolution"
    _check_bias(name, bias, no_bias)
    x, weight = as_array(name, data), as_array(name, weight)
    window, filters, groups = _read_filters(name, x.shape, kernel, num_filter, num_group, layout)
    expect(name, "weight", weight, (filters, x.shape[1] // groups, *window))
    return conv(
        x,
        weight,
        bias,
        stride=per_axis(name, "stride", stride, len(window), 1),
        padding=per_axis(name, "pad", pad, len(window), 0),
        dilation=per_axis(name, "dilate", dilate, len(window), 1),
        groups=groups,
        layout="channels_first",
    )


@takes_symbol_attributes
def Deconvolution(
    data: Operand,
    weight: Operand,
    bias: Operand | None = None,
    kernel: Sizes = None,
    stride: Sizes = (),
    dilate: Sizes = (),
    pad: Sizes = (),
    adj: Sizes = (),
    target_shape: Sizes = (),
    num_filter: int | None = None,
    num_group: int = 1,
    workspace: int = 512,
    no_bias: bool = True,
    cudnn_tune: str | None = None,
    cudnn_off: bool = False,
    layout: str | None = None,
    *,
    name: str | None = None,
) -> Array:
    """The transpose of `Convolution`. It has no bias unless `no_bias=False`.

    Args:
      data: `(N, C, *spatial)`.
      weight: `(C, num_filter/num_group, *kernel)`.
      bias: `(num_filter,)`.
      kernel: the window's size along each spatial axis. It is required.
      stride: one entry for each spatial axis, or none for 1.
      dilate: one entry for each spatial axis, or none for 1.
      pad: one entry for each spatial axis, or none for 0.
      adj: extends the far end of the output. It must be under `stride`.
      target_shape: the output's spatial shape. It overrides `pad` and `adj`.
      num_filter: the number of output channels. It is required.
      num_group: the number of groups of channels.
      workspace: ignored.
      no_bias: whether there is no bias.
      cudnn_tune: ignored.
      cudnn_off: ignored.
      layout: None, or a channels-first one such as `"NCHW"`.
      name: ignored.

    Returns:
      An array of shape `(N, num_filter, *spatial)`.

    Raises:
      ShapeError: if the shapes do not fit the attributes, or `bias` disagrees with `no_bias`.
      ValueError: if `layout` is not channels-first.
      TypeError: if a required attribute is missing.

    Examples:
      >>> x, weight = [[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]]
      >>> print(jaxact.mx.Deconvolution(x, weight, kernel=2, stride=2, dilate=2, num_filter=1))
      [[[ 1.  0. 12.  0. 23.  0. 30.]]]
    """
    name = "Deconvolution"
    _check_bias(name, bias, no_bias)
    x, weight = as_array(name, data), as_array(name, weight)
    window, filters, groups = _read_filters(name, x.shape, kernel, num_filter, num_group, layout)
    expect(name, "weight", weight, (x.shape[1], filters // groups, *window))
    rank = len(window)
    stride = per_axis(name, "stride", stride, rank, 1)
    dilate = per_axis(name, "dilate", dilate, rank, 1)
    if any(_arguments.as_tuple(name, "target_shape", target_shape, 0)):
        target = per_axis(name, "target_shape", target_shape, rank, 0)
        pad, adj = _fit_target(x.shape[2:], window, stride, dilate, target)
    adj = per_axis(name, "adj", adj, rank, 0)
    if any(extra >= step for extra, step in zip(adj, stride, strict=True)):
        raise ShapeError(f"{name}: adj {adj} must be smaller than the stride {stride}.")
    return conv_transpose(
        x,
        weight,
        bias,
        stride=stride,
        padding=per_axis(name, "pad", pad, rank, 0),
        output_padding=adj,
        dilation=dilate,
        groups=groups,
        layout="channels_first",
    )


def _fit_target(
    sizes: Shape, window: Shape, stride: Shape, dilate: Shape, target: Shape
) -> tuple[Shape, Shape]:
    """The `pad` and `adj` that give an output of the spatial shape `target`."""
    axes = zip(sizes, window, stride, dilate, strict=True)
    full = tuple((n - 1) * s + d * (k - 1) + 1 for n, k, s, d in axes)
    excess = [most - size for most, size in zip(full, target, strict=True)]
    if any(cut < 0 or cut % 2 >= s for cut, s in zip(excess, stride, strict=True)):
        raise ShapeError(
            f"Deconvolution: target_shape must be at most {full}, and smaller by an even number "
            f"where the stride is 1, got {target}."
        )
    return tuple((cut + 1) // 2 for cut in excess), tuple(cut % 2 for cut in excess)


def _check_bias(name: str, bias: Operand | None, no_bias: bool) -> None:
    if no_bias and bias is not None:
        raise ShapeError(f"{name}: got a bias although no_bias is true. Pass no_bias=False.")
    if not no_bias and bias is None:
        raise ShapeError(f"{name}: expected a bias, got none. Pass one, or no_bias=True.")


def _read_filters(
    name: str,
    data: Shape,
    kernel: Sizes,
    num_filter: int | None,
    num_group: int,
    layout: str | None,
) -> tuple[Shape, int, int]:
    """The window, and the numbers of filters and of groups."""
    window = _arguments.kernel_sizes(name, required(name, "kernel", kernel), data)
    if not _arguments.is_channels_first(name, layout, len(window)):
        raise ValueError(
            f"{name}: layout must be channels-first, as on MXNet's CPU, got {layout!r}. "
            "jaxact.conv and jaxact.conv_transpose take channels-last data."
        )
    filters = integer(name, "num_filter", required(name, "num_filter", num_filter), least=1)
    groups = integer(name, "num_group", num_group, least=1)
    if filters % groups or data[1] % groups:
        raise ShapeError(
            f"{name}: num_group={groups} must divide num_filter={filters} and the {data[1]} "
            f"channels of data {data}."
        )
    return window, filters, groups
