"""The `vmap`s that a primitive cannot absorb as batch axes, such as one over its weights."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from jaxact.primitives._core import avals, reduced
from jaxact.shapes._core.axes import Abstract, Axis, Source
from jaxact.shapes._core.sizes import known_less

# With None for a zero. Cotangents are listed in the same way.
Tangents: TypeAlias = Sequence[Array | None]
# An operand of a transposition rule.
Linear: TypeAlias = Array | ad.UndefinedPrimal

_Function = TypeVar("_Function", bound=Callable[..., object])

# One batch runs faster than its examples in turn, which repays copying this much for each entry.
_MOST_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Vmaps:
    """For each `vmap`, outermost first, which operands have a leading axis for it.

    Every result has a leading axis for each of them.
    """

    levels: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        return str([_in_axes(level) for level in self.levels])

    def add(
        self, operands: Sequence[Array], dims: Sequence[int | None], batched: Collection[int]
    ) -> tuple[list[Array], "Vmaps"]:
        """The operands and the record after one more `vmap`, along the operands' axes `dims`.

        It is absorbed if it spans only `batched` operands, which then all get its axis. But
        shared ones that far outweigh the mapped ones, as logits do labels, are not written out.
        """
        spanned = [i for i, dim in enumerate(dims) if dim is not None]
        size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
        absorbed = not self.levels and all(i in batched for i in spanned)
        absorbed = absorbed and not shares_much(operands, dims, batched)
        with_axis = batched if absorbed else spanned
        # `jax.vmap`, which the rules go through, cannot map over a reduced array.
        moved = [
            batching.bdim_at_front(reduced.replicated(x), dims[i], size) if i in with_axis else x
            for i, x in enumerate(operands)
        ]
        level = tuple(dim is not None for dim in dims)
        return moved, self if absorbed else Vmaps((level, *self.levels))

    def _rank(self, operand: int, depth: int | None = None) -> int:
        """The number of leading axes that an operand has for the first `depth` levels."""
        return sum(level[operand] for level in self.levels[:depth])

    def examples(self, operands: Sequence[ShapedArray]) -> list[Abstract]:
        """The operands without their mapped axes, as shape rules see them."""
        return [
            Abstract(
                tuple(Axis(x.shape[a], (Source(i, a),)) for a in range(self._rank(i), x.ndim)),
                x.dtype,
            )
            for i, x in enumerate(operands)
        ]

    def axes(self, operands: Sequence[ShapedArray]) -> list[Axis]:
        """The mapped axes of a result."""
        axes = []
        for depth, level in enumerate(self.levels):
            sources = tuple(Source(i, self._rank(i, depth)) for i, has in enumerate(level) if has)
            axes.append(Axis(operands[sources[0].operand].shape[sources[0].axis], sources))
        return axes

    def count(self, operands: Sequence[ShapedArray]) -> int:
        """The number of examples."""
        return math.prod(axis.size for axis in self.axes(operands))

    def map_function(self, fn: _Function) -> _Function:
        """Maps a function of one example's `*operands`."""
        for level in reversed(self.levels):
            fn = jax.vmap(fn, in_axes=_in_axes(level))
        return fn

    def map_jvp(self, rule: _Function) -> _Function:
        """Maps a function of one example's `(primals, tangents)`."""
        for level in reversed(self.levels):
            rule = jax.vmap(rule, in_axes=(_in_axes(level), _in_axes(level)))
        return rule

    def transpose(
        self,
        rule: Callable[[Sequence[Array], Sequence[Linear]], Tangents],
        cotangents: Sequence[Array],
        operands: Sequence[Linear],
    ) -> Tangents:
        """Applies one example's transposition `rule`. Shared operands get the examples' sum."""
        if not self.levels:
            return rule(cotangents, operands)
        level, inner = self.levels[0], Vmaps(self.levels[1:])

        def example(cotangents: Sequence[Array], known: Tangents) -> Tangents:
            sliced = [
                ad.UndefinedPrimal(avals.without_leading_axis(x.aval) if has else x.aval)
                if value is None
                else value
                for x, value, has in zip(operands, known, level, strict=True)
            ]
            return inner.transpose(rule, cotangents, sliced)

        known = tuple(None if isinstance(x, ad.UndefinedPrimal) else x for x in operands)
        results = jax.vmap(example, in_axes=(0, _in_axes(level)))(cotangents, known)
        return [
            ct if ct is None or has else reduced.sum_leading_axes(ct, 1, x.aval)
            for x, ct, has in zip(operands, results, level, strict=True)
        ]


def _in_axes(level: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if has_axis else None for has_axis in level)


def shares_much(
    operands: Sequence[Array], dims: Sequence[int | None], among: Collection[int]
) -> bool:
    """Whether those `among` the operands that a `vmap` shares would dwarf the rest if broadcast."""
    mapped = [(x, dim) for x, dim in zip(operands, dims, strict=True) if dim is not None]
    size = next(x.shape[dim] for x, dim in mapped)
    copied = sum(x.size * size for i, x in enumerate(operands) if i in among and dims[i] is None)
    return known_less(_MOST_COPIES * sum(x.size for x, _ in mapped), copied)
