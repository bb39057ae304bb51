"""Pooling."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact.lowering._core.arrays import widen
from jaxact.mx import _arguments
from jaxact.mx._arguments import Sizes, per_axis
from jaxact.mx._symbols import takes_symbol_attributes
from jaxact.primitives._core.arguments import Operand, as_array, as_float
from jaxact.primitives._pooling.functions import lp_pool, max_pool, sum_pool
from jaxact.shapes._core.arguments import one_of
from jaxact.shapes._core.errors import ShapeError


@takes_symbol_attributes
def Pooling(
    data: Operand,
    kernel: Sizes = (),
    pool_type: str = "max",
    global_pool: bool = False,
    cudnn_off: bool = False,
    pooling_convention: str = "valid",
    stride: Sizes = (),
    pad: Sizes = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
    *,
    name: str | None = None,
) -> Array:
    """Max, average, sum or Lp pooling.

    A window with no entry of `data` gives the lowest finite number for max, and otherwise 0.

    Args:
      data: `(N, C, *spatial)`, unless `layout` says otherwise.
      kernel: the window's size along each spatial axis.
      pool_type: `"max"`, `"avg"`, `"sum"` or `"lp"`. lp is `sum(x**p) ** (1/p)`, without an
        absolute value.
      global_pool: whether the window is the whole image.
      cudnn_off: ignored.
      pooling_convention: rounds the output's size down (`"valid"`) or up (`"full"`), or makes it
        `ceil(n / stride)` by overhanging on the right (`"same"`, one spatial axis only).
      stride: one entry for each spatial axis, or none for 1.
      pad: one entry for each spatial axis, or none for 0.
      p_value: 1, 2 or 3, for lp.
      count_include_pad: an average counts `pad` unless this is false, and never the overhang.
      layout: one such as `"NCHW"` or `"NHWC"`.
      name: ignored.

    Returns:
      An array in `data`'s layout, with one entry for each window and channel.

    Raises:
      ShapeError: if the sizes do not fit `data`.
      ValueError: if a name is unknown, or `p_value` or the `"same"` convention is misused.

    Examples:
      >>> x = jnp.arange(1.0, 7.0).reshape(1, 1, 6)
      >>> print(jaxact.mx.Pooling(x, 3, "avg", pooling_convention="full", stride=2, pad=1))
      [[[1. 3. 5. 3.]]]
    """
    name = "Pooling"
    x = as_array(name, data)
    pool_type = one_of(name, "pool_type", pool_type, ("max", "avg", "sum", "lp"))
    convention = one_of(name, "pooling_convention", pooling_convention, ("valid", "full", "same"))
    if pool_type == "lp" and p_value not in (1, 2, 3):
        raise ValueError(f"{name}: lp pooling needs a p_value of 1, 2 or 3, got {p_value}.")
    rank = _arguments.spatial_rank(name, x.shape)
    channels_first = _arguments.is_channels_first(name, layout, rank)
    sizes = x.shape[2:] if channels_first else x.shape[1:-1]

    if global_pool:
        kernel, stride, pad, convention = sizes, (), (), "valid"
    if convention == "same":
        if rank != 1 or any(_arguments.as_tuple(name, "pad", pad, 0)):
            raise ValueError(
                f"{name}: the 'same' convention takes one spatial axis and no pad, got data "
                f"{x.shape} and pad {pad}. jaxact's own pools take padding='SAME'."
            )
        pad = ()
    placement = (
        _arguments.kernel_sizes(name, kernel, x.shape),
        per_axis(name, "stride", stride, rank, 1),
        per_axis(name, "pad", pad, rank, 0),
    )
    axes = tuple(_place(convention, *axis) for axis in zip(sizes, *placement, strict=True))
    p = int(p_value or 1) if pool_type == "lp" else 1
    return _pool(
        x, axes, channels_first, pool_type, p, count_include_pad is None or bool(count_include_pad)
    )


class _Axis(NamedTuple):
    size: int
    window: int
    stride: int
    pad: int
    outputs: int

    @property
    def padding(self) -> tuple[int, int]:
        end = (self.outputs - 1) * self.stride + self.window - self.pad
        return self.pad, max(end - self.size, self.pad)

    def counts(self, include_pad: bool) -> np.ndarray:
        """How many entries of each window lie within the input, or within the padded input."""
        margin = self.pad if include_pad else 0
        starts = np.arange(self.outputs) * self.stride - self.pad
        start, stop = np.clip([starts, starts + self.window], -margin, self.size + margin)
        return stop - start


def _place(convention: str, size: int, window: int, stride: int, pad: int) -> _Axis:
    room = size + 2 * pad - window
    if room < 0:
        raise ShapeError(
            f"Pooling: a kernel of {window} is larger than an axis of {size} with a pad of {pad}. "
            "Pad more, or pass global_pool=True."
        )
    outputs = {
        "valid": room // stride + 1,
        "full": -(-room // stride) + 1,
        "same": -(-size // stride),
    }
    return _Axis(size, window, stride, pad, outputs[convention])


@functools.partial(
    jax.jit, static_argnames=("axes", "channels_first", "pool_type", "p", "include_pad")
)
def _pool(
    x: Array,
    axes: tuple[_Axis, ...],
    channels_first: bool,
    pool_type: str,
    p: int,
    include_pad: bool,
) -> Array:
    def pool(operator: Callable[..., Array], x: Array) -> Array:
        return operator(
            x,
            [axis.window for axis in axes],
            stride=[axis.stride for axis in axes],
            padding=[axis.padding for axis in axes],
            layout="channels_first" if channels_first else "channels_last",
        )

    def counts(include_pad: bool) -> np.ndarray:
        grid = functools.reduce(np.multiply.outer, [axis.counts(include_pad) for axis in axes])
        return np.expand_dims(grid, (0, 1 if channels_first else -1))

    if pool_type == "max":
        y, empty = pool(max_pool, x), counts(False) == 0
        if empty.any() and jnp.issubdtype(y.dtype, jnp.floating):
            return jnp.where(empty, jnp.finfo(y.dtype).min, y)
        return y
    x = as_float("Pooling", x)
    if pool_type == "avg":
        total = pool(sum_pool, widen(x))
        return (total / np.maximum(counts(include_pad), 1).astype(total.dtype)).astype(x.dtype)
    if p == 3:
        total = pool(sum_pool, widen(x) ** 3)
        # The root's slope is infinite at 0, where MXNet passes no gradient.
        return jnp.where(total == 0, 0, jnp.cbrt(jnp.where(total == 0, 1, total))).astype(x.dtype)
    return pool(lp_pool if p == 2 else sum_pool, x)
