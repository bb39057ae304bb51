"""Dense with weights that a kernel reads where they are: narrow, scaled, or a layer of a stack.

It equals `dense` with the widened weights. Its transpose is the same primitive with `transposed`
flipped, so the gradient by x needs no widened copy either.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._linear import candidates
from jaxact.primitives._core import derivatives
from jaxact.primitives._core.operator import Operator, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.primitives._linear import operators
from jaxact.shapes import _linear as shapes
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.sizes import is_empty
from jaxact.shapes._linear import NarrowOperands


def widened(operands: NarrowOperands, dtype: np.dtype) -> Array:
    """`(kernel - zero_point) * scale` in that type."""
    weights = operands.kernel.astype(dtype)
    for combine, values in ((jnp.subtract, operands.zero_point), (jnp.multiply, operands.scale)):
        if values is not None and not is_empty(weights.shape):
            (rows, columns), (down, across) = weights.shape, values.shape
            blocks = weights.reshape(down, rows // down, across, columns // across)
            weights = combine(blocks, values.astype(dtype)[:, None, :, None]).reshape(rows, columns)
    return weights


def _decomposition(
    *arrays: Array, given: tuple[str, ...], transposed: bool, wide: np.dtype, **params: Any
) -> Array:
    operands = NarrowOperands.of(arrays, given)
    product = operators.dense.data_gradient if transposed else operators.dense.forward
    bias = [] if operands.bias is None else [operands.bias]
    return product.bind(operands.x, widened(operands, wide), *bias, **params)


def _in_turn(*arrays: Array, activation: Following, dtype: np.dtype, **params: Any) -> Array:
    y = dense(*arrays, dtype=dtype if activation.is_clamp else accumulator_type(dtype), **params)
    return activation(y).astype(dtype)


def _jvp(
    primals: Sequence[Array], tangents: Tangents, *, given: tuple[str, ...], **params: Any
) -> tuple[Array, Array | None]:
    if "activation" in params:
        return derivatives.jvp_through(partial(_in_turn, given=given, **params), primals, tangents)
    result = dense(*primals, given=given, **params)
    at, along = NarrowOperands.of(primals, given), NarrowOperands.of(tangents, given)
    by_x = None
    if along.x is not None:
        # The bias's tangent joins this product before that is rounded.
        by_x = bind(at._replace(x=along.x, bias=along.bias), **params)
        along = along._replace(bias=None)
    # The stack is only another way to the kernel, whose own tangent counts.
    others = along._replace(x=None, stack=None, layer=None)
    (by_others,) = derivatives.formula_tangents(
        lambda *arrays: [_decomposition(*arrays, given=given, **params)],
        [result],
        primals,
        [others.x, others.kernel, *(getattr(others, name) for name in given)],
    )
    return result, derivatives.total(by_x, by_others)


def _transpose(
    cotangent: Array, *linear: Linear, given: tuple[str, ...], **params: Any
) -> Tangents:
    operands = NarrowOperands.of(linear, given)
    known = operands.kernel, operands.scale, operands.zero_point
    if "activation" in params or any(map(ad.is_undefined_primal, known)):
        composition = partial(_decomposition, given=given, **params)
        return derivatives.transpose_through(composition, cotangent, linear)
    cotangents = {"bias": operators.bias_cotangent(operands.bias, cotangent, -1)}
    if ad.is_undefined_primal(operands.x):
        changes = {"transposed": not params["transposed"], "dtype": operands.x.aval.dtype}
        cotangents["x"] = bind(operands._replace(x=cotangent, bias=None), **params | changes)
    return [cotangents.get(name) for name in ("x", "kernel", *given)]


# `wide` is the type in which the weights are widened, wherever they have to be.
dense: Operator = define(
    "narrow_dense",
    shape_rule=shapes.narrow_dense,
    candidates=[
        *candidates.NARROW_DENSE,
        Candidate("decomposition", _decomposition, composite=True),
    ],
    jvp=_jvp,
    transpose=_transpose,
    batched=(0,),
    splits=shapes.examples,
)


def bind(operands: NarrowOperands, **params: Any) -> Array:
    return dense.bind(*operands.arrays(), given=operands.given(), **params)
