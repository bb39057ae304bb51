"""An activation's value, and a cotangent times a derivative, as one fusable expression each."""

import jax.numpy as jnp
from jax import Array

from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._core.arrays import widen


def _arguments(activation: Activation, x: Array, parameter: Array | None) -> list[Array | float]:
    """What the declaration's formulas take: x in float32 or wider, then any parameter."""
    wide = widen(x)
    if parameter is not None:
        return [wide, jnp.broadcast_to(parameter.astype(wide.dtype), x.shape)]
    return [wide] if activation.parameter is None else [wide, activation.parameter.default]


def value(
    activation: Activation,
    x: Array,
    parameter: Array | None = None,
    like_jax: str | None = None,
    **options: object,
) -> Array:
    return activation.value(*_arguments(activation, x, parameter), **options).astype(x.dtype)


def inline(
    activation: Activation, x: Array, parameter: Array | None = None, **options: object
) -> Array:
    return activation.inline(*_arguments(activation, x, parameter), **options).astype(x.dtype)


def slope(
    activation: Activation,
    x: Array,
    parameter: Array | None = None,
    order: int = 1,
    **options: object,
) -> Array:
    return activation.derivative(order, *_arguments(activation, x, parameter), **options)


def gradient(
    activation: Activation,
    dy: Array,
    x: Array,
    parameter: Array | None = None,
    *,
    order: int,
    like_jax: str | None = None,
    **options: object,
) -> Array:
    factor = slope(activation, x, parameter, order, **options)
    wide = dy.astype(factor.dtype)
    if not activation.is_piecewise_linear:
        return (wide * factor).astype(dy.dtype)
    # A flat piece stops even an infinite or NaN cotangent, as in jax.nn.
    if parameter is None:
        return jnp.where(factor == 0, 0, wide * factor).astype(dy.dtype)
    # A finite one is still multiplied, since the slope may move with the parameter.
    return (jnp.where((factor == 0) & ~jnp.isfinite(wide), 0, wide) * factor).astype(dy.dtype)
