"""Dense, its two gradients and narrow weights, through the kernel in src/dense.cc."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations.epilogue import Epilogue, Following, kernel_attributes
from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._core.dispatch import Candidate, Formula, Target
from jaxact.lowering._linear import costs, native
from jaxact.lowering._linear.products import with_epilogue
from jaxact.lowering._native import machine, matrix_types
from jaxact.lowering._native.call import call_kernel, native_candidate, unsupported_type
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer, NarrowOperands, Role


class _Weights(NamedTuple):
    """The right operand, with what src/dense.cc may take beside it."""

    values: Array  # With `layer`, a stack of matrices.
    transposed: bool = False
    scale: Array | None = None
    zero_point: Array | None = None
    layer: Array | None = None

    def counts(self, array: Array | None) -> tuple[int, int]:
        """The size of the values or their scales, along the sum and along the result's columns."""
        first, second = (0, 0) if array is None else array.shape[-2:]
        return (second, first) if self.transposed else (first, second)


def _multiply(
    x: Array,
    weights: _Weights,
    bias: Array | None,
    epilogue: Epilogue,
    dtype: np.dtype,
    *,
    x_transposed: bool = False,
) -> Array:
    terms, columns = weights.counts(weights.values)
    rows = x.shape[-1:] if x_transposed else x.shape[:-1]
    activation = epilogue.activation
    inside = kernel_attributes() if activation is None else activation.attributes()
    result = ShapeDtypeStruct((*rows, columns), dtype if inside else np.float32)
    numbers = weights.scale, weights.zero_point, bias, epilogue.scale, epilogue.shift
    (y,) = call_kernel(
        "dense",
        [
            x,
            weights.values,
            *([] if weights.layer is None else [weights.layer.astype(np.int32)]),
            *(array.astype(np.float32) for array in numbers if array is not None),
        ],
        [result],
        sizes=(math.prod(rows), terms, columns),
        layers=0 if weights.layer is None else len(weights.values),
        x_type=matrix_types.TYPES.index(x.dtype),
        x_transposed=x_transposed,
        weight_type=matrix_types.TYPES.index(weights.values.dtype),
        weights_transposed=weights.transposed,
        scales=weights.counts(weights.scale),
        zero_points=weights.counts(weights.zero_point),
        bias=bias is not None,
        scale=epilogue.scale is not None,
        shift=epilogue.shift is not None,
        result_type=matrix_types.TYPES.index(result.dtype),
        **(inside or kernel_attributes()),
    )
    return y if inside or activation is None else activation(y).astype(dtype)


def _product(
    x: Array,
    kernel: Array,
    bias: Array | None,
    epilogue: Epilogue,
    *,
    layer: Layer,
    dtype: np.dtype,
    transposed: bool,
) -> Array:
    return _multiply(x, _Weights(kernel, transposed), bias, epilogue, dtype)


def _kernel_gradient(x: Array, dy: Array, *, layer: Layer, dtype: np.dtype) -> Array:
    def outer_sum(left: Array, right: Array) -> Array:
        matrix = _Weights(right.reshape(-1, right.shape[-1]))
        return _multiply(left, matrix, None, Epilogue(), dtype, x_transposed=True)

    # The tiles' vectors run along the columns, so few of those would leave lanes idle.
    is_thin = layer.out_channels < min(layer.in_channels, machine.current().lanes)
    return outer_sum(dy, x).mT if is_thin else outer_sum(x, dy)


def _candidate(role: Role, run: Formula) -> Candidate:
    loses = partial(costs.dense_kernel_loses, role)
    return native_candidate("matrix_kernel", run, native.declines, loses)


FORWARD = _candidate("forward", partial(with_epilogue(_product), transposed=False))
DATA_GRADIENT = _candidate("data", partial(with_epilogue(_product), transposed=True))
KERNEL_GRADIENT = _candidate("kernel", _kernel_gradient)


def _narrow(
    *arrays: Array,
    given: tuple[str, ...],
    transposed: bool,
    dtype: np.dtype,
    activation: Following | None = None,
    **_: object,
) -> Array:
    x, kernel, scale, zero_point, bias, stack, layer = NarrowOperands.of(arrays, given)
    weights = _Weights(kernel if stack is None else stack, transposed, scale, zero_point, layer)
    epilogue = Epilogue(activation=activation)
    # A scale along one axis alone is applied to x or to the result, which are smaller than the
    # weights. Without it, products with wide weights might overflow.
    if scale is not None and zero_point is None and kernel.itemsize == 1:
        (terms, columns), (deep, wide) = weights.counts(kernel), weights.counts(scale)
        if deep == 1 and wide in (1, columns):
            epilogue = Epilogue(jnp.broadcast_to(scale.ravel(), columns), bias, activation)
            weights, bias = weights._replace(scale=None), None
        elif wide == 1 and deep == terms:
            x = x.astype(np.float32) * to_rank(scale.ravel().astype(np.float32), x.ndim)
            weights = weights._replace(scale=None)
    return _multiply(x, weights, bias, epilogue, dtype)


def _narrow_declines(
    target: Target, x: Shaped, kernel: Shaped, *_: Shaped, layer: Layer, dtype: np.dtype, **__: Any
) -> str | None:
    return (
        native.unsupported_precision(layer)
        or unsupported_type(x.dtype, dtype)
        or matrix_types.unsupported(kernel)
    )


NARROW = native_candidate("matrix_kernel", _narrow, _narrow_declines, costs.narrow_kernel_loses)
