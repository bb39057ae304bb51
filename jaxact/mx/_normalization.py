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
    """Batch normalisation along the channel `axis`. `fix_gamma`, the default, takes gamma as 1.

    The result is `y`, or with `output_mean_var` `(y, mean, 1 / sqrt(var + eps))`. The batch's own
    statistics are used only with `training` and without `use_global_stats`. Nothing is updated in
    place: with `training` the result is `(that, (moving_mean, moving_var))`.

    >>> x, one, zero = [[1.0], [3.0]], [1.0], [0.0]
    >>> y, moving = jaxact.mx.BatchNorm(x, one, zero, zero, one, eps=0, momentum=0.5, training=True)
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

    >>> y = jaxact.mx.LRN([[3.0, 4.0]], alpha=3, beta=0.5, knorm=0, nsize=3)
    >>> print(f"{y[0, 0]:.2f} {y[0, 1]:.2f}")
    0.60 0.80
    """
    size = integer("LRN", "nsize", required("LRN", "nsize", nsize), least=1)
    return lrn(as_array("LRN", data), size, alpha=alpha, beta=beta, k=knorm, axis=1)
