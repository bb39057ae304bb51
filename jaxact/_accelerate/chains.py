"""Finds a product with what follows it per channel: a bias, a norm in inference, an activation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Var, primitives

from jaxact._accelerate import products
from jaxact.primitives._core.reduced import is_reduced
from jaxact.primitives._linear.programs import Vectors
from jaxact.shapes._core.sizes import is_empty, is_static

_SUMS = (primitives.add_p, primitives.sub_p)
_FACTORS = (primitives.mul_p, primitives.div_p)
_RESHAPES = (primitives.reshape_p, primitives.squeeze_p)


class Step(NamedTuple):
    equation: JaxprEqn
    vector: Any  # The other operand, if it has one.


class Chain(NamedTuple):
    """`activation((product + bias) * scale + shift)`. Each result has only the next as a reader."""

    product: JaxprEqn
    channels: int
    steps: list[Step]
    activation: JaxprEqn | None

    @property
    def equations(self) -> list[JaxprEqn]:
        last = [] if self.activation is None else [self.activation]
        return [self.product, *(step.equation for step in self.steps), *last]

    def fold(self, read: Callable[[Any], Array]) -> Vectors:
        """The steps as one bias, scale and shift, given a way to read their operands."""
        bias = shift = jnp.full(self.channels, -0.0, np.float32)
        scale, is_scaled, is_added = jnp.ones_like(bias), False, False
        for equation, atom in self.steps:
            if atom is None:
                continue
            vector, primitive = (
                jnp.broadcast_to(jnp.ravel(read(atom)), bias.shape),
                equation.primitive,
            )
            if primitive in _FACTORS:
                scale, is_scaled = primitive.bind(scale, vector, **equation.params), True
            elif is_scaled:
                shift = primitive.bind(shift, vector, **equation.params)
            else:
                bias, is_added = primitive.bind(bias, vector, **equation.params), True
        return Vectors(bias, scale, shift) if is_scaled else Vectors(bias if is_added else None)


def starting_at(
    product: JaxprEqn,
    sole_readers: Mapping[Var, JaxprEqn],
    may_activate: Callable[[JaxprEqn], bool],
) -> Chain | None:
    axis = _channel_axis(product)
    if axis is None:
        return None
    y, steps = product.outvars[0], list[Step]()
    channels = y.aval.shape[axis]
    while (reader := sole_readers.get(y)) and (step := _step(reader, y, axis, steps)):
        y, steps = reader.outvars[0], [*steps, step]
    activation = reader if reader is not None and may_activate(reader) else None
    # Alone, or with only a bias, XLA's own matrix product is about as fast.
    is_conv = product.primitive is primitives.conv_general_dilated_p
    gains = activation is not None or (is_conv and any(step.vector is not None for step in steps))
    return Chain(product, channels, steps, activation) if gains else None


def _channel_axis(equation: JaxprEqn) -> int | None:
    """That of a product's result, from the end. None if no chain may start with the equation."""
    if equation.primitive is primitives.conv_general_dilated_p:
        order = equation.params["dimension_numbers"].out_spec
        axis = order[1] - len(order)
    elif equation.primitive is primitives.dot_general_p and products.is_dense(equation):
        axis = -1
    else:
        return None
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    return axis if all(map(_is_plain, avals)) and is_static(avals[-1].shape[axis]) else None


def _is_plain(aval: Any) -> bool:
    # In half precision, each step of a chain is rounded.
    if aval.dtype != np.float32 or is_empty(aval.shape):
        return False
    return not aval.sharding.mesh.explicit_axes and not is_reduced(aval)


def _step(equation: JaxprEqn, y: Any, axis: int, earlier: Sequence[Step]) -> Step | None:
    primitive = equation.primitive
    if primitive not in (*_SUMS, *_FACTORS, *_RESHAPES):
        return None
    result: Any = equation.outvars[0].aval
    if not _is_plain(result) or result.shape[axis:] != y.aval.shape[axis:]:
        return None
    if primitive in _RESHAPES:
        return (
            Step(equation, None) if len(equation.invars) == 1 and _keeps_order(equation) else None
        )

    left, right = equation.invars
    if left is not y and primitive not in (primitives.add_p, primitives.mul_p):
        return None
    vector: Any = right if left is y else left
    shape = vector.aval.shape
    if result.shape != y.aval.shape or (shape and math.prod(shape) != shape[axis]):
        return None
    if primitive in _FACTORS and _is_shifted(earlier):
        return None
    return Step(equation, vector)


def _keeps_order(reshape: JaxprEqn) -> bool:
    return reshape.primitive is primitives.squeeze_p or reshape.params["dimensions"] is None


def _is_shifted(steps: Sequence[Step]) -> bool:
    """Whether a sum has followed a factor."""
    kinds = [step.equation.primitive in _FACTORS for step in steps if step.vector is not None]
    return any(kinds) and not kinds[-1]
