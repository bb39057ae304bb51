"""The one place that builds a primitive and registers its rules.

Besides its own parameters, every primitive has two that its rules and candidates never see:

- `setting` is the implementation that was in force when the operator was called. It is put back in
  force around each rule, so that the backward pass is lowered like the forward pass.
- `vmaps` are those that the primitive could not absorb as batch axes. Rules and candidates are
  written for one example, and are mapped over them here.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact import _compat
from jaxact.lowering._core import dispatch, loops
from jaxact.lowering._core.dispatch import Candidate, Choice, Formula, Target
from jaxact.lowering._core.setting import (
    Setting,
    current_setting,
    is_inline,
    lowered_primitive,
    use_setting,
)
from jaxact.primitives._core import avals, reduced
from jaxact.primitives._core.shards import Merge, Shards
from jaxact.primitives._core.vmaps import Linear, Tangents, Vmaps
from jaxact.shapes._core.arguments import checked_shape
from jaxact.shapes._core.axes import Abstract, ShapeRule, SplitRule
from jaxact.shapes._core.operands import arity_of
from jaxact.shapes._core.sizes import is_empty

# An array, or a list of them from a primitive with several results.
Results: TypeAlias = Any
# `(primals, tangents, **params) -> (results, their tangents)`, with None for a zero, in and out.
JvpRule: TypeAlias = Callable[..., tuple[Results, Results]]
# `(cotangent, *operands, **params) -> cotangents`, which may leave off trailing Nones.
TransposeRule: TypeAlias = Callable[..., Tangents]
# Indices of operands, or a function from `(operand_count, **params)` to them.
Batched: TypeAlias = Collection[int] | Callable[..., Collection[int]]

OPERATORS: dict[Primitive, "Operator"] = {}


def define(
    name: str,
    *,
    shape_rule: ShapeRule,
    candidates: Sequence[Candidate],
    jvp: JvpRule | None = None,
    transpose: TransposeRule | None = None,
    batched: Batched | None = None,
    multiple_results: bool = False,
    inline: Formula | None = None,
    splits: SplitRule | None = None,
    merge: Merge | None = None,
) -> "Operator":
    """Builds the primitive `jaxact_<name>`.

    Args:
      shape_rule: its signature also gives the number of operands.
      candidates: the ways to compute it, in the order in which they are asked.
      jvp: omit it for a primitive that is linear in its first operand and has no other
        differentiable one.
      transpose: gets `ad.UndefinedPrimal` for the operands in which the primitive is linear.
      batched: the operands that may have any leading axes, which they share with the results.
        The default is all of them.
      inline: what a call traces to under `implementation("inline")`, if not its last candidate.
        JAX's own derivatives of it must be right.
      splits: gives the axes along which a kernel may run on each device's shard.
      merge: joins the devices' results along such an axis that a result lacks, if not by a sum.
    """
    operator = Operator(
        name,
        shape_rule,
        candidates,
        jvp,
        transpose,
        batched,
        multiple_results,
        inline,
        splits,
        merge,
    )
    primitive = operator.primitive
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(operator._abstract_eval)
    batching.primitive_batchers[primitive] = operator._batch
    # JAX drops `custom_jvp` rules in places, such as second derivatives through `scan`, so the
    # primitive carries the same rule itself.
    ad.primitive_jvps[primitive] = partial(operator._jvp, ad.Zero)
    if transpose is not None:
        ad.primitive_transposes[primitive] = operator._transpose
    for platform in (None, *dispatch.CPU, *dispatch.GPU):
        mlir.register_lowering(primitive, partial(operator._lower, platform), platform=platform)
    OPERATORS[primitive] = operator
    return operator


class Plan(NamedTuple):
    """The candidate for a call and what it was asked about, which with `shards` is one shard."""

    target: Target
    operands: Sequence[ShapedArray]
    params: Mapping[str, Any]
    choice: Choice
    shards: Shards | None = None


class Operator:
    """A primitive with its rules. Call it to apply it with its `custom_jvp` rule."""

    def __init__(
        self,
        name: str,
        shape_rule: ShapeRule,
        candidates: Sequence[Candidate],
        jvp: JvpRule | None,
        transpose: TransposeRule | None,
        batched: Batched | None,
        multiple_results: bool,
        inline: Formula | None,
        splits: SplitRule | None,
        merge: Merge | None,
    ) -> None:
        self.name = name
        self.primitive = Primitive(f"jaxact_{name}")
        self.primitive.multiple_results = multiple_results
        self.candidates = candidates
        self._shape_rule = shape_rule
        self._jvp_rule: JvpRule = jvp or self._linear_jvp
        self._transpose_rule = transpose
        self._batched = batched
        self._inline = inline or candidates[-1].run
        self._splits, self._merge = splits, merge

    def __call__(self, *operands: Array, **params: Any) -> Results:
        if is_inline():
            return self._inlined(*operands, **params)
        params = {"setting": current_setting(), "vmaps": Vmaps(), **params}
        call = jax.custom_jvp(partial(self.primitive.bind, **params))
        call.defjvp(partial(self._jvp, SymbolicZero, **params), symbolic_zeros=True)
        return call(*avals.vary_together(*operands))

    def bind(self, *operands: Array, **params: object) -> Results:
        """Applies the bare primitive, as derivative rules do on tangents and cotangents."""
        if is_inline() and "setting" not in params:
            return self._inlined(*operands, **params)
        params = {"setting": current_setting(), "vmaps": Vmaps(), **params}
        return self.primitive.bind(*avals.vary_together(*operands), **params)

    def computation(
        self, candidate: Candidate, setting: Setting, vmaps: Vmaps, params: Mapping[str, object]
    ) -> Callable[..., list[Array]]:
        """The function from the operands to the list of results that `candidate` gives."""

        def example(*operands: Array) -> list[Array]:
            with use_setting(setting):
                return self._as_list(candidate.run(*operands, **params))

        def run(*operands: Array) -> list[Array]:
            token = lowered_primitive.set(self.primitive.name)
            try:
                return vmaps.map_function(example)(*operands)
            finally:
                lowered_primitive.reset(token)

        return run

    def plan(
        self,
        target: Target,
        operands: Sequence[ShapedArray],
        vmaps: Vmaps,
        params: Mapping[str, Any],
    ) -> "Plan":
        """How a call runs. Both the lowering and `explain` ask this."""

        def results_of(operands: Sequence[ShapedArray], params: Mapping[str, Any]) -> list[Any]:
            results = self._abstract_eval(*operands, setting=target.setting, vmaps=vmaps, **params)
            return self._as_list(results)

        def plan_for(target: Target, operands: Sequence[ShapedArray], params: Any) -> Plan:
            target = target._replace(examples=vmaps.count(operands))
            choice = dispatch.choose(self.candidates, target, vmaps.examples(operands), params)
            return Plan(target, operands, params, choice)

        meshes = [x.sharding.mesh for x in operands if not x.sharding.mesh.empty]
        explicit = any(mesh.are_all_axes_explicit for mesh in meshes)
        whole = plan_for(target._replace(explicit=explicit), operands, params)
        may_call_kernels = target.platform in dispatch.CPU and not target.exported
        may_call_kernels &= target.setting.implementation == "auto"
        if not (target.partitioned and may_call_kernels and self._splits):
            return whole
        axes = [*vmaps.axes(operands), *self._splits(*vmaps.examples(operands), **params)]
        if (shards := Shards.of(operands, results_of(operands, params), axes)) is None:
            return whole
        local, local_params = shards.local(operands), shards.local_params(params)
        if not shards.gives(results_of(local, local_params)):
            return whole
        own = plan_for(target._replace(partitioned=False), local, local_params)
        if own.choice.candidate.native or own.choice.candidate.composite:
            return own._replace(shards=shards)
        # The shards' reasons against the kernels are the true ones.
        kernels = [refusal for refusal in own.choice.refusals if refusal.candidate.native]
        others = [refusal for refusal in whole.choice.refusals if not refusal.candidate.native]
        return whole._replace(choice=whole.choice._replace(refusals=[*kernels, *others]))

    def _inlined(self, *operands: Array, **params: Any) -> Results:
        operands = tuple(avals.vary_together(*operands))
        types = list(map(jax.typeof, operands))
        results = self._as_list(
            self._abstract_eval(*types, setting=current_setting(), vmaps=Vmaps(), **params)
        )
        formula = self.candidates[-1].run if any(is_empty(x.shape) for x in types) else self._inline

        def compute(*operands: Array) -> Sequence[Array]:
            if all(is_empty(y.shape) for y in results):
                return [jnp.zeros(y.shape, y.dtype) for y in results]
            return self._as_list(formula(*operands, **params))

        is_sharded = any(any(_compat.partitions(x)) for x in types)
        run = avals.ignoring_explicit_axes(compute, results) if is_sharded else compute
        return self._from_list(list(map(avals.conform, run(*operands), results)))

    def _as_list(self, results: Results) -> list[Any]:
        return list(results) if self.primitive.multiple_results else [results]

    def _from_list(self, results: Sequence[object]) -> Results:
        return list(results) if self.primitive.multiple_results else results[0]

    def _abstract_eval(
        self, *operands: ShapedArray, setting: Setting, vmaps: Vmaps, **params: object
    ) -> Results:
        reduced.refuse_unreduced(self.name, operands)
        if arity := arity_of(self._shape_rule):
            arity.check(self.name, operands)
        mapped_axes, results = vmaps.axes(operands), []
        for example in self._as_list(
            self._shape_rule(self.name, *vmaps.examples(operands), **params)
        ):
            result = Abstract((*mapped_axes, *example.axes), example.dtype)
            checked_shape(self.name, result.shape)
            results.append(avals.result_aval(result, operands))
        return self._from_list(results)

    def _lower(
        self,
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *values: mlir.ir.Value,
        setting: Setting,
        vmaps: Vmaps,
        **params: object,
    ) -> Sequence[mlir.ir.Value]:
        operands, results = _compat.lowered_avals(ctx)
        target = Target(
            platform, setting, _compat.is_partitioned(ctx), exported=_compat.is_export(ctx)
        )
        plan = self.plan(target, operands, vmaps, params)
        computation = self.computation(plan.choice.candidate, setting, vmaps, plan.params)

        def compute(*arrays: Array) -> list[Array]:
            if all(is_empty(result.shape) for result in results):
                return [jnp.zeros(result.shape, result.dtype) for result in results]
            with loops.partitioned(plan.target.partitioned):
                return computation(*arrays)

        def merge(results: Sequence[Array], arrays: Sequence[Array], axes: object) -> Any:
            assert self._merge is not None
            return self._merge(results, arrays, axes, **params)

        if plan.shards is None:
            lower = mlir.lower_fun(avals.ignoring_explicit_axes(compute, results))
        else:
            lower = mlir.lower_fun(plan.shards.map(compute, self._merge and merge))
        return lower(ctx.replace(avals_in=list(map(_compat.unvarying, operands))), *values)

    def _batch(
        self,
        operands: Sequence[Array],
        dims: Sequence[int | None],
        *,
        setting: Setting,
        vmaps: Vmaps,
        **params: object,
    ) -> tuple[Results, Results]:
        batched = range(len(operands)) if self._batched is None else self._batched
        if callable(batched):
            batched = batched(len(operands), **params)
        operands, vmaps = vmaps.add(operands, dims, batched)
        results = self.bind(*operands, setting=setting, vmaps=vmaps, **params)
        return results, self._from_list([0] * len(self._as_list(results)))

    def _linear_jvp(
        self, primals: Sequence[Array], tangents: Sequence[Array], **params: object
    ) -> tuple[Results, Results]:
        return self(*primals, **params), self.bind(tangents[0], *primals[1:], **params)

    def _jvp(
        self,
        zero: Callable[[ShapedArray], object],
        primals: Sequence[Array],
        tangents: Sequence[Array],
        *,
        setting: Setting,
        vmaps: Vmaps,
        **params: object,
    ) -> tuple[Results, Results]:
        def example(primals: Sequence[Array], tangents: Tangents) -> tuple[list[Array], Tangents]:
            if all(tangent is None for tangent in tangents):
                results = self._as_list(self(*primals, **params))
                return results, [None] * len(results)
            results, derivatives = self._jvp_rule(primals, tangents, **params)
            return self._as_list(results), self._as_list(derivatives)

        with use_setting(setting):
            results, derivatives = vmaps.map_jvp(example)(
                tuple(primals), tuple(None if _is_zero(t) else t for t in tangents)
            )
        typed = [
            zero(aval.to_tangent_aval()) if t is None else avals.shard_like(t, aval)
            for t, aval in zip(derivatives, map(jax.typeof, results), strict=True)
        ]
        return self._from_list(results), self._from_list(typed)

    def _transpose(
        self,
        cotangent: Results,
        *operands: Linear,
        setting: Setting,
        vmaps: Vmaps,
        **params: object,
    ) -> Tangents:
        cotangents = self._as_list(cotangent)
        if all(map(_is_zero, cotangents)):
            return [None] * len(operands)

        def example(cotangents: Sequence[Array], operands: Sequence[Linear]) -> Tangents:
            assert self._transpose_rule is not None
            results = self._transpose_rule(self._from_list(cotangents), *operands, **params)
            padded = [*results, *[None] * (len(operands) - len(results))]
            return [
                ct if ad.is_undefined_primal(x) else None
                for x, ct in zip(operands, padded, strict=True)
            ]

        with use_setting(setting):
            results = vmaps.transpose(
                example, list(map(ad.instantiate_zeros, cotangents)), operands
            )
        return [
            None if ct is None else avals.shard_like(ct, x.aval)
            for x, ct in zip(operands, results, strict=True)
        ]


def _is_zero(tangent: Array | ad.Zero | SymbolicZero) -> bool:
    return isinstance(tangent, ad.Zero | SymbolicZero) or tangent.dtype == jax.dtypes.float0
