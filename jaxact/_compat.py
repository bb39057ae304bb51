"""All that depends on the version or the internals of JAX, or of a library that is built on it.

The tests check that each assumption holds.
"""

import contextlib
import copy
import dataclasses
import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental import checkify
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    primitives,
    set_current_trace,
)
from jax.interpreters import mlir, partial_eval, xla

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


def counts_each_random_entry(equation: JaxprEqn) -> bool:
    """Whether Threefry encrypts each entry's index there. That is the default; the flag may go."""
    with equation.ctx.manager:
        return getattr(jax.config, "jax_threefry_partitionable", True)


# Abstract values.


def with_weak_type(x: Array, weak: bool) -> Array:
    if jax.typeof(x).weak_type == weak:
        return x
    return primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=weak, sharding=None
    )


def partitions(aval: ShapedArray) -> tuple[Any, ...]:
    """The entries of its `PartitionSpec`, which refuses to be indexed if it is (un)reduced."""
    return tuple(aval.sharding.spec.partitions)


def varying_axes(aval: ShapedArray) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which the array may differ between devices."""
    return aval.manual_axis_type.varying


def reduced_axes(aval: ShapedArray) -> frozenset[Hashable]:
    """The mesh axes, explicit or of a `shard_map`, along which the array is reduced."""
    return aval.sharding.spec.reduced | aval.manual_axis_type.reduced


def unreduced_axes(aval: ShapedArray) -> frozenset[Hashable]:
    """The mesh axes, explicit or of a `shard_map`, along which each device holds a term of it.

    In a transposition rule, an `UndefinedPrimal` has the type of its cotangent. So these are also
    the axes along which that operand was reduced.
    """
    return aval.sharding.spec.unreduced | aval.manual_axis_type.unreduced


def with_manual_axes(aval: ShapedArray, **axes: frozenset[Hashable]) -> ShapedArray:
    """`aval`, `varying`, `reduced` and `unreduced` along just the given axes of a `shard_map`."""
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(**axes))


def unvarying(aval: ShapedArray) -> ShapedArray:
    """`aval` as one device sees it, so that a lowering's loops need not track varying axes."""
    return with_manual_axes(aval)


def define_manual_cast(name: str) -> Primitive:
    """A primitive that changes no value, and gives its operand the type of `with_manual_axes`."""

    def holds_unreduced(aval: ShapedArray, **axes: frozenset[Hashable]) -> bool:
        return aval.is_high or with_manual_axes(aval, **axes).is_high

    def rewrap(x: Array, **axes: frozenset[Hashable]) -> Array:
        aval = jax.typeof(x)
        return with_manual_axes(aval, **axes).raise_val(*aval.lower_val(x))

    cast: Any = Primitive(name)
    cast.def_impl(partial(xla.apply_primitive, cast))
    cast.def_abstract_eval(with_manual_axes)
    mlir.register_lowering(cast, lambda ctx, x, **_: [x])
    # In jax 0.12 an unreduced array wraps a varying one, and is unwrapped before the lowering.
    cast.is_high, cast.to_lojax = holds_unreduced, rewrap
    return cast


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


def with_known_device(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """The context of a program for one device, in which `custom_partitioning` can be lowered.

    That primitive wants to count the devices, and JAX supplies them only if it is in the traced
    program. cuDNN's attention brings it in later, while one of ours is lowered.
    """
    axes = ctx.module_context.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices > 1:
        return ctx
    known = dataclasses.replace(axes, device_assignment=tuple(jax.local_devices()[:1]))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=known))


def donates_all_like(ctx: mlir.LoweringRuleContext, value: mlir.ir.Value) -> bool:
    """Whether the program being lowered has arguments of this type, and may overwrite them all."""
    main: Any = ctx.module_context.symbol_table["main"]
    attributes = main.arg_attrs if "arg_attrs" in main.attributes else []
    donated = [
        "tf.aliasing_output" in marks or "jax.buffer_donor" in marks
        for argument, marks in zip(main.arguments, attributes, strict=False)
        if argument.type == value.type
    ]
    return bool(donated) and all(donated)


def partition_count(lowered: jax.stages.Lowered) -> int:
    """The number of devices across which a program is split."""
    module: Any = lowered.compiler_ir()
    return module.operation.attributes["mhlo.num_partitions"].value


# checkify, whose table of rules is not public.


