"""The pattern of attention."""

import functools
import math
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact._accelerate.context import LeftToJax
from jaxact._accelerate.patterns.axes import Labels
from jaxact._accelerate.patterns.filled_attention import filled_attention
from jaxact._accelerate.patterns.language import (
    Argument,
    Match,
    Pattern,
    Read,
    Swap,
    either,
    size_of,
)
from jaxact._accelerate.patterns.softmaxes import softmax
from jaxact.lowering._core.arrays import widen
from jaxact.shapes._core.sizes import is_static

_WIDTH, _KEYS = 2, 5
_MASKS = ("mask", "second", "third", "fourth", "fifth")

# A wider product is no attention head, and gains nothing from tiles of scores.
_WIDEST_HEAD = 512
# A score that is replaced by this or less has a weight of exactly 0, unless all in its row are.
_HIGHEST_FILL = -1e9


def _attention(
    query: Array,
    key: Array,
    value: Array,
    scale: Array,
    divisor: Array,
    bias: Array,
    fill: Array,
    hidden: Array,
    numbers: Array,
    mask: Array,
    second: Array,
    third: Array,
    fourth: Array,
    fifth: Array,
) -> Array:
    """For one query. `jax.nn` joins up to five masks, at the full size of the scores."""
    scores = key @ query
    scores = either(scores * scale, scores / divisor, scores)
    scores = either(scores + bias, scores)
    masks = fifth
    for other in (fourth, third, second, mask):
        masks = either(masks & other, other)
    scores = either(
        lax.select(either(numbers != 0, masks), scores, jnp.full_like(scores, fill)),
        lax.select(hidden, jnp.full_like(scores, fill), scores),
        scores,
    )
    return softmax(scores) @ value


def _precision(match: Match) -> lax.Precision | None:
    """The highest that a product asks for, or None if one names an algorithm that we lack."""
    presets, levels = lax.DotAlgorithmPreset, [lax.Precision.DEFAULT]
    # `jax.nn` names these for half-precision operands, which are summed in float32 here too.
    for precision in match.precisions:
        if isinstance(precision, tuple) and isinstance(precision[0], lax.Precision):
            levels.extend(precision)
        elif precision not in (None, presets.BF16_BF16_F32, presets.F16_F16_F32):
            return None
    return max(levels, key=lambda level: level.value)


class _Heads:
    """The part that each atom plays, so that the operands keep their layout where they can."""

    def __init__(self, match: Match) -> None:
        query, key, value = (match.operands[name].atoms for name in ("query", "key", "value"))
        self.keys = tuple(atom for atom in key if atom in match.reduced[_KEYS])
        self.width = tuple(atom for atom in key if atom in match.reduced[_WIDTH])
        shared = [atom for atom in key if atom in match.result]
        first_key = key.index(self.keys[0]) if self.keys else len(key) - len(self.width)
        self.batch = [(atom,) for atom in shared if key.index(atom) < first_key]
        self.key_heads = tuple(atom for atom in shared if key.index(atom) >= first_key)
        self.value_width = tuple(a for a in value if a in match.result and a not in key)
        own = [atom for atom in query if atom in match.result and atom not in key]
        own += [a for a in match.result if a not in (*own, *shared, *self.value_width)]
        self.queries = (max(own, key=lambda atom: atom.size),) if own else ()
        self.group = tuple(atom for atom in own if atom not in self.queries)
        self.heads = (*self.key_heads, *self.group)

        others = (x.atoms for name, x in match.operands.items() if name != "value")
        self.is_attention = (
            set(self.keys) == set(match.reduced[_KEYS])
            and set(self.width) == set(match.reduced[_WIDTH])
            and all(set(self.value_width).isdisjoint(atoms) for atoms in others)
            and max(size_of(self.width), size_of(self.value_width)) <= _WIDEST_HEAD
        )

    @property
    def scores(self) -> list[Labels]:
        return [*self.batch, self.heads, self.queries, self.keys]

    @property
    def layouts(self) -> dict[str, list[Labels]]:
        return {
            "query": [*self.batch, self.queries, self.heads, self.width],
            "key": [*self.batch, self.keys, self.key_heads, self.width],
            "value": [*self.batch, self.keys, self.key_heads, self.value_width],
        }


def _swap(match: Match) -> Swap:
    operands = match.operands
    if not is_static(*(atom.size for x in operands.values() for atom in x.atoms)):
        raise LeftToJax("its sizes are symbolic")
    heads, precision = _Heads(match), _precision(match)
    factor = operands.get("scale") or operands.get("divisor")
    if not heads.is_attention:
        raise LeftToJax(f"its axes are not those of heads of at most {_WIDEST_HEAD} entries")
    if precision is None:
        raise LeftToJax("a product names an algorithm")
    if factor and (
        factor.atoms or not 0 < abs(1 if factor.constant is None else factor.constant) < np.inf
    ):
        raise LeftToJax("its scale is not one finite number other than 0")
    if (fill := operands.get("fill")) is not None:
        highest = max(_HIGHEST_FILL, float(jnp.finfo(fill.dtype).min) / 2)
        if fill.constant is None or not fill.constant <= highest:
            raise LeftToJax(f"masked scores are not set to a constant of {highest:.0e} or less")
    # The source writes its scores out, so that much memory is there to be spent.
    for name, axes in heads.layouts.items():
        operands[name].check_spanning(axes, room=math.prod(map(size_of, heads.scores)))

    def run(read: Read) -> list[Array]:
        return [_attend(match, heads, precision, read)]

    order = [*heads.batch, heads.queries, heads.heads, heads.value_width]
    return Swap(run, [tuple(atom for axis in order for atom in axis)])


def _attend(match: Match, heads: _Heads, precision: lax.Precision, read: Read) -> Array:
    operands, dtype = match.operands, match.widest_type("query", "key", "value")
    query, key, value = (
        operands[name].spanning(read, axes, dtype) for name, axes in heads.layouts.items()
    )
    bias = None
    if (added := operands.get("bias")) is not None:
        bias = added.within(read, heads.scores).astype(added.dtype)
    fill = float(operands["fill"].source) if "fill" in operands else -np.inf
    scale, mask = _scale(match, read), _mask(match, heads, read)
    return filled_attention(query, key, value, bias, mask, fill, scale, precision)


def _scale(match: Match, read: Read) -> float | Array:
    factor = match.operands.get("scale") or match.operands.get("divisor")
    if factor is None:
        return 1.0
    value: float | Array | None = factor.constant
    if value is None:
        value = widen(factor.within(read, []).astype(factor.dtype))
    return value if "scale" in match.operands else 1 / value


def _mask(match: Match, heads: _Heads, read: Read) -> Array | None:
    given = {
        name: match.operands[name].within(read, heads.scores)
        for name in ("hidden", "numbers", *_MASKS)
        if name in match.operands
    }
    masks = [~x if name == "hidden" else x.astype(bool) for name, x in given.items()]
    return functools.reduce(operator.and_, masks) if masks else None


_PER_KEY, _FLAGS = Argument((_KEYS,)), Argument((_KEYS,), bool)

PATTERNS = [
    Pattern(
        "dot_product_attention",
        "attention",
        _attention,
        _swap,
        query=Argument((_WIDTH,)),
        key=Argument((_KEYS, _WIDTH)),
        value=_PER_KEY,
        bias=_PER_KEY,
        numbers=_PER_KEY,
        **dict.fromkeys(("hidden", *_MASKS), _FLAGS),
    )
]
