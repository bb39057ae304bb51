"""Attention: a product, a run of scales, a cap, biases and masks, a softmax, and a product."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact._accelerate.axes import Labels, size_of
from jaxact._accelerate.graph import Graph, Way
from jaxact._accelerate.matches import Match, Read, Swap, check_spanning, joined
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.rules.attention_weights import KEYS, WIDTH, check_steps, middle_of
from jaxact._accelerate.terms import PRODUCT, Step, Term, flattened, run_along
from jaxact.lowering._attention.scores import sees_a_key
from jaxact.lowering._core.arrays import widen
from jaxact.primitives._attention.filled import Scores, filled_attention, highest_fill
from jaxact.primitives._attention.functions import LARGEST_CAP
from jaxact.shapes._core.dtypes import accumulator_type, is_half
from jaxact.shapes._core.sizes import is_static

# A wider product is no attention head, and gains nothing from tiles of scores.
_WIDEST_HEAD = 512


class _Flag(NamedTuple):
    name: str  # Of an operand that counts as true where it is not 0.
    is_negated: bool


class _Change(NamedTuple):
    """A step on the scores or on the weights, in the names of its operands."""

    step: Step
    name: str  # Of what is added or multiplied, or of a mask's fill.
    flags: Sequence[_Flag] = ()  # Where all of them hold, a mask keeps the value.


def attention(way: Way, graph: Graph) -> Swap | None:
    if not any(e.primitive is lax.exp_p or graph.name(e) == "softmax" for e in way):
        return None
    y = Term.of_result(graph, way[-1])
    side = int(way[-2].outvars[0] is way[-1].invars[1])
    y.rounding = _compat.operand_avals(way[-1])[side].dtype
    second = y.operation()
    assert second is not None
    weights, value = second.operands[side], second.operands[1 - side]
    if (middle := middle_of(way[:-1], weights, graph)) is None:
        return None
    scores, before = run_along(way[: middle.start + 1], middle.scores)
    reason = "its scores are changed, and not by a scale, a soft cap, a bias or a mask"
    check_steps(before, ("factor", "tanh", "shift", "mask"), reason)
    first = scores.operation()
    assert first is not None

    terms = {"left": first.operands[0], "right": first.operands[1], "value": value}
    found = middle.found.reducing(WIDTH, first.reduced).reducing(KEYS, second.reduced)
    after = [part for step in middle.after for part in _with_mask_apart(step)]
    on_scores, on_weights = ([_named(step, terms) for step in steps] for steps in (before, after))
    present = [flag for mask in middle.where for flag in _flags(mask, terms)]
    match = Match(found.adding(terms), y)
    return _Attention(match, on_scores, on_weights, present, _precision(way[0], way[-1])).swap()


def _booleans_in(factor: Term) -> Term | None:
    """Those that it is cast from. A product with them is a mask too."""
    kind, operands, _ = factor.origin().operation() or (None, (), None)
    is_cast = kind == "convert_element_type" and operands[0].atom.aval.dtype == bool
    return operands[0] if is_cast else None


def _with_mask_apart(step: Step) -> list[Step]:
    """Dropout may be a product with `mask / keep_rate`."""
    if step.kind != "factor" or step.term is None:
        return [step]
    parts = list(flattened(step.term, PRODUCT, lambda term: term.constant is None, step.weight))
    if any(abs(weight) != 1 for _, weight in parts) or not any(_booleans_in(x) for x, _ in parts):
        return [step]
    return [step._replace(term=term, weight=weight) for term, weight in parts]


def _named(step: Step, terms: dict[str, Term]) -> _Change:
    """Enters the step's operands in `terms`."""
    if step.term is None:
        return _Change(step, "")
    terms[name := str(len(terms))] = step.fill or step.term
    if step.kind == "mask":
        return _Change(step, name, list(_flags(step.term, terms, step.weight < 0)))
    mask = _booleans_in(step.term) if (step.kind, step.weight) == ("factor", 1) else None
    return _Change(step, name, () if mask is None else list(_flags(mask, terms)))


def _flags(mask: Term, terms: dict[str, Term], is_negated: bool = False) -> Iterator[_Flag]:
    """The mask as a conjunction, so that one of the scores' full size is not written out."""
    kind, operands, _ = mask.origin().operation() or (None, (), None)
    if kind == "and" and not is_negated:
        for operand in operands:
            yield from _flags(operand, terms)
    elif kind == "not":
        yield from _flags(operands[0], terms, not is_negated)
    elif mask.constant is None or bool(mask.constant) == is_negated:
        is_number = kind in ("ne", "eq") and operands[1].constant == 0
        terms[name := str(len(terms))] = operands[0] if is_number else mask
        yield _Flag(name, is_negated != (is_number and kind == "eq"))


