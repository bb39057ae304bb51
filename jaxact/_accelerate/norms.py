"""Finds the halves of a batch or group norm that is spelled out: its sums, and its affine map."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var, primitives

from jaxact._accelerate import fusions
from jaxact._accelerate.fusions import Fusion, Read
from jaxact._accelerate.graph import Graph, is_plain
from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.arrays import to_rank
from jaxact.primitives._normalization import operators
from jaxact.shapes._core.sizes import reduced_shape

# XLA sums a smaller array within the cache, and one along its last axis alone, about as fast.
_LEAST_VALUES = 2**15
_LEAST_TERMS = 32

_FLOAT32 = np.dtype(np.float32)


def _gains(x: Any, axes: tuple[int, ...], graph: Graph) -> bool:
    if not isinstance(x, Var) or not is_plain(x) or axes == (-1,) or graph.is_broadcast(x):
        return False
    aval: Any = x.aval
    shape = aval.shape
    return math.prod(shape) >= _LEAST_VALUES and math.prod(shape[i] for i in axes) >= _LEAST_TERMS


def sums_at(total: JaxprEqn, graph: Graph) -> Fusion | None:
    """`x.sum(axes)`, and `square(x).sum(axes)`, in one pass."""
    if total.primitive is not primitives.reduce_sum_p:
        return None
    x: Any = total.invars[0]
    axes = tuple(sorted(axis - x.aval.ndim for axis in total.params["axes"]))
    if not _gains(x, axes, graph):
        return None
    for square in filter(_is_square, graph.readers[x]):
        squares = graph.sole_reader(square.outvars[0])
        if squares and (squares.primitive, squares.params) == (total.primitive, total.params):
            break
    else:
        return None

    def run(read: Read) -> list[Array]:
        data, ones = read(x), jnp.ones(reduced_shape(x.aval.shape, axes), _FLOAT32)
        sums = operators.affine_grad(data, data, ones, 0 * ones, axes=axes, narrow_dtype=_FLOAT32)
        return [jnp.squeeze(one, axes) for one in sums]

    place = min(total, squares, key=graph.position)
    return Fusion("norm", [square, squares, total], [*squares.outvars, *total.outvars], place, run)


def _is_square(equation: JaxprEqn) -> bool:
    if equation.primitive is primitives.integer_pow_p:
        return equation.params["y"] == 2
    if equation.primitive is primitives.mul_p:
        return equation.invars[0] is equation.invars[1]
    return equation.primitive is primitives.square_p


def affine_at(centering: JaxprEqn, graph: Graph) -> Fusion | None:
    """`(x - mean) * factor`, plus any bias. Its gradient then takes both sums in one pass."""
    if centering.primitive is not primitives.sub_p:
        return None
    x: Any = centering.invars[0]
    equations = [centering]
    vectors: list[Any] = [centering.invars[1]]
    for primitive in (primitives.mul_p, primitives.add_p):
        y = equations[-1].outvars[0]
        reader = graph.sole_reader(y)
        if reader is None or reader.primitive is not primitive:
            break
        equations.append(reader)
        vectors.extend(atom for atom in reader.invars if atom is not y)
    shape = x.aval.shape
    results: list[Any] = [equation.outvars[0] for equation in equations]
    if len(equations) < 2 or any(y.aval.shape != shape for y in results) or not is_plain(*results):
        return None
    spanned = np.broadcast_shapes((1,) * len(shape), *(atom.aval.shape for atom in vectors))
    axes = tuple(axis for axis in range(-len(shape), 0) if spanned[axis] == 1)
    if math.prod(spanned) == 1 or not _gains(x, axes, graph):
        return None

    def compute(read: Read, activation: Following | None) -> Array:
        given = [jnp.broadcast_to(to_rank(read(atom), len(shape)), spanned) for atom in vectors]
        return _affine(read(x), *(a.astype(_FLOAT32) for a in given), axes=axes, then=activation)

    return fusions.ending_in(
        "norm", equations, fusions.activation_after(equations[-1], graph), compute
    )


def _affine(
    x: Array,
    mean: Array,
    factor: Array,
    bias: Array | float = -0.0,
    *,
    axes: tuple[int, ...],
    then: Following | None,
) -> Array:
    # The center has no derivative, so the mean moves the intercept by a term whose value is 0.
    finite_mean, finite_factor = (jnp.where(jnp.isfinite(a), a, 0) for a in (mean, factor))
    intercept = bias - (finite_mean - lax.stop_gradient(finite_mean)) * finite_factor
    coefficients = jnp.ones_like(mean), lax.stop_gradient(mean), factor, intercept
    params = {"axes": axes, "dtype": _FLOAT32, "narrow_dtype": _FLOAT32}
    if then is None:
        return operators.affine(x, *coefficients, **params)
    return operators.affine(x, *coefficients, **params, activation=then)
