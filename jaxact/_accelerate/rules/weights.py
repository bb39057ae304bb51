"""A product's weights as they are stored: `(kernel - zero_point) * scale`, with casts between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact._accelerate.axes import Labels
from jaxact._accelerate.graph import is_float, kind_of, size
from jaxact._accelerate.matches import Match, Read
from jaxact._accelerate.terms import PRODUCT, SUM, Term
from jaxact.shapes._core.dtypes import is_float8
from jaxact.shapes._linear import NarrowOperands


class Weights(NamedTuple):
    kernel: Term
    scale: Term | None = None
    zero_point: Term | None = None
    divides: bool = False  # By the scale.
    adds: bool = False  # The zero point.

    @property
    def stored_type(self) -> np.dtype:
        return self.kernel.moves(may_round=False)[-1].atom.aval.dtype

    def terms(self) -> dict[str, Term]:
        return {name: x for name, x in self._asdict().items() if isinstance(x, Term)}


def followed_back(used: Term) -> Weights:
    """Only narrow weights are followed back, since others gain nothing by that."""
    shifted, scale, power = _large_and_small(used, PRODUCT) or (used, None, 1)
    shifted = _before_cast(shifted)
    kernel, zero_point, sign = _large_and_small(shifted, SUM) or (shifted, None, -1)
    weights = Weights(_before_cast(kernel), scale, zero_point, power == -1, sign == 1)
    if zero_point is not None and not _is_exact(shifted.origin().atom, weights):
        weights = Weights(shifted, scale, divides=power == -1)
    return weights if weights.stored_type.itemsize < 4 else Weights(used)


def _is_wide_float(atom: Any) -> bool:
    return is_float(atom) and not is_float8(atom.aval.dtype)


def _large_and_small(term: Term, kind: str) -> tuple[Term, Term, float] | None:
    """The two parts of a sum or a product, if one is broadcast, and that one's sign or exponent."""
    origin = term.origin()
    # A product of integers wraps round or truncates, and arithmetic in float8 rounds too much.
    may_open = _is_wide_float(origin.atom) or (kind == SUM and not is_float(origin.atom))
    if not may_open or len(parts := origin.parts(kind) or []) != 2:
        return None
    (small, weight), (large, own) = sorted(parts, key=lambda part: size(part[0].origin().atom))
    is_broadcast = size(small.origin().atom) < size(large.origin().atom)
    return (large, small, weight) if is_broadcast and own == 1 and abs(weight) == 1 else None


def _before_cast(term: Term) -> Term:
    """The integers that it is cast from, if that keeps their values, or else itself."""
    origin = term.origin()
    if origin.equation is None or kind_of(origin.equation) != "convert_element_type":
        return term
    if (operation := origin.operation()) is None or not _is_wide_float(origin.atom):
        return term
    (before,) = operation.operands
    return before if jnp.issubdtype(before.atom.aval.dtype, jnp.integer) else term


def _is_exact(difference: Any, weights: Weights) -> bool:
    """Whether a difference of integers cannot wrap round."""
    if weights.zero_point is None or not jnp.issubdtype(difference.aval.dtype, jnp.integer):
        return True
    number = weights.zero_point.constant
    is_small = weights.zero_point.origin().atom.aval.dtype.itemsize == 1
    is_small = is_small or (number is not None and abs(number) < 2**8)
    return is_small and difference.aval.dtype in (np.int32, np.int64)


def read_operands(
    read: Read, match: Match, weights: Weights, axes: Sequence[Labels]
) -> NarrowOperands:
    """Their values, with an axis for each of `axes`. The last two of those are a matrix's."""

    def per_block(name: str) -> Array | None:
        if (values := match.operands.get(name)) is None:
            return None
        # A side of the matrix has a block for each entry of the first atoms that the values have.
        blocks = list(axes)
        for i in -2, -1:
            while blocks[i] and blocks[i][-1] not in values.atoms:
                blocks[i] = blocks[i][:-1]
        return values.spanning(read, blocks, np.float32)

    kernel, scale, zero_point = match.operands["kernel"], *map(per_block, ("scale", "zero_point"))
    return NarrowOperands(
        x=None,
        kernel=kernel.spanning(read, axes, kernel.source_type),
        scale=1 / scale if scale is not None and weights.divides else scale,
        zero_point=-zero_point if zero_point is not None and weights.adds else zero_point,
    )
