"""BatchNorm and LRN."""

from typing import TypeAlias

from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.mx._arguments import required
from jaxact.mx._symbols import takes_symbol_attributes
from jaxact.primitives._core.arguments import Operand, as_array, as_float
from jaxact.primitives._lrn.functions import lrn
from jaxact.primitives._normalization.functions import (
    batch_norm,
    batch_norm_inference,
    update_running_stats,
)
from jaxact.shapes._core.arguments import axis_from_end, integer, real
from jaxact.shapes._core.operands import expect

_Outputs: TypeAlias = Array | tuple[Array, Array, Array]


@takes_symbol_attributes
def BatchNorm(
    data: Operand,
    gamma: Operand,
    beta: Operand,
    moving_mean: Operand,
    moving_var: Operand,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    cudnn_off: bool = False,
    *,
    training: bool = False,
    name: str | None = None,
) -> _Outputs | tuple[_Outputs, tuple[Array, Array]]:
    """Batch normalisation. Nothing is updated in place.

    Args:
      data: a real array.
      gamma: the scale, with one entry for each channel.
      beta: the bias, likewise.
      moving_mean: the running mean, likewise.
      moving_var: the running variance, likewise.
      eps: added to the variance.
      momentum: the weight of the old running statistics.
      fix_gamma: whether to take `gamma` as 1.
      use_global_stats: whether training also normalises by the running statistics.
      output_mean_var: whether to return the statistics that were used.
      axis: the channel axis.
      cudnn_off: ignored.
      training: whether to normalise by the batch's own statistics, and return the running ones.
      name: ignored.

    Returns:
      `y`, or with `output_mean_var` `(y, mean, 1 / sqrt(var + eps))`. With `training`, the pair of
      that and the new `(moving_mean, moving_var)`.

    Raises:
      ShapeError: if `axis` or another array does not fit `data`.
      ValueError: if `eps` is negative, or `momentum` is used and out of range.

    Examples:
      >>> x, one, zero = [[1.0], [3.0]], [1.0], [0.0]
      >>> arrays = x, one, zero, zero, one
      >>> y, moving = jaxact.mx.BatchNorm(*arrays, eps=0, momentum=0.5, training=True)
      >>> print(y[:, 0], *moving)
      [-1.  1.] [1.] [1.]
    """
    name = "BatchNorm"
    x, eps = as_array(name, data), real(name, "eps", eps)
    channels = (x.shape[axis_from_end(name, axis, x.shape)],)

    def per_channel(argument: str, value: Operand) -> Array:
        array = as_float(name, as_array(name, required(name, argument, value)))
        expect(name, argument, array, channels)
        return array

    gamma, beta = per_channel("gamma", gamma), per_channel("beta", beta)
    scale = None if fix_gamma else gamma
    mean, var = moving = lax.stop_gradient(
        (per_channel("moving_mean", moving_mean), per_channel("moving_var", moving_var))
    )
    if training and not use_global_stats:
        y, stats = batch_norm(x, scale, beta, axis=axis, eps=eps)
        mean, var, _ = stats = lax.stop_gradient(stats)
        moving = update_running_stats(*moving, stats, momentum=momentum)
    else:
        y = batch_norm_inference(x, mean, var, scale, beta, axis=axis, eps=eps)
    result = (y, widen(mean), lax.rsqrt(widen(var) + eps)) if output_mean_var else y
    return (result, moving) if training else result


@takes_symbol_attributes
def LRN(
    data: Operand,
    alpha: float = 1e-4,
    beta: float = 0.75,
    knorm: float = 2.0,
    nsize: int | None = None,
    *,
    name: str | None = None,
) -> Array:
    """`data / (knorm + alpha/nsize * sum(data**2)) ** beta`, over `nsize` channels of axis 1.

    Args:
      data: `(N, C, ...)`.
      alpha: the weight of the mean square.
      beta: the exponent.
      knorm: the offset.
      nsize: the number of channels in each sum. It is required.
      name: ignored.

    Returns:
      An array of `data`'s shape.

    Raises:
      ShapeError: if `nsize` is under 1, or `data` has no axis 1.
      TypeError: if a required attribute is missing.

    Examples:
      >>> y = jaxact.mx.LRN([[3.0, 4.0]], alpha=3, beta=0.5, knorm=0, nsize=3)
      >>> print(f"{y[0, 0]:.2f} {y[0, 1]:.2f}")
      0.60 0.80
    """
    size = integer("LRN", "nsize", required("LRN", "nsize", nsize), least=1)
    return lrn(as_array("LRN", data), size, alpha=alpha, beta=beta, k=knorm, axis=1)
