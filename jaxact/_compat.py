"""All that depends on the version or the internals of JAX or Flax.

The tests check that each assumption holds.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives
from jax.interpreters import mlir

# Workarounds.


def fence_product(y: Array) -> Array:
    """`y`, a matrix product, kept apart from the caller's reductions where that is needed.

    jaxlib 0.10.2's CPU compiler fuses the two, and gets thousands of rows wrong if a long operand
    is transposed. That fusion stops at `reduce_precision`, a no-op here. 0.11.0 mends it.
    """
    if jaxlib.__version__ != "0.10.2" or not jnp.issubdtype(y.dtype, jnp.floating):
        return y
    info = jnp.finfo(y.dtype)
    return lax.reduce_precision(y, info.nexp, info.nmant)


# Abstract values.


def with_weak_type(x: Array, weak: bool) -> Array:
    if jax.typeof(x).weak_type == weak:
        return x
    return primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=weak, sharding=None
    )


def varying_axes(x: Array) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which x may differ between devices."""
    return jax.typeof(x).manual_axis_type.varying


def unvarying(aval: ShapedArray) -> ShapedArray:
    """`aval` as one device sees it, so that a lowering's loops need not track varying axes."""
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType())


# Lowering.


def lowered_avals(ctx: Any) -> tuple[Sequence[ShapedArray], Sequence[ShapedArray]]:
    """The operands and results of a lowering rule's context, for a primitive on arrays."""
    return ctx.avals_in, ctx.avals_out


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will split the operation being lowered across devices."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        return axes.num_devices > 1
    return not set(axes.manual_axes) >= set(axes.mesh.axis_names)


def partition_count(lowered: jax.stages.Lowered) -> int:
    """The number of devices across which a program is split."""
    module: Any = lowered.compiler_ir()
    return module.operation.attributes["mhlo.num_partitions"].value


# Equations.

# For the higher-order primitives that `accelerate` enters, the parameters that hold their code.
BODY_PARAMETERS = {
    "jit": ("jaxpr",),
    primitives.closed_call_p.name: ("call_jaxpr",),  # Its name differs between versions.
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
}


def operand_avals(equation: Any) -> list[ShapedArray]:
    """The operands of an equation on arrays."""
    return [variable.aval for variable in equation.invars]


def bind_again(
    equation: JaxprEqn, operands: Sequence[object], params: Mapping[str, Any]
) -> list[Array]:
    """The results of an equation's primitive on other operands, with parameters as a jaxpr has."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def call_name(equation: JaxprEqn) -> str | None:
    """The name of the function, if the equation is a call of a `jit` or a `custom_jvp`."""
    if equation.primitive is primitives.custom_jvp_call_p:
        return equation.params["call_jaxpr"].jaxpr.debug_info.func_name
    return equation.params["name"] if equation.primitive is primitives.jit_p else None


def call_body(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The code of such a call, unless it is a `jit` that also places its operands or results."""
    params = equation.params
    if equation.primitive is primitives.custom_jvp_call_p:
        return params["call_jaxpr"]
    if equation.primitive is not primitives.jit_p:
        return None
    placements = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(isinstance(placement, jax.sharding.Sharding) for placement in placements)
    return None if is_placed else params["jaxpr"]


# Flax NNX.


def nnx_attributes(node: object) -> dict[str, object]:
    """A module's attributes, without the records that NNX renews whenever one is set."""
    return {key: value for key, value in vars(node).items() if not key.startswith("_pytree__")}


def nnx_is_tracked_by_jax(variable: Any) -> bool:
    """Whether JAX itself sees writes to a variable, from any trace."""
    return variable.hijax
