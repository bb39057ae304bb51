"""Max and sum pooling through the kernels."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.dispatch import (
    Candidate,
    Declines,
    Formula,
    Target,
    accepts_all,
    first_reason,
)
from jaxact.lowering._native.call import (
    Attribute,
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    native_candidate,
    unsupported_type,
)
from jaxact.lowering._native.planes import unsupported_planes
from jaxact.lowering._native.windows import unsupported_window, window_attributes
from jaxact.lowering._pooling import costs
from jaxact.lowering._pooling.divisors import divisors
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.operands import Shaped

# The kernel adds a window's taps in long runs, where XLA sums a tile as a tree.
_MOST_TAPS_IN_TURN = 1024


def _attributes(data: Array, geometry: Geometry) -> dict[str, Attribute]:
    channels, bfloat16 = data.shape[-1], is_bfloat16(data)
    return {**window_attributes(data, geometry), "channels": channels, "bfloat16": bfloat16}


def _max(prefix: str, x: Array, *, geometry: Geometry) -> Array:
    (data,) = in_kernel_type(x)
    result = ShapeDtypeStruct(geometry.output_shape(x.shape), data.dtype)
    (y,) = call_kernel(
        f"{prefix}max_pool", [data], [result], **_attributes(data, geometry), with_taps=False
    )
    return y.astype(x.dtype)


def _argmax(prefix: str, x: Array, *, geometry: Geometry) -> list[Array]:
    (data,) = in_kernel_type(x)
    shape = geometry.output_shape(x.shape)
    results = [ShapeDtypeStruct(shape, data.dtype), ShapeDtypeStruct(shape, np.int32)]
    y, taps = call_kernel(
        f"{prefix}max_pool", [data], results, **_attributes(data, geometry), with_taps=True
    )
    return [y.astype(x.dtype), taps]


def _max_gradient(prefix: str, dy: Array, taps: Array, *, geometry: Geometry) -> Array:
    (data,) = in_kernel_type(dy)
    result = ShapeDtypeStruct(geometry.input_shape(dy.shape), data.dtype)
    (dx,) = call_kernel(
        f"{prefix}max_pool_grad", [data, taps], [result], **_attributes(data, geometry)
    )
    return dx.astype(dy.dtype)


def _divisors(geometry: Geometry, counted: Geometry | None) -> Array:
    if counted is None:
        return jnp.ones(geometry.outputs, np.float32)
    return divisors(counted, np.float32)


def _sum(prefix: str, x: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    (data,) = in_kernel_type(x)
    operands = [data, _divisors(geometry, counted)]
    result = ShapeDtypeStruct(geometry.output_shape(x.shape), data.dtype)
    (y,) = call_kernel(
        f"{prefix}sum_pool", operands, [result], **_attributes(data, geometry), transposed=False
    )
    return y.astype(x.dtype)


def _sum_gradient(prefix: str, dy: Array, *, geometry: Geometry, counted: Geometry | None) -> Array:
    (data,) = in_kernel_type(dy)
    operands = [data, 1 / _divisors(geometry, counted)]
    result = ShapeDtypeStruct(geometry.input_shape(dy.shape), data.dtype)
    (dx,) = call_kernel(
        f"{prefix}sum_pool", operands, [result], **_attributes(data, geometry), transposed=True
    )
    return dx.astype(dy.dtype)


def _declines(
    target: Target, x: Shaped, *_: Shaped, geometry: Geometry, **__: object
) -> str | None:
    if geometry.is_pointwise:
        return "the pool is the identity"
    return unsupported_type(x.dtype) or unsupported_window(geometry)


def _sum_declines(
    target: Target, x: Shaped, *, geometry: Geometry, counted: Geometry | None
) -> str | None:
    if geometry.is_tiling and geometry.taps > _MOST_TAPS_IN_TURN:
        return "XLA sums a window this large more accurately"
    return _declines(target, x, geometry=geometry)


def _planes_decline(
    target: Target, x: Shaped, *_: Shaped, geometry: Geometry, **__: object
) -> str | None:
    return unsupported_planes(geometry, x.shape[-1])


def _candidates(run: Formula, declines: Declines, loses: Declines = accepts_all) -> list[Candidate]:
    """The kernel whose vectors run along the image, and the one whose vectors hold channels."""
    window_loses = first_reason(loses, costs.is_short)
    planes_decline = first_reason(declines, _planes_decline)
    planes_lose = first_reason(window_loses, costs.planes_lose)
    return [
        native_candidate(
            "plane_kernel", partial(run, "plane_"), planes_decline, planes_lose, niche=True
        ),
        native_candidate("window_kernel", partial(run, ""), declines, window_loses),
    ]


MAX = _candidates(_max, _declines, costs.has_few_comparisons)
ARGMAX = _candidates(_argmax, _declines)
MAX_GRADIENT = _candidates(_max_gradient, _declines)
SUM = _candidates(_sum, _sum_declines, costs.has_few_terms)
SUM_GRADIENT = _candidates(_sum_gradient, _declines, costs.has_few_terms)
