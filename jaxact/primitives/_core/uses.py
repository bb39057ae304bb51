"""Finds the uses of jaxact's primitives in a program, and what each of them would run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend import core

from jaxact import _compat
from jaxact.lowering._core.dispatch import Chosen, Target, choose
from jaxact.lowering._core.setting import Setting
from jaxact.primitives._core.computed import Decision
from jaxact.primitives._core.operator import OPERATORS, Operator
from jaxact.primitives._core.vmaps import Vmaps
from jaxact.shapes._core.axes import Abstract


class Use(NamedTuple):
    """One equation of a jaxact primitive."""

    operator: Operator
    operands: list[ShapedArray]
    setting: Setting
    vmaps: Vmaps
    params: Mapping[str, object]  # The primitive's own.

    @property
    def examples(self) -> list[Abstract]:
        return self.vmaps.examples(self.operands)


class Lowered(NamedTuple):
    use: Use
    decision: Decision

    @property
    def target(self) -> Target:
        return self.decision.target

    @property
    def choice(self) -> Chosen:
        return self.decision.choice

    def forms(self) -> list[str]:
        """The names of all the candidates that could take the call."""
        use, setting = self.use, self.target.setting
        examples = use.vmaps.examples(self.decision.operands)

        def takes(name: str) -> bool:
            target = self.target._replace(setting=setting._replace(form=name))
            choice = choose(use.operator.candidates, target, examples, self.decision.params)
            return choice.candidate.name == name

        return list(filter(takes, dict.fromkeys(c.name for c in use.operator.candidates)))

    def trace(self) -> core.ClosedJaxpr:
        """The program of the chosen candidate."""
        use, decision = self
        run = use.operator.computation(
            decision.choice.candidate, use.setting, use.vmaps, decision.params
        )
        # The lowering traces it on a shard or under automatic sharding, never under the caller's.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return jax.make_jaxpr(run)(
                *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in decision.operands)
            )


def uses_in(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Iterator[Use]:
    """Each use at any depth, in program order."""
    for equation in jaxpr.eqns:
        if operator := OPERATORS.get(equation.primitive):
            params = dict(equation.params)
            setting, vmaps = params.pop("setting"), params.pop("vmaps")
            yield Use(operator, _compat.operand_avals(equation), setting, vmaps, params)
        else:
            for inner in _compat.inner_jaxprs(equation):
                yield from uses_in(inner)


def lowerings_in(
    jaxpr: core.ClosedJaxpr, platform: str, *, partitioned: bool = False, exported: bool = False
) -> Iterator[Lowered]:
    for use in uses_in(jaxpr):
        yield from lowerings_of(use, platform, partitioned=partitioned, exported=exported)


def lowerings_of(
    use: Use, platform: str, *, partitioned: bool = False, exported: bool = False
) -> Iterator[Lowered]:
    """The use with its choice and, if that is a decomposition, the uses in that with theirs."""
    partitioned = partitioned and not use.operands[0].sharding.mesh.are_all_axes_manual
    target = Target(platform, use.setting, partitioned, exported)
    decision = use.operator.decide(target, use.operands, use.vmaps, use.params)
    yield (lowered := Lowered(use, decision))
    if decision.choice.candidate.composite:
        inner, partitioned = lowered.trace(), decision.target.partitioned
        yield from lowerings_in(inner, platform, partitioned=partitioned, exported=exported)
