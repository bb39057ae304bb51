"""The one place that builds a primitive and registers its rules.

Besides its own parameters, every primitive has two that its rules and candidates never see:

- `setting` is the implementation that was in force when the operator was called. It is put back in
  force around each rule, so that the backward pass is lowered like the forward pass.
- `vmaps` are those that the primitive could not absorb as batch axes. Rules and candidates are
  written for one example, and are mapped over them here.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact import _compat
from jaxact.lowering._core import dispatch
from jaxact.lowering._core.dispatch import Candidate, Formula
from jaxact.lowering._core.setting import (
    Setting,
    current_setting,
    is_inline,
    use_setting,
)
from jaxact.primitives._core import avals
from jaxact.primitives._core.computed import Computed, Forms, Results
from jaxact.primitives._core.shards import Merge
from jaxact.primitives._core.vmaps import Linear, Tangents, Vmaps, shares_much
from jaxact.shapes._core.axes import ShapeRule, SplitRule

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
    only_selects: bool = False,
    decomposes_to_share: bool = False,
    batch: Callable[..., tuple[Results, Results]] | None = None,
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
      only_selects: whether it does no arithmetic, so that `checkify` lets a NaN pass through it.
      decomposes_to_share: whether a `vmap` that shares large `batched` operands maps the last
        candidate instead. Transposed, the primitive would give each example a cotangent of them.
      batch: a batching rule as JAX takes it, for a primitive that none of this describes.
    """
    forms = Forms(candidates, inline or candidates[-1].run, splits, merge)
    operator = Operator(name, shape_rule, forms, jvp, transpose, batched, multiple_results)
    primitive = operator.primitive
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(operator._abstract_eval)
    batching.primitive_batchers[primitive] = batch or partial(operator._batch, decomposes_to_share)
    # JAX drops `custom_jvp` rules in places, such as second derivatives through `scan`, so the
    # primitive carries the same rule itself.
    ad.primitive_jvps[primitive] = partial(operator._jvp, ad.Zero)
    if transpose is not None:
        ad.primitive_transposes[primitive] = operator._transpose
    for platform in (None, *dispatch.CPU, *dispatch.GPU):
        mlir.register_lowering(primitive, partial(operator._lower, platform), platform=platform)
    if not only_selects:
        _compat.add_checks(primitive)
    OPERATORS[primitive] = operator
    return operator


class Operator(Computed):
    """A primitive with its rules. Call it to apply it with its `custom_jvp` rule."""

    def __init__(
        self,
        name: str,
        shape_rule: ShapeRule,
        forms: Forms,
        jvp: JvpRule | None,
        transpose: TransposeRule | None,
        batched: Batched | None,
        multiple_results: bool,
    ) -> None:
        super().__init__(name, shape_rule, forms, multiple_results)
        self._jvp_rule: JvpRule = jvp or self._linear_jvp
        self._transpose_rule = transpose
        self._batched = batched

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

    def _batch(
        self,
        decomposes_to_share: bool,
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
        if decomposes_to_share and shares_much(operands, dims, batched):
            formula = self.computation(self.candidates[-1], setting, vmaps, params)
            results = self._from_list(jax.vmap(formula, tuple(dims))(*operands))
        else:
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
