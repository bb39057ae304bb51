"""Puts a step's rows first in its products.

Under `vmap`, `weights @ x` gives its examples as columns, and JAX transposes them later. That
would be a slow pass in each step, and another over each stack.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate.graph import read_by
from jaxact._accelerate.loops.body import ADDING, Loop

_AXIS_PARAMETERS = {"split": "axis", "concatenate": "dimension"}


def rows_first(loop: Loop) -> Loop:
    by_columns = {
        id(layer.equation)
        for layer in loop.layers
        if layer.side == 0
        and all(x.aval.ndim == 2 for x in (layer.weights, layer.data, layer.result))
    }
    changes: dict[int, list[JaxprEqn]] = {}
    transposed: dict[Var, Var] = {}  # For some values, the variable with their transposition.

    def give_transposed(old: JaxprEqn, operands: Sequence[Any], **params: Any) -> None:
        results: list[Any] = old.outvars
        own = [Var(y.aval.update(shape=y.aval.shape[::-1])) for y in results]
        transposed.update(zip(results, own, strict=True))
        new = old.replace(invars=list(operands), outvars=own, params=old.params | params)
        changes[id(old)] = [new]
        for y in results:
            changes[id(old)] += loop.spliced(jnp.transpose, [transposed[y]], [y], old)

    for old in loop.equations:
        twins = [transposed[x] for x in read_by([old]) if x in transposed]
        name, has_twins = old.primitive.name, len(twins) == len(old.invars)
        if id(old) in by_columns:
            summed, batch = old.params["dimension_numbers"]
            give_transposed(old, old.invars[::-1], dimension_numbers=(summed[::-1], batch))
        elif name == "transpose" and old.params["permutation"] == (1, 0):
            transposed.update(zip(old.outvars, read_by([old]), strict=False))
            if has_twins:
                changes[id(old)] = loop.spliced(jnp.copy, twins, old.outvars, old)
        elif has_twins and name in ADDING:
            give_transposed(old, twins)
        elif has_twins and (axis := _AXIS_PARAMETERS.get(name)):
            give_transposed(old, twins, **{axis: 1 - old.params[axis]})
    return loop.replacing(changes)
