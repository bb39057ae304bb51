"""What a primitive computes: its results' types, the choice of a candidate, and its lowering."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxact import _compat
from jaxact.lowering._core import dispatch, loops, missing
from jaxact.lowering._core.dispatch import Candidate, Chosen, Formula, Target
from jaxact.lowering._core.setting import (
    Setting,
    current_setting,
    lowered_primitive,
    use_setting,
)
from jaxact.primitives._core import avals, reduced
from jaxact.primitives._core.shards import Merge, Shards
from jaxact.primitives._core.vmaps import Vmaps
from jaxact.shapes._core.arguments import checked_shape
from jaxact.shapes._core.axes import Abstract, ShapeRule, SplitRule
from jaxact.shapes._core.operands import arity_of
from jaxact.shapes._core.sizes import is_empty

# An array, or a list of them from a primitive with several results.
Results: TypeAlias = Any


class Forms(NamedTuple):
    """The ways to compute a primitive. `define` describes the fields."""

    candidates: Sequence[Candidate]
    inline: Formula
    splits: SplitRule | None
    merge: Merge | None


class Decision(NamedTuple):
    """The candidate for a call and what it was asked about, which with `shards` is one shard."""

    target: Target
    operands: Sequence[ShapedArray]
    params: Mapping[str, Any]
    choice: Chosen
    shards: Shards | None = None


class Computed:
    """A primitive without its rules for transformations, which `Operator` adds."""

    def __init__(
        self, name: str, shape_rule: ShapeRule, forms: Forms, multiple_results: bool
    ) -> None:
        self.name = name
        self.primitive = Primitive(f"jaxact_{name}")
        self.primitive.multiple_results = multiple_results
        self.candidates = forms.candidates
        self._shape_rule, self._forms = shape_rule, forms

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

    def decide(
        self,
        target: Target,
        operands: Sequence[ShapedArray],
        vmaps: Vmaps,
        params: Mapping[str, Any],
    ) -> Decision:
        """How a call runs. Both the lowering and `explain` ask this."""

        def results_of(operands: Sequence[ShapedArray], params: Mapping[str, Any]) -> list[Any]:
            results = self._abstract_eval(*operands, setting=target.setting, vmaps=vmaps, **params)
            return self._as_list(results)

        def decide_for(target: Target, operands: Sequence[ShapedArray], params: Any) -> Decision:
            target = target._replace(examples=vmaps.count(operands))
            choice = dispatch.choose(self.candidates, target, vmaps.examples(operands), params)
            return Decision(target, operands, params, choice)

        meshes = [x.sharding.mesh for x in operands if not x.sharding.mesh.empty]
        explicit = any(mesh.are_all_axes_explicit for mesh in meshes)
        whole = decide_for(target._replace(explicit=explicit), operands, params)
        may_call_kernels = target.platform in dispatch.CPU and not target.exported
        may_call_kernels &= target.setting.implementation == "auto"
        if not (target.partitioned and may_call_kernels and self._forms.splits):
            return whole
        axes = [*vmaps.axes(operands), *self._forms.splits(*vmaps.examples(operands), **params)]
        if (shards := Shards.of(operands, results_of(operands, params), axes)) is None:
            return whole
        local, local_params = shards.local(operands), shards.local_params(params)
        if not shards.gives(results_of(local, local_params)):
            return whole
        own = decide_for(target._replace(partitioned=False), local, local_params)
        if own.choice.candidate.native or own.choice.candidate.composite:
            return own._replace(shards=shards)
        # The shards' reasons against the kernels are the true ones.
        kernels = [one for one in own.choice.passed_over if one.candidate.native]
        others = [one for one in whole.choice.passed_over if not one.candidate.native]
        return whole._replace(choice=whole.choice._replace(passed_over=[*kernels, *others]))

    def _inlined(self, *operands: Array, **params: Any) -> Results:
        operands = tuple(avals.vary_together(*operands))
        types = list(map(jax.typeof, operands))
        results = self._as_list(
            self._abstract_eval(*types, setting=current_setting(), vmaps=Vmaps(), **params)
        )
        formula = (
            self.candidates[-1].run if any(is_empty(x.shape) for x in types) else self._forms.inline
        )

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
        decision = self.decide(target, operands, vmaps, params)
        if decision.choice.missed is not None:
            missing.warn(decision.choice.missed)
        computation = self.computation(decision.choice.candidate, setting, vmaps, decision.params)

        def compute(*arrays: Array) -> list[Array]:
            if all(is_empty(result.shape) for result in results):
                return [jnp.zeros(result.shape, result.dtype) for result in results]
            with loops.partitioned(decision.target.partitioned):
                return computation(*arrays)

        def merge(results: Sequence[Array], arrays: Sequence[Array], axes: object) -> Any:
            assert self._forms.merge is not None
            return self._forms.merge(results, arrays, axes, **params)

        if decision.shards is None:
            lower = mlir.lower_fun(avals.ignoring_explicit_axes(compute, results))
        else:
            lower = mlir.lower_fun(decision.shards.map(compute, self._forms.merge and merge))
        if platform == "cuda":
            ctx = _compat.with_known_device(ctx)
        return lower(ctx.replace(avals_in=list(map(_compat.unvarying, operands))), *values)
