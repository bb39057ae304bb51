"""Fused operators with several optional operands, whose rules and candidates take them by name.

A primitive has a flat list of the operands that are there, and their names as its parameter
`given`. Everything that declares the operator gets one record in place of that list, with None for
those that are not there, and names in `wanted`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax import Array

from jaxact.lowering._core.dispatch import Candidate
from jaxact.primitives._core.fused import FusedOperator

_Rule: TypeAlias = Callable[..., Any]


class NamedOperator:
    """Takes a `NamedTuple` type for the operands, and the arguments of `FusedOperator`."""

    def __init__(
        self,
        name: str,
        record: Callable[..., Any],
        *,
        decomposition: _Rule,
        shape_rule: _Rule,
        inline: _Rule,
        splits: _Rule,
        value: Sequence[Candidate],
        gradient: Sequence[Candidate],
        tangent: Sequence[Candidate] = (),
        **others: Any,
    ) -> None:
        self._record = record
        self._fused = FusedOperator(
            name,
            decomposition=self._flat(decomposition),
            shape_rule=self._flat(shape_rule, before=1),
            inline=self._flat(inline),
            splits=self._flat(splits),
            value=[self._flat_candidate(one) for one in value],
            tangent=[self._flat_candidate(one, has_tangents=True) for one in tangent],
            gradient=[self._flat_candidate(one, before=1) for one in gradient],
            **others,
        )
        self.primitive = self._fused.primitive

    def __call__(self, operands: NamedTuple, **params: object) -> Array:
        return self.with_saved(0, operands, **params)[0]

    def with_saved(self, count: int, operands: NamedTuple, **params: object) -> list[Array]:
        there: Mapping[str, Array] = {n: x for n, x in operands._asdict().items() if x is not None}
        return self._fused.with_saved(count, *there.values(), given=tuple(there), **params)

    def _flat(self, fn: _Rule, before: int = 0, has_tangents: bool = False) -> _Rule:
        """`fn` on a flat list, in which so many arguments and any tangents come first."""

        def call(*arguments: Any, given: Sequence[str], **params: Any) -> Any:
            start = before + (len(params["wanted"]) if has_tangents else 0)
            operands = self._record(**dict(zip(given, arguments[start:], strict=False)))
            if "wanted" in params:
                params["wanted"] = tuple(given[i] for i in params["wanted"])
            return fn(*arguments[:start], operands, *arguments[start + len(given) :], **params)

        return call

    def _flat_candidate(
        self, candidate: Candidate, before: int = 0, has_tangents: bool = False
    ) -> Candidate:
        return candidate._replace(
            run=self._flat(candidate.run, before, has_tangents),
            # The target comes first.
            declines=self._flat(candidate.declines, 1 + before, has_tangents),
            loses=self._flat(candidate.loses, 1 + before, has_tangents),
        )
