"""Finds a product with what follows it per channel: a bias, a norm in inference, an activation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives

from jaxact._accelerate import fusions, products
from jaxact._accelerate.fusions import Fusion, Read
from jaxact._accelerate.graph import Graph, is_plain
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._linear.programs import Vectors

_SUMS = (primitives.add_p, primitives.sub_p)
_FACTORS = (primitives.mul_p, primitives.div_p)
_OPERATIONS = dict(zip((*_SUMS, *_FACTORS), (lax.add, lax.sub, lax.mul, lax.div), strict=True))


class _Step(NamedTuple):
    equation: JaxprEqn
    vector: Any  # The other operand, or None if the step only reshapes.


def starting_at(product: JaxprEqn, graph: Graph) -> Fusion | None:
    """`activation((product + bias) * scale + shift)`, where each part may be missing."""
    is_conv = product.primitive is primitives.conv_general_dilated_p
    if not is_conv and not products.is_dense(product):
        return None
    y: Any = product.outvars[0]
    if not is_plain(y, *product.invars):
        return None
    axis = product.params["dimension_numbers"].out_spec[1] - y.aval.ndim if is_conv else -1
    channels, steps = y.aval.shape[axis], list[_Step]()
    while (reader := graph.sole_reader(y)) and (step := _step(reader, y, axis, steps)):
        y, steps = reader.outvars[0], [*steps, step]
    equations = [product, *(step.equation for step in steps)]
    activation = fusions.activation_after(equations[-1], graph)
    has_vector = any(step.vector is not None for step in steps)
    if activation is None and not (has_vector and (is_conv or products.is_large(product))):
        return None

    def compute(read: Read, following: Following | None) -> Array:
        tail = products.Tail(_fold(steps, channels, read), following)
        rule = products.convolution if is_conv else products.dense
        result = rule(product, read(product.invars[0]), read(product.invars[1]), tail)
        return result.reshape(y.aval.shape)

    return fusions.ending_in("conv" if is_conv else "dense", equations, activation, compute)


def _step(equation: JaxprEqn, y: Any, axis: int, earlier: Sequence[_Step]) -> _Step | None:
    primitive = equation.primitive
    only_reshapes = primitive is primitives.squeeze_p or (
        primitive is primitives.reshape_p and equation.params["dimensions"] is None
    )
    if not only_reshapes and primitive not in (*_SUMS, *_FACTORS):
        return None
    result: Any = equation.outvars[0]
    if not is_plain(result) or result.aval.shape[axis:] != y.aval.shape[axis:]:
        return None
    if only_reshapes:
        return _Step(equation, None)

    left, right = equation.invars
    if left is not y and primitive not in (primitives.add_p, primitives.mul_p):
        return None
    vector: Any = right if left is y else left
    shape = vector.aval.shape
    if result.aval.shape != y.aval.shape or (shape and math.prod(shape) != shape[axis]):
        return None
    return None if primitive in _FACTORS and _is_shifted(earlier) else _Step(equation, vector)


def _is_shifted(steps: Sequence[_Step]) -> bool:
    """Whether a sum has followed a factor."""
    factors = [step.equation.primitive in _FACTORS for step in steps if step.vector is not None]
    return any(factors) and not factors[-1]


def _fold(steps: Sequence[_Step], channels: int, read: Read) -> Vectors:
    """The steps as one bias, scale and shift."""
    # Unlike 0, adding -0 changes no value.
    neutral = {"bias": -0.0, "scale": 1.0, "shift": -0.0}
    found: dict[str, Array] = {}

    def so_far(name: str) -> Array:
        return found.get(name, jnp.full(channels, neutral[name], np.float32))

    for equation, atom in steps:
        if atom is not None:
            is_factor = equation.primitive in _FACTORS
            name = "scale" if is_factor else "shift" if "scale" in found else "bias"
            vector = jnp.broadcast_to(jnp.ravel(read(atom)).astype(np.float32), channels)
            found[name] = _OPERATIONS[equation.primitive](so_far(name), vector)
    return Vectors(*map(so_far, neutral)) if "scale" in found else Vectors(found.get("bias"))
