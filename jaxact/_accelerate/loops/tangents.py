"""The derivative rule of a loop, which runs the programs of offsets.py for a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr

from jaxact import _compat
from jaxact._accelerate.loops.offsets import Programs
from jaxact._accelerate.loops.perturbed import Perturbed
from jaxact.lowering._core.setting import current_setting, use_setting
from jaxact.primitives._core.derivatives import along

Function: TypeAlias = Callable[..., Sequence[Array]]


class Finish(NamedTuple):
    """What is still to be done to the rule's programs."""

    swapped: Callable[[ClosedJaxpr], Function]  # Makes the other swaps, before a derivative.
    in_kernels: Callable[..., Any]  # After it, calls a function with its loops as kernels.


class Derivable(Protocol):
    @property
    def has_stacks(self) -> bool: ...
    @property
    def for_gradients(self) -> Programs: ...


def with_rule(
    value: Function, loop: Derivable, finish: Finish, *operands: Array
) -> Sequence[Array]:
    """Calls `value`, which runs the loop, with that rule.

    The rule keeps each step's arrays, as a gradient does anyway and forward mode does not. One that
    is traced later, as under `jit`, cannot tell which it serves. It then keeps them only if the
    loop has stacks already.
    """
    setting, has_returned = current_setting(), False

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        point, directions = ([arrays[i] for i in moving] for arrays in (primals, tangents))
        perturbed = Perturbed()
        with use_setting(setting):
            is_gradient = any(map(_compat.is_being_linearized, directions))
            if is_gradient or (has_returned and loop.has_stacks):
                results, slopes = _deferring(
                    loop.for_gradients, finish, perturbed, primals, moving, directions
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


def _deferring(
    traced: Programs,
    finish: Finish,
    perturbed: Perturbed,
    primals: Sequence[Array],
    moving: Sequence[int],
    directions: Sequence[Array],
) -> tuple[list[Array], list[Array]]:
    read_parameters, run, sums = map(finish.swapped, traced)
    point, trained = [primals[i] for i in moving], Perturbed()
    fn = along(lambda *operands: trained.noted(read_parameters(*operands)), primals, moving)
    parameters, slopes = jax.jvp(fn, point, list(directions))
    zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in traced.sums.out_avals]
    count = len(traced.loop.out_avals) - (len(traced.sums.in_avals) - len(parameters))

    def with_offsets(operands: Sequence[Array], offsets: Sequence[Array]) -> Any:
        given = along(lambda *all: run(*parameters, *all, *(offsets or zeros)), primals, moving)
        results = given(*operands)
        return perturbed.noted(results[:count]), results[count:]

    offsets = zeros if trained.indices else []
    results, linear, data = finish.in_kernels(
        lambda: jax.linearize(with_offsets, point, offsets, has_aux=True)
    )
    if offsets:
        at, towards = ([arrays[i] for i in trained.indices] for arrays in (parameters, slopes))
        _, offsets = jax.jvp(along(sums, [*parameters, *data], trained.indices), at, towards)
    return results, finish.in_kernels(lambda: linear(list(directions), list(offsets)))
