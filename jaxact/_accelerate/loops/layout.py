"""Puts a step's rows first in its products.

Under `vmap`, `weights @ x` gives its examples as columns, and JAX transposes them later. That
would be a slow pass in each step, and another over each stack.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxact import _compat
from jaxact._accelerate.graph import read_by
from jaxact._accelerate.loops.body import ADDING, Loop


def rows_first(loop: Loop) -> Loop:
    by_columns = {
        id(layer.equation)
        for layer in loop.layers
        if layer.side == 0
        and all(x.aval.ndim == 2 for x in (layer.weights, layer.data, layer.result))
    }
    changes: dict[int, list[JaxprEqn]] = {}
    transposed: dict[Var, Var] = {}  # For some values, the variable with their transposition.

    def give_transposed(old: JaxprEqn, fn: Callable[..., Array], operands: Sequence[Any]) -> None:
        result: Any = old.outvars[0]
        own = transposed[result] = Var(result.aval.update(shape=result.aval.shape[::-1]))
        changes[id(old)] = loop.spliced(fn, operands, [own], old)
        changes[id(old)] += loop.spliced(jnp.transpose, [own], [result], old)

    for old in loop.equations:
        twins = [transposed[x] for x in read_by([old]) if x in transposed]
        name = old.primitive.name if len(twins) == len(old.invars) else None
        if id(old) in by_columns:
            give_transposed(old, partial(_exchanged, old), old.invars)
        elif name in ADDING:
            give_transposed(old, lax.add, twins)
        elif name == "transpose" and old.params["permutation"] == (1, 0):
            changes[id(old)] = loop.spliced(jnp.copy, twins, old.outvars, old)
    return loop.replacing(changes)


def _exchanged(product: JaxprEqn, weights: Array, data: Array) -> Array:
    summed, batch = product.params["dimension_numbers"]
    changes = {"dimension_numbers": (summed[::-1], batch)}
    return _compat.bind_again(product, [data, weights], changes)[0]