def _precision(*products: JaxprEqn) -> lax.Precision:
    """The highest that they ask for."""
    presets, levels = lax.DotAlgorithmPreset, [lax.Precision.DEFAULT]
    # `jax.nn` names these for half-precision operands, which are summed in float32 here too.
    for product in products:
        precision = product.params["precision"]
        if isinstance(precision, tuple) and isinstance(precision[0], lax.Precision):
            levels.extend(precision)
        elif precision not in (None, presets.BF16_BF16_F32, presets.F16_F16_F32):
            raise LeftToJax("a product names an algorithm", product)
    return max(levels, key=lambda level: level.value)


class _Heads:
    """The part that each atom plays, so that the operands keep their layout where they can."""

    def __init__(self, match: Match) -> None:
        is_left = not set(match.reduced[KEYS]).isdisjoint(match.operands["left"].atoms)
        self.names = ["right", "left", "value"] if is_left else ["left", "right", "value"]
        query, key, value = (match.operands[name].atoms for name in self.names)
        self.keys = tuple(atom for atom in key if atom in match.reduced[KEYS])
        self.width = tuple(atom for atom in key if atom in match.reduced[WIDTH])
        shared = [atom for atom in key if atom in match.result]
        first_key = key.index(self.keys[0]) if self.keys else len(key) - len(self.width)
        self.batch: list[Labels] = [(atom,) for atom in shared if key.index(atom) < first_key]
        self.key_heads = tuple(atom for atom in shared if key.index(atom) >= first_key)
        self.value_width = tuple(a for a in value if a in match.result and a not in key)
        own = [atom for atom in query if atom in match.result and atom not in key]
        own += [a for a in match.result if a not in (*own, *shared, *self.value_width)]
        self.queries = (max(own, key=lambda atom: atom.size),) if own else ()
        self.heads = (*self.key_heads, *(atom for atom in own if atom not in self.queries))

        others = (x.atoms for name, x in match.operands.items() if name != "value")
        if not (
            set(self.keys) == set(match.reduced[KEYS])
            and set(self.keys).isdisjoint([*query, *match.result])
            and set(self.width) == set(match.reduced[WIDTH])
            and all(set(self.value_width).isdisjoint(atoms) for atoms in others)
        ):
            raise LeftToJax("its axes are not those of queries, keys and values")
        if max(size_of(self.width), size_of(self.value_width)) > _WIDEST_HEAD:
            raise LeftToJax(f"its heads are wider than {_WIDEST_HEAD}")
        # Where the call is in a branch, a cache then needs no reshape on its way there.
        if match.operands[self.names[1]].source.aval.shape[:1] == (1,):
            self.batch.insert(0, ())
        self.scores = [*self.batch, self.heads, self.queries, self.keys]
        self.rows = [*self.batch, self.queries, self.heads]
        self.layouts = [
            [*self.rows, self.width],
            [*self.batch, self.keys, self.key_heads, self.width],
            [*self.batch, self.keys, self.key_heads, self.value_width],
        ]


