"""The primitives of normalisation. lowering/_normalization/operands.py defines `u`.

All normalisations share three: the moments of `u`, the affine map `u * slope + intercept`, and that
map's gradient by its slope and intercept, `(sum(dy * u), sum(dy))`. The same two sums give the
moments' derivatives, so the three are closed under differentiation. Layer and RMS normalisation are
fused operators that decompose into them.

Half precision is differentiated in float32. The parameter `narrow_dtype` is a type that holds x and
the cotangent exactly, so that a kernel can read them in their narrow form.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxact import _compat
from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.arrays import widen
from jaxact.lowering._normalization import candidates, devices, inline
from jaxact.lowering._normalization.operands import BIAS, SCALE, Coefficients, Moments
from jaxact.lowering._normalization.portable import count_entries, scale_and_shift
from jaxact.primitives._core.derivatives import jvp_through, total
from jaxact.primitives._core.fused import FusedOperator
from jaxact.primitives._core.operator import Operator, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes import _normalization as shapes
from jaxact.shapes._core.axes import all_axes, rows
from jaxact.shapes._core.dtypes import accumulator_type


def _moments_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array],
    *,
    axes: tuple[int, ...],
    narrow_dtype: np.dtype,
    centered: bool,
    **params: object,
) -> tuple[Moments, Tangents]:
    """With `du = dx * prescale`, and means over the counted entries:

    dmean = mean(du)
    dvar = d(mean(u**2) - mean**2) = 2 * (mean(u * du) - mean * mean(du))
    """
    results = Moments(
        *_moments(*primals, axes=axes, narrow_dtype=narrow_dtype, centered=centered, **params)
    )
    prescale, center = lax.stop_gradient((results.prescale, results.center))
    x, dx, mask = primals[0], tangents[0], primals[2] if len(primals) > 2 else None
    if mask is not None:
        x, dx = jnp.where(mask, x.astype(center.dtype), center), jnp.where(mask, dx, 0)
    weighted, plain = affine_grad.bind(
        dx, x, prescale, center, axes=axes, narrow_dtype=narrow_dtype
    )
    share = prescale / jnp.maximum(count_entries(x.shape, mask, axes, prescale.dtype), 1)
    dmean = plain * share if centered else None
    return results, [None, None, dmean, (weighted - results.mean * plain) * (2 * share)]


_moments: Operator = define(
    "moments",
    shape_rule=shapes.moments,
    candidates=candidates.MOMENTS,
    jvp=_moments_jvp,
    batched=(0, 2),
    inline=inline.moments,
    splits=all_axes,
    merge=devices.of_shards,
    multiple_results=True,
)


def measure(
    x: Array,
    eps: Array,
    mask: Array | None = None,
    *,
    axes: tuple[int, ...],
    narrow_dtype: np.dtype,
    centered: bool = True,
) -> Moments:
    """The moments of the unmasked entries, with a prescale that suits `var + eps`."""
    # Below this spread of x, eps dominates the variance.
    least_spread = jnp.sqrt(jnp.abs(lax.stop_gradient(jnp.asarray(eps, accumulator_type(x.dtype)))))
    prescale, center, mean, var = _moments(
        x,
        _compat.with_weak_type(least_spread, jax.typeof(x).weak_type),
        *([] if mask is None else [mask]),
        axes=axes,
        narrow_dtype=narrow_dtype,
        centered=centered,
    )
    return Moments(*lax.stop_gradient((prescale, center)), mean, var)


def standardizing(
    moments: Moments, eps: Array, scale: Array | None = None, bias: Array | None = None
) -> Coefficients:
    """The affine map that gives `(x - mean) / sqrt(var + eps) * scale + bias`."""
    prescale, center, mean, var = moments
    var = var + jnp.asarray(eps, var.dtype) * prescale * prescale
    # With eps = 0, a constant channel has nothing to scale.
    slope = jnp.where(var == 0, 0.0, lax.rsqrt(jnp.where(var == 0, 1.0, var)))
    slope = slope if scale is None else slope * scale
    intercept = -mean * slope if bias is None else bias - mean * slope
    return Coefficients(prescale, center, slope, intercept)


def _define_affine(name: str) -> Operator:
    """The affine map, under the name that `explain` is to show. It may have an `activation`."""

    def in_turn(
        *operands: Array, activation: Following, dtype: np.dtype, **params: object
    ) -> Array:
        return activation(operator(*operands, dtype=accumulator_type(dtype), **params)).astype(
            dtype
        )

    def jvp(
        primals: Sequence[Array], tangents: Tangents, **params: Any
    ) -> tuple[Array, Array | None]:
        if "activation" in params:
            return jvp_through(partial(in_turn, **params), primals, tangents)
        x, prescale, center, slope, _ = primals
        dx, _, _, *dcoefficients = tangents
        along_x = along_coefficients = None
        if dx is not None:
            along_x = (dx.astype(slope.dtype) * (prescale * slope)).astype(params["dtype"])
        if any(t is not None for t in dcoefficients):
            filled = [jnp.zeros_like(slope) if t is None else t for t in dcoefficients]
            along_coefficients = operator.bind(x, prescale, center, *filled, **params)
        return operator(*primals, **params), total(along_x, along_coefficients)

    def transpose(
        dy: Array,
        x: Array,
        prescale: Array,
        center: Array,
        *_: Linear,
        dtype: np.dtype,
        **params: object,
    ) -> Tangents:
        return [None, None, None, *affine_grad.bind(dy, x, prescale, center, **params)]

    operator = define(
        name,
        shape_rule=shapes.affine,
        candidates=candidates.AFFINE,
        jvp=jvp,
        transpose=transpose,
        splits=all_axes,
    )
    return operator


affine = _define_affine("affine")
batch_norm = _define_affine("batch_norm")
group_norm = _define_affine("group_norm")


def _affine_grad_jvp(
    primals: Sequence[Array], tangents: Tangents, *, axes: tuple[int, ...], **params: object
) -> tuple[list[Array], Tangents]:
    (dy, x, prescale, center), (ddy, dx, *_) = primals, tangents
    weighted = plain = along_x = None
    if ddy is not None:
        weighted, plain = affine_grad.bind(ddy, x, prescale, center, axes=axes, **params)
    if dx is not None:
        du = dx.astype(prescale.dtype) * prescale
        along_x = (dy.astype(prescale.dtype) * du).sum(axes, keepdims=True)
    return affine_grad.bind(*primals, axes=axes, **params), [total(weighted, along_x), plain]


def _affine_grad_transpose(
    cotangents: Sequence[Array], dy: ad.UndefinedPrimal, *point: Array, **params: object
) -> Tangents:
    return [affine.bind(*point, *cotangents, dtype=dy.aval.dtype, **params)]


affine_grad: Operator = define(
    "affine_grad",
    shape_rule=shapes.affine_gradient,
    candidates=candidates.AFFINE_GRADIENT,
    jvp=_affine_grad_jvp,
    transpose=_affine_grad_transpose,
    splits=all_axes,
    multiple_results=True,
)


def _normalize_rows(
    x: Array,
    eps: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axes: tuple[int, ...],
    centered: bool,
) -> list[Array]:
    wide = widen(x)
    moments = measure(wide, eps, axes=axes, narrow_dtype=x.dtype, centered=centered)
    coefficients = standardizing(moments, eps)
    z = affine(wide, *coefficients, axes=axes, dtype=wide.dtype, narrow_dtype=wide.dtype)
    return [scale_and_shift(z, scale, bias, x.dtype), *coefficients]


layer_norm = FusedOperator(
    "layer_norm",
    decomposition=_normalize_rows,
    shape_rule=shapes.layer_norm,
    linear=(SCALE, BIAS),
    saved=Coefficients._fields,
    value=candidates.ROW_NORM,
    gradient=candidates.ROW_NORM_GRADIENT,
    splits=rows,
)
rms_norm = FusedOperator(
    "rms_norm",
    decomposition=_normalize_rows,
    shape_rule=shapes.rms_norm,
    linear=(SCALE,),
    saved=Coefficients._fields,
    value=candidates.ROW_NORM,
    gradient=candidates.ROW_NORM_GRADIENT,
    splits=rows,
)