def add_checks(
    primitive: Primitive,
    indices_of: Callable[..., Iterable[tuple[Array, Any]]] = lambda *_, **__: (),
) -> None:
    """Has `checkify` look for NaNs in the primitive's results, as it does in JAX's arithmetic.

    From the primitive's arguments, `indices_of` gives indices and the lengths that they must be in.
    """
    rules = sys.modules[checkify.checkify.__module__]

    def rule(*args: Any, **params: Any) -> Any:
        # From jax 0.12 on, a context comes first.
        start = 0 if isinstance(args[0], checkify.Error) else 1
        context, (error, enabled, *operands) = args[:start], args[start:]
        checked = indices_of(*operands, **params) if checkify.index_checks <= enabled else ()
        for index, length in checked:
            error, _ = rules.error_checks[lax.dynamic_slice_p](
                *context, error, enabled, jnp.zeros(length, bool), index, slice_sizes=(1,)
            )
        return rules.nan_error_check(primitive, *context, error, enabled, *operands, **params)

    rules.error_checks[primitive] = rule


def add_checks_of_a_wrapper(primitive: Primitive) -> None:
    """Has `checkify` check the one equation in the primitive's parameter `jaxpr` instead."""
    checks = sys.modules[checkify.checkify.__module__].error_checks

    def rule(*args: Any, jaxpr: Jaxpr, **_: Any) -> Any:
        (inner,) = jaxpr.eqns
        return checks[inner.primitive](*args, **inner.params)

    checks[primitive] = rule


# Partial evaluation, whose tables of rules are not documented.


def dependent_results(jaxpr: Jaxpr, among: Sequence[bool]) -> list[bool]:
    """For each result, whether it depends on one of the arguments that are marked."""
    places = range(len(jaxpr.outvars))
    taken = (partial_eval.dce_jaxpr(jaxpr, [j == i for j in places])[1] for i in places)
    return [any(map(operator.and_, arguments, among)) for arguments in taken]


def add_rules_of_a_wrapper(primitive: Primitive, alone: Callable[[JaxprEqn], Jaxpr]) -> None:
    """For a primitive that stands for one equation. Its parameter `jaxpr` is `alone` of that.

    Results that nothing reads are dropped. If some are known while others are not, it is unwrapped.
    """

    def prune(*args: Any) -> tuple[list[bool], JaxprEqn | None]:
        *wanted, equation = args  # From jax 0.12 on, two arguments say what is wanted.
        (inner,) = equation.params["jaxpr"].eqns
        inner = inner.replace(invars=equation.invars, outvars=equation.outvars)
        rule: Callable[..., Any] = partial_eval.dce_rules[inner.primitive]
        taken, left = rule(*wanted, inner)
        if left is None:
            return taken, None
        params = {**equation.params, "jaxpr": alone(left)}
        return taken, equation.replace(invars=left.invars, outvars=left.outvars, params=params)

    def evaluate_partly(trace: Any, *tracers: Any, **params: Any) -> Any:
        is_unknown = [not trace.to_jaxpr_tracer(x).is_known() for x in tracers]
        if not any(is_unknown) or all(dependent_results(params["jaxpr"], is_unknown)):
            return trace.default_process_primitive(primitive, tracers, params)
        with set_current_trace(trace):
            return jax.core.eval_jaxpr(params["jaxpr"], (), *tracers)

    partial_eval.dce_rules[primitive] = prune
    partial_eval.custom_partial_eval_rules[primitive] = evaluate_partly


# Traces.


@contextlib.contextmanager
def revived(tracers: Iterable[Any]) -> Iterator[None]:
    """Lets tracers of finished transformations become the constants of a new `make_jaxpr`.

    Each passes to a valid copy of its trace, since from jax 0.12 on the forward rule of a
    `custom_vjp` refuses the very trace that recorded its call.
    """
    owners = [(tracer, tracer._trace) for tracer in tracers]
    for tracer, trace in owners:
        tracer._trace = copy.copy(trace)
        tracer._trace._invalidated = False
    try:
        yield
    finally:
        for tracer, trace in owners:
            tracer._trace = trace


def inside_tracer(tracer: Any) -> object:
    """The variable or literal that it stands for in a jaxpr, or the batch that a `vmap` maps."""
    return getattr(tracer, "val", None)


def is_being_linearized(tangent: object) -> bool:
    """Whether a rule's tangent is known to be that of a gradient, and not of forward mode."""
    if isinstance(tangent, partial_eval.JaxprTracer):
        return True
    return isinstance(tangent, jax.core.Tracer) and is_being_linearized(inside_tracer(tangent))


def is_transposition(x: Array) -> bool:
    """Whether it is known to be the result of one, as `w.T` is inside `jit`."""
    return getattr(getattr(x, "parent", None), "primitive", None) is lax.transpose_p


def is_of_trace(x: Any, trace: Any) -> bool:
    """Whether it is a tracer of that `make_jaxpr`, revived or not."""
    return isinstance(x, jax.core.Tracer) and getattr(x._trace, "frame", None) is trace.frame


