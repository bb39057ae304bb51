"""The halves of a norm that is not found whole, such as one whose statistics span devices."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact._accelerate.graph import Graph, Way
from jaxact._accelerate.matches import Read, Swap, is_plain
from jaxact._accelerate.terms import PRODUCT, Term
from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.arrays import to_rank
from jaxact.primitives._normalization import operators
from jaxact.shapes._core.sizes import reduced_shape

# XLA sums a smaller array within the cache, and one along its last axis alone, about as fast.
_LEAST_VALUES = 2**15
_LEAST_TERMS = 32

_FLOAT32 = np.dtype(np.float32)


def _gains(x: Any, axes: tuple[int, ...], graph: Graph) -> bool:
    if not is_plain(x) or axes == (-1,) or graph.source(x, "broadcast_in_dim", 0):
        return False
    shape = x.aval.shape
    return math.prod(shape) >= _LEAST_VALUES and math.prod(shape[i] for i in axes) >= _LEAST_TERMS


def sums(way: Way, graph: Graph) -> Swap | None:
    """`square(x).sum(axes)` and `x.sum(axes)`, in one pass."""
    x: Any = way[0].invars[0]
    squares = way[-1]
    axes = tuple(sorted(axis - x.aval.ndim for axis in squares.params["axes"]))
    if len(way) > 2 or way[0].primitive is lax.dot_general_p or not _gains(x, axes, graph):
        return None
    parts = Term.of_result(graph, way[0]).parts(PRODUCT) or []
    alike = (
        e for e in graph.readers(x) if (e.primitive, e.params) == (lax.reduce_sum_p, squares.params)
    )
    if sum(w for term, w in parts if term.atom is x) != 2 or (total := next(alike, None)) is None:
        return None

    def run(read: Read) -> list[Array]:
        data, ones = read(x), jnp.ones(reduced_shape(x.aval.shape, axes), _FLOAT32)
        sums = operators.affine_grad(data, data, ones, 0 * ones, axes=axes, narrow_dtype=_FLOAT32)
        return [jnp.squeeze(one, axes) for one in sums]

    return Swap([x], [*squares.outvars, *total.outvars], run)


def affine(way: Way, graph: Graph) -> Swap | None:
    """`(x - mean) * factor`, plus any bias. Its gradient then takes both sums in one pass."""
    if [e.primitive for e in way] != [lax.sub_p, lax.mul_p, lax.add_p][: len(way)]:
        return None
    results: list[Any] = [equation.outvars[0] for equation in way]
    operands: list[Any] = [x for e in way for x in e.invars if not any(x is y for y in results)]
    x, *vectors = operands
    shape = results[-1].aval.shape
    if len(vectors) != len(way) or x.aval.shape != shape or not is_plain(x):
        return None
    spanned = np.broadcast_shapes((1,) * len(shape), *(atom.aval.shape for atom in vectors))
    axes = tuple(axis for axis in range(-len(shape), 0) if spanned[axis] == 1)
    if math.prod(spanned) == 1 or not _gains(x, axes, graph):
        return None

    def run(read: Read, activation: Following | None = None) -> list[Array]:
        given = [jnp.broadcast_to(to_rank(read(atom), len(shape)), spanned) for atom in vectors]
        return [_affine(read(x), *(a.astype(_FLOAT32) for a in given), axes=axes, then=activation)]

    return Swap([x, *vectors], results[-1:], run, "affine", takes_activation=True)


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