class _Attention:
    def __init__(
        self,
        match: Match,
        before: Sequence[_Change],
        after: Sequence[_Change],
        present: Sequence[_Flag],
        precision: lax.Precision,
    ) -> None:
        self._match, self._operands = match, match.operands
        if not is_static(*(atom.size for x in match.operands.values() for atom in x.atoms)):
            raise LeftToJax("its sizes are symbolic")
        self._heads, self._precision = _Heads(match), precision
        self._before, self._after, self._present = before, after, present

    def swap(self) -> Swap:
        heads = self._heads
        for step, name, _ in (*self._before, *self._after):
            factor = self._operands[name].constant if step.kind == "factor" else None
            if factor is not None and not 0 < abs(factor) < np.inf:
                raise LeftToJax("a factor is 0 or not finite", step.equation)
        self._check_cap()
        if "sink" in self._operands and self._has_keys("sink"):
            raise LeftToJax("its sink differs between the keys")
        for change in self._before:
            self._check_on_scores(change)
        for change in self._after:
            self._check_on_weights(change)
        # The source writes its scores out, so that much memory is there to be spent.
        for name, axes in zip(heads.names, heads.layouts, strict=True):
            check_spanning(self._operands[name].atoms, axes, math.prod(map(size_of, heads.scores)))
        return self._match.swap(self._run, joined([*heads.rows, heads.value_width]))

    def _has_keys(self, *names: str) -> bool:
        return any(
            atom in self._heads.keys for name in names for atom in self._operands[name].atoms
        )

    def _check_cap(self) -> None:
        kinds = [change.step.kind for change in self._before]
        if "tanh" not in kinds:
            return
        place = kinds.index("tanh")
        equation, cap = self._before[place].step.equation, 1.0
        if set(kinds[:place]) - {"factor"} or kinds.count("tanh") > 1:
            raise LeftToJax("its soft cap follows a bias, a mask or another cap", equation)
        for step, name, _ in self._before[place:]:
            if step.kind == "factor":
                cap *= abs(self._operands[name].constant or np.inf) ** step.weight
        if not 1 / LARGEST_CAP <= cap <= LARGEST_CAP:
            raise LeftToJax("its soft cap is not a constant from 1e-30 to 1e30", equation)

    def _check_on_scores(self, change: _Change) -> None:
        step = change.step
        if step.kind == "mask":
            operand = self._operands[change.name]
            highest = highest_fill(operand.dtype)
            if operand.constant is None or not operand.constant <= highest:
                reason = f"masked scores are not set to a constant of {highest:.0e} or less"
                raise LeftToJax(reason, step.equation)
        elif step.kind == "factor" and self._has_keys(change.name):
            raise LeftToJax("its scale differs between the keys", step.equation)

    def _check_on_weights(self, change: _Change) -> None:
        step = change.step
        if step.kind == "mask" and self._operands[change.name].constant != 0:
            raise LeftToJax("masked weights are not set to 0", step.equation)
        if not change.flags and self._has_keys(change.name):
            raise LeftToJax(
                "its weights have a factor that differs between the keys", step.equation
            )

    def _identity(self, flag: _Flag) -> tuple[Any, ...]:
        """What is equal for two flags just if they are the same."""
        operand = self._operands[flag.name]
        return id(operand.source), operand.atoms, flag.is_negated

    def _mask(self, flags: Sequence[_Flag], read: Read, axes: Sequence[Labels]) -> Array:
        masks = [self._operands[name].within(read, axes).astype(bool) for name, _ in flags]
        masks = [~x if flag.is_negated else x for flag, x in zip(flags, masks, strict=True)]
        return functools.reduce(operator.and_, masks, jnp.ones((1,) * len(axes), bool))

    def _value(self, change: _Change, read: Read, axes: Sequence[Labels]) -> Any:
        """What it adds or multiplies, with its sign or inverted."""
        operand, step = self._operands[change.name], change.step
        value: Any = operand.constant
        if value is None or step.kind == "shift":
            value = operand.within(read, axes).astype(operand.dtype)
            if step.kind == "factor":
                value = value.astype(accumulator_type(self._match.dtype))
        return value if step.weight == 1 else -value if step.kind == "shift" else 1 / value

    def _scores(self, read: Read) -> Scores:
        axes, scores = self._heads.scores, Scores()
        for change in self._before:
            if change.step.kind == "tanh":
                scores = scores.capped()
                continue
            scores = scores.in_at_least(self._operands[change.name].dtype)
            if change.step.kind == "mask":
                fill = self._operands[change.name].constant
                scores = scores.masked(self._mask(change.flags, read, axes), fill)
            elif change.step.kind == "shift":
                scores = scores.shifted(self._value(change, read, axes))
            else:
                scores = scores.scaled(self._value(change, read, axes))
        if self._present:
            scores = scores.masked(self._mask(self._present, read, axes), -np.inf)
        if (sink := self._operands.get("sink")) is not None:
            scores = scores._replace(sinks=sink.within(read, axes).astype(sink.dtype))
        return self._with_zeroing(scores, read)

    def _with_zeroing(self, scores: Scores, read: Read) -> Scores:
        zeroing = [f for change in self._after for f in change.flags if self._zeroes_keys(change)]
        masking = [f for change in self._before if change.step.kind == "mask" for f in change.flags]
        zeroing += self._present
        masks = set(map(self._identity, (*masking, *self._present)))
        # If the very mask of the scores zeroes the weights, a query without keys simply gets 0.
        if masks and masks <= set(map(self._identity, zeroing)):
            scores = scores._replace(zeroes_masked=True)
            zeroing = [flag for flag in zeroing if self._identity(flag) not in masks]
        kept = self._mask(zeroing, read, self._heads.scores) if zeroing else None
        return scores._replace(kept=kept)

    def _zeroes_keys(self, change: _Change) -> bool:
        return self._has_keys(*(flag.name for flag in change.flags))

    def _run(self, read: Read) -> Array:
        heads = self._heads
        dtype = self._match.widest_type(*heads.names)
        operands = [self._operands[name] for name in heads.names]
        # A cache in half precision stays so.
        dtypes = [
            dtype,
            *(x.source_type if is_half(x.source_type) else dtype for x in operands[1:]),
        ]
        query, key, value = (
            x.spanning(read, axes, own)
            for x, axes, own in zip(operands, heads.layouts, dtypes, strict=True)
        )
        with jax.numpy_dtype_promotion("standard"):  # Biases and scales may differ in type.
            scores = self._scores(read)
            stored = operands[1].source.aval.shape, operands[2].source.aval.shape
            y = filled_attention(query, key, value, scores, self._precision, stored)
        # What is the same for all keys of a query applies to its result.
        for change in self._after:
            if change.step.kind == "mask" and not self._zeroes_keys(change):
                y = jnp.where(self._mask(change.flags, read, [*heads.rows, ()]), y, 0)
            elif not self._zeroes_keys(change):
                factor = self._value(change, read, [*heads.rows, ()])
                if scores.kept is not None and change.step.weight < 0 and isinstance(factor, Array):
                    # A rate of dropout that is traced may be 1.
                    factor = jnp.where(sees_a_key(scores.kept), factor, 0)
                y = widen(y) * factor
        return y