def mapped_sizes(trace: Any) -> Iterator[Any]:
    """Those of the `vmap`s around a trace, up to any `jit`, whose trace may serve other callers."""
    while trace is not None and not hasattr(trace, "frame"):
        if hasattr(trace, "axis_data"):
            yield trace.axis_data.size
        trace = getattr(trace, "parent_trace", None)


# Jitted functions.


def is_jitted(fn: object) -> bool:
    return isinstance(fn, type(jax.nn.silu))


def inlined(jitted: Any) -> Any:
    """It shares the traces of a jitted function, and leaves their equations in the caller's."""
    info = jitted._jit_info
    statics = {"static_argnums": info.static_argnums, "static_argnames": info.static_argnames}
    # From jax 0.12 on, `inline=True` leaves a call. The sigmoid has the value that does not.
    return jax.jit(jitted._fun, inline=vars(jax.nn.sigmoid)["_jit_info"].inline, **statics)


def jit_like(jitted: Any, fn: Callable[..., Any]) -> Any:
    """`fn`, jitted with all the options of another function."""
    return sys.modules["jax._src.pjit"]._cpp_pjit(fn, jitted._jit_info)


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
    "RematTraced": ("jaxpr",),  # Under `jax_remat3`.
    "Scan3": ("jaxpr",),  # Under `jax_scan3`.
}

# The primitives by which `shard_map` makes an invariant and a reduced operand vary. The name of
# the second differs between versions.
CASTS_TO_VARYING = {"pvary", "reduced_vary_cast", "reduced_vary_cast_p"}


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """The one that has the variables. From jax 0.12 on, a closed jaxpr is a `Jaxpr` itself."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_arguments(
    body: Jaxpr | ClosedJaxpr, arguments: Sequence[Var], equations: Sequence[JaxprEqn]
) -> Jaxpr | ClosedJaxpr:
    """Open or closed as `body` is. Its debug information would name the old arguments."""
    old = open_jaxpr(body)
    names = old.debug_info.with_unknown_names()
    new = old.replace(invars=list(arguments), eqns=list(equations), debug_info=names)
    return new if isinstance(body, Jaxpr) else ClosedJaxpr(new, body.consts)


def operand_avals(equation: Any) -> list[ShapedArray]:
    """The operands of an equation on arrays."""
    return [variable.aval for variable in equation.invars]


def kind(equation: JaxprEqn) -> str:
    """Its primitive's name. JAX's newer primitives are objects, which one primitive calls."""
    held = equation.params.get("_prim")
    return equation.primitive.name if held is None else type(held).__name__


def has_effects(equation: JaxprEqn) -> bool:
    """Under `jax_scan3`, a loop writes to its carry's `Ref` and declares no effect."""
    refs = (isinstance(atom.aval, jax.ref.AbstractRef) for atom in equation.invars)
    return bool(equation.effects) or ("_prim" in equation.params and any(refs))


def parameters(equation: JaxprEqn) -> Mapping[str, Any]:
    """Those of the primitive that `kind` names."""
    held = equation.params.get("_prim")
    return equation.params if held is None else held.params


def inner_jaxprs(equation: JaxprEqn) -> Iterator[Jaxpr]:
    for value in parameters(equation).values():
        for item in value if isinstance(value, tuple) else [value]:
            item = item.jaxpr if isinstance(item, jax.stages.Traced) else item
            if isinstance(item, Jaxpr | ClosedJaxpr):
                yield open_jaxpr(item)


def bind_again(
    equation: JaxprEqn, operands: Sequence[object], changes: Mapping[str, Any] = {}
) -> list[Array]:
    """The results of an equation on other operands, and with `changes` to its `parameters`."""
    primitive, params = equation.primitive, {**parameters(equation), **changes}
    if "_prim" in equation.params:
        held = copy.copy(equation.params["_prim"])
        vars(held).update(changes, params=params)
        params = {"_prim": held}
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def evaluate(equations: Sequence[JaxprEqn], values: dict[Var, Any]) -> None:
    """Adds the equations' results to the values of the variables that they read."""
    for equation in equations:
        operands = [x.val if isinstance(x, Literal) else values[x] for x in equation.invars]
        values.update(zip(equation.outvars, bind_again(equation, operands), strict=True))


def is_custom_jvp(equation: JaxprEqn) -> bool:
    return kind(equation) in ("custom_jvp_call", "CustomJVPTraced")


def is_custom_vjp(equation: JaxprEqn) -> bool:
    return kind(equation) in ("custom_vjp_call", "CustomVJPTraced")


def without_custom_jvp(
    primitive: Primitive, params: Mapping[str, Any]
) -> tuple[Primitive, Mapping[str, Any]]:
    """For a `custom_jvp` around a single operation, that operation. Any other is itself."""
    if primitive is primitives.custom_jvp_call_p and len(params["call_jaxpr"].eqns) == 1:
        (only,) = params["call_jaxpr"].eqns
        return only.primitive, only.params
    return primitive, params


