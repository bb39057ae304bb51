"""The derivative rule by which a gradient from outside leaves the weights' part until last.

In a step, `data @ weights` has the tangent `d_data @ weights + data @ d_weights`. Once the loop
has run, the second term is one product for all steps. The rule feeds that to the loop's tangent as
a scanned *offset*. JAX transposes it to one product after the backward loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxact import _compat
from jaxact._accelerate.loops.body import Loop, Product
from jaxact._accelerate.loops.schedule import Schedule
from jaxact.lowering._core.setting import current_setting, use_setting
from jaxact.primitives._core.derivatives import along

Function: TypeAlias = Callable[..., Sequence[Array]]


class Programs(NamedTuple):
    """They have an array of weights, of offsets and of data for each recurrent product."""

    weights: ClosedJaxpr  # From the scan's operands.
    loop: ClosedJaxpr  # From the weights, those operands and the offsets to the results and data.
    products: ClosedJaxpr  # From the weights and the data to arrays like the offsets.


class Derivable(Protocol):
    @property
    def has_stacks(self) -> bool: ...
    @property
    def for_gradients(self) -> Programs: ...


@jax.custom_jvp
def _offset(y: Array, zeros: Array) -> Array:
    """`y + zeros`, whose value does not read those."""
    return y


_offset.defjvps(lambda tangent, *_: tangent, lambda tangent, *_: tangent)


def programs(loop: Loop, avals: Sequence[Any]) -> Programs:
    layers = [layer for layer in loop.recurrent_layers() if loop.is_rearranged(layer.weights)]
    weights = [Var(layer.weights.aval) for layer in layers]
    offsets = [Var(layer.result.aval) for layer in layers]
    replacements = {
        id(layer.equation): _with_offset(loop, layer, *own)
        for layer, *own in zip(layers, weights, offsets, strict=True)
    }
    changed = loop.replacing(
        replacements,
        fixed=[*weights, *loop.fixed],
        sliced=[*loop.sliced, *offsets],
        stacked=[*loop.stacked, *(layer.data for layer in layers)],
    )

    def read_weights(*operands: Array) -> list[Array]:
        fixed = dict(zip(loop.fixed, operands, strict=False))
        return loop.evaluate(fixed, [layer.weights for layer in layers])

    def multiply(*arrays: Array) -> list[Array]:
        return [
            loop.for_all_steps({layer.weights: matrix}, {layer.data: data}, [layer.result])[0]
            for layer, matrix, data in zip(layers, arrays, arrays[len(layers) :], strict=False)
        ]

    def stacked(value: Any) -> Any:
        return jax.ShapeDtypeStruct((loop.length, *value.aval.shape), value.aval.dtype)

    matrices = [matrix.aval for matrix in weights]
    return Programs(
        jax.make_jaxpr(read_weights)(*avals),
        jax.make_jaxpr(Schedule(changed, math.inf).run)(*matrices, *avals, *map(stacked, offsets)),
        jax.make_jaxpr(multiply)(*matrices, *(stacked(layer.data) for layer in layers)),
    )


def _with_offset(loop: Loop, layer: Product, weights: Var, offset: Var) -> list[JaxprEqn]:
    operands = [layer.data, weights] if layer.side else [weights, layer.data]
    product = layer.equation.replace(invars=operands, outvars=[Var(layer.result.aval)])
    return [product, *loop.spliced(_offset, [*product.outvars, offset], [layer.result], product)]


def with_rule(
    value: Function, loop: Derivable, swapped: Callable[[ClosedJaxpr], Function], *operands: Array
) -> Sequence[Array]:
    """Calls `value`, which runs the loop, with that rule. `swapped` makes a program's other swaps.

    The rule keeps each step's arrays, as a gradient does anyway and forward mode does not. One that
    is traced later, as under `jit`, cannot tell which it serves. It then keeps them only if the
    loop has stacks already.
    """
    setting, has_returned = current_setting(), False

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        point, directions = ([arrays[i] for i in moving] for arrays in (primals, tangents))
        perturbed = _Perturbed()
        with use_setting(setting):
            is_gradient = any(map(_compat.is_being_linearized, directions))
            if is_gradient or (has_returned and loop.has_stacks):
                results, slopes = _deferring(
                    loop.for_gradients, swapped, perturbed, primals, moving, directions
                )
            else:
                fn = along(lambda *operands: perturbed.noted(value(*operands)), primals, moving)
                results, slopes = jax.jvp(fn, point, directions)
        return results, perturbed.with_symbolic_zeros(results, slopes)

    call = jax.custom_jvp(lambda *operands: list(value(*operands)))
    call.defjvp(rule, symbolic_zeros=True)
    results = call(*operands)
    has_returned = True
    return results


class _Perturbed:
    """Learns which of a function's results have tangents. `jax.jvp` gives the others zeros."""

    def __init__(self) -> None:
        self.indices: list[int] = []

    def noted(self, results: Sequence[Array]) -> list[Array]:
        def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
            self.indices = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            return list(primals), list(tangents)

        identity = jax.custom_jvp(lambda *arrays: list(arrays))
        identity.defjvp(rule, symbolic_zeros=True)
        return identity(*results)

    def with_symbolic_zeros(self, results: Sequence[Array], tangents: Sequence[Array]) -> list[Any]:
        return [
            tangents[i] if i in self.indices else SymbolicZero(jax.typeof(y).to_tangent_aval())
            for i, y in enumerate(results)
        ]


def _deferring(
    traced: Programs,
    swapped: Callable[[ClosedJaxpr], Function],
    perturbed: _Perturbed,
    primals: Sequence[Array],
    moving: Sequence[int],
    directions: Sequence[Array],
) -> tuple[list[Array], list[Array]]:
    read_weights, run, multiply = map(swapped, traced)
    point, trained = [primals[i] for i in moving], _Perturbed()
    fn = along(lambda *operands: trained.noted(read_weights(*operands)), primals, moving)
    weights, weight_tangents = jax.jvp(fn, point, list(directions))
    zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in traced.products.out_avals]
    count = len(traced.loop.out_avals) - len(zeros)

    def with_offsets(*arrays: Array) -> tuple[list[Array], Sequence[Array]]:
        results = run(*weights, *arrays)
        return perturbed.noted(results[:count]), results[count:]

    indices = [*moving, *(len(primals) + i for i in trained.indices)]
    results, linear, data = jax.linearize(
        along(with_offsets, [*primals, *zeros], indices),
        *point,
        *(zeros[i] for i in trained.indices),
        has_aux=True,
    )
    products = along(multiply, [*weights, *data], trained.indices)
    at, towards = ([arrays[i] for i in trained.indices] for arrays in (weights, weight_tangents))
    _, offsets = jax.jvp(products, at, towards)
    return results, linear(*directions, *(offsets[i] for i in trained.indices))