def may_donate(equation: JaxprEqn) -> bool:
    """Whether it, or a call in it, deletes an operand when it runs outside `jit`."""
    semantics = (each.name for each in equation.params.get("copy_semantics", ()))
    if any(equation.params.get("donated_invars", ())) or "DONATE_INPUT" in semantics:
        return True
    return any(may_donate(inner) for body in inner_jaxprs(equation) for inner in body.eqns)


def call_name(equation: JaxprEqn) -> str | None:
    """The name of the function, if the equation is a call of a `jit` or a `custom_jvp`."""
    if is_custom_jvp(equation):
        return next(inner_jaxprs(equation)).debug_info.func_name
    return equation.params["name"] if equation.primitive is primitives.jit_p else None


def call_body(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The code of such a call, unless it is a `jit` that also places its operands or results."""
    params = parameters(equation)
    if is_custom_jvp(equation):
        return params["traced"].jaxpr if "traced" in params else params["call_jaxpr"]
    if equation.primitive is not primitives.jit_p:
        return None
    placements = (*params["in_shardings"], *params["out_shardings"])
    is_placed = any(isinstance(placement, jax.sharding.Sharding) for placement in placements)
    return None if is_placed else params["jaxpr"]


def is_softmax_or_logsumexp(equation: JaxprEqn) -> bool:
    """Whether it calls JAX's own, in a version or a mode that gives it a derivative rule."""
    is_named_so = call_name(equation) in ("_softmax", "_logsumexp_impl")
    return (
        is_named_so and is_custom_jvp(equation) and calls_into(equation, Path(jax.__file__).parent)
    )


def calls_into(equation: JaxprEqn, folder: Path) -> bool:
    """Whether a call's function is defined in or below that folder."""
    file = next(inner_jaxprs(equation)).debug_info.func_filename
    return file is not None and file.startswith(f"{folder}{os.sep}")


def definition_of(call: JaxprEqn) -> str:
    """The name, the file and the line of the function that was traced."""
    return next(inner_jaxprs(call)).debug_info.func_src_info


def source_within(call: JaxprEqn, equation: JaxprEqn, *, is_at_call: bool) -> Any:
    """That of an equation of a call's body, with the call's scopes and transformations too."""
    stack = call.source_info.name_stack + equation.source_info.name_stack
    return (call if is_at_call else equation).source_info.replace(name_stack=stack)


def _name_stack(equation: JaxprEqn, entry_type: str) -> list[str]:
    stack = equation.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == entry_type]


def scopes(equation: JaxprEqn) -> list[str]:
    """The `jax.named_scope`s around an equation in its jaxpr, the outermost first."""
    return _name_stack(equation, "Scope")


def transformations(equation: JaxprEqn) -> list[str]:
    """Those that have made an equation of its jaxpr, such as "jvp" and "transpose"."""
    return _name_stack(equation, "Transform")


# Flax NNX.


def nnx_attributes(node: object) -> dict[str, object]:
    """A module's attributes, without the records that NNX renews whenever one is set."""
    return {key: value for key, value in vars(node).items() if not key.startswith("_pytree__")}


def nnx_is_tracked_by_jax(variable: Any) -> bool:
    """Whether JAX itself sees writes to a variable, from any trace."""
    return variable.hijax


# Flax linen, Keras, Haiku and NumPyro. Each is used only by a program that has imported it.


def running_linen_module() -> Any:
    """The innermost module whose method is being called, or None."""
    linen = sys.modules.get("flax.linen.module")
    return None if linen is None else linen._context.module_stack[-1]


def keras_stored_value(variable: Any) -> Array | None:
    """A variable's value outside any `StatelessScope`, or None if it has none yet."""
    return variable._value


def keras_mask(x: object) -> Array | None:
    return sys.modules["keras.src.backend.common.masking"].get_keras_mask(x)


def set_keras_mask(x: Array, mask: Array) -> None:
    sys.modules["keras.src.backend.common.masking"].set_keras_mask(x, mask)


def is_in_haiku_transform() -> bool:
    return "haiku" in sys.modules and sys.modules["haiku._src.base"].inside_transform()


def with_haiku_state(transformation: Callable[..., Any]) -> Callable[..., Any]:
    """A transformation that passes Haiku's state in as a keyword, and out as a result."""
    return sys.modules["haiku._src.stateful"].thread_hk_state_in_kwargs(transformation)


def is_under_numpyro_handler() -> bool:
    return "numpyro" in sys.modules and bool(sys.modules["numpyro.primitives"]._PYRO_STACK)
