"""The patterns of layer, RMS, group and batch norm. Only their axes tell the centred ones apart."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxact._accelerate.context import LeftToJax
from jaxact._accelerate.patterns.axes import Labels
from jaxact._accelerate.patterns.language import (
    Argument,
    Match,
    Pattern,
    Read,
    Swap,
    either,
    shared,
    size_of,
)
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._normalization import programs
from jaxact.shapes._core.dtypes import accumulator_type

_ENTRIES, _EXAMPLES = 3, 2
_MISPLACED = "no norm of jaxact has a scale and a bias along these axes"


def _scaled(x: Array, var: Array, eps: Array, scale: Array) -> Array:
    inverse = lax.rsqrt(var + eps)
    y = either(x * inverse, x / jnp.sqrt(var + eps))
    return either(y * scale, x * (inverse * scale), y)


def _centered(
    mean_of: Callable[[Array], Array], x: Array, eps: Array, scale: Array, bias: Array
) -> Array:
    mean = mean_of(x)
    var = either(mean_of(jnp.square(x - mean)), mean_of(jnp.square(x)) - jnp.square(mean))
    var = shared("var", either(jnp.maximum(0, var), var))
    y = _scaled(x - shared("mean", mean), var, eps, scale)
    return either(y + bias, y)


def _norm(x: Array, count: Array, eps: Array, scale: Array, bias: Array) -> Array:
    return _centered(lambda a: a.sum() / count, x, eps, scale, bias)


def _mapped_norm(
    x: Array, count: Array, examples: Array, eps: Array, scale: Array, bias: Array
) -> Array:
    """A batch norm that is written for one example, with a `pmean` over a `vmap`'s axis."""
    return _centered(lambda a: (a.sum(1) / count).sum() / examples, x, eps, scale, bias)


def _rms_norm(x: Array, count: Array, eps: Array, scale: Array) -> Array:
    return _scaled(either(x - 0, x), jnp.square(x).sum() / count, eps, scale)


class _Norm:
    """A match, and the ways to compute it for each arrangement of its axes."""

    def __init__(self, match: Match) -> None:
        self._match, self._operands = match, match.operands
        self._order = match.operands["x"].atoms
        self._reduced = {atom for atoms in match.reduced.values() for atom in atoms}
        self._vectors = [match.operands.get(name) for name in ("scale", "bias")]
        self._varying = {atom for vector in self._vectors if vector for atom in vector.atoms}
        self._eps = match.operands["eps"].constant

    def swap(self) -> Swap:
        if self._eps is None or not self._eps >= 0:
            raise LeftToJax("its eps is traced or negative")
        if not self._is_a_norm():
            raise LeftToJax("its statistics are not means over axes of its data")
        # A letter for each atom of x: reduced or free, in capitals where a parameter varies.
        letters = "".join(
            "frFR"[(atom in self._reduced) + 2 * (atom in self._varying)] for atom in self._order
        )
        if "mean" not in self._operands or re.fullmatch("f*(r*|R*)", letters):
            if self._varying <= self._reduced or "f" in letters:
                return self._by_rows()
            raise LeftToJax(_MISPLACED)
        for spelling, swap in (
            ("(r+)(F+|f+)(r*)", self._batch),
            ("(f*)(r+)([fF]*)([rR]*)", partial(self._groups, False)),
            ("(f*)(F*)(R*)(r+)", partial(self._groups, True)),
        ):
            if parts := re.fullmatch(spelling, letters):
                spans = map(parts.span, range(1, parts.re.groups + 1))
                return swap(*(self._order[start:stop] for start, stop in spans))
        if self._varying <= self._reduced:
            return self._by_rows()
        raise LeftToJax(_MISPLACED)

    def _is_a_norm(self) -> bool:
        counts = {_ENTRIES: "count", _EXAMPLES: "examples"}
        return (
            all(
                self._operands[counts[part]].constant == size_of(atoms)
                for part, atoms in self._match.reduced.items()
            )
            and bool(self._reduced)
            and set(self._order) == {*self._match.result, *self._reduced}
        )

    def _x(self, read: Read, axes: Sequence[Labels]) -> Array:
        return self._operands["x"].spanning(read, axes, self._match.widest_type("x"))

    def _parameters(self, read: Read, axes: Sequence[Labels]) -> list[Array | None]:
        dtype = accumulator_type(self._match.widest_type("x"))
        return [vector and vector.spanning(read, axes, dtype) for vector in self._vectors]

    def _by_rows(self) -> Swap:
        axes = [(atom,) for atom in self._order]
        reduced = tuple(
            i - len(axes) for i, atom in enumerate(self._order) if atom in self._reduced
        )
        spanned = [(atom,) if atom in self._reduced | self._varying else () for atom in self._order]
        # The parameters of a layer are a row long. Those that differ between rows may not grow.
        for vector in filter(None, self._vectors):
            vector.check_spanning(spanned, room=size_of(self._reduced))

        def run(read: Read) -> list[Array]:
            x = self._x(read, axes)
            scale, bias = self._parameters(read, spanned)
            if "mean" in self._operands:
                return [programs.layer_norm(x, scale, bias, self._eps, reduced)]
            return [programs.rms_norm(x, scale, self._eps, reduced)]

        return Swap(run, [self._order])

    def _batch(self, before: Labels, channels: Labels, after: Labels) -> Swap:
        def run(read: Read, activation: Following | None = None) -> list[Array]:
            x = self._x(read, [*((atom,) for atom in before), channels, *((a,) for a in after)])
            parameters, axis = self._parameters(read, [channels]), -1 - len(after)
            y, stats = programs.batch_norm(x, *parameters, None, self._eps, axis, None, activation)
            return [y, stats.mean, stats.var]

        return Swap(run, [self._order, channels, channels], ["mean", "var"], takes_activation=True)

    def _groups(self, channels_first: bool, examples: Labels, *parts: Labels) -> Swap:
        groups, members, pixels = parts if channels_first else (*parts[1:], parts[0])
        channels = (*groups, *members)
        axes = [examples, channels, pixels] if channels_first else [examples, pixels, channels]
        grouped = tuple(map(size_of, (examples, *parts)))

        def run(read: Read, activation: Following | None = None) -> list[Array]:
            x, parameters = self._x(read, axes), self._parameters(read, [channels])
            return [
                programs.group_norm(x, *parameters, self._eps, grouped, channels_first, activation)
            ]

        return Swap(run, [self._order], takes_activation=True)


def _pattern(function: Callable[..., Array], *shape: int) -> Pattern:
    data = Argument(shape)
    return Pattern(
        "norm", "norm", function, lambda match: _Norm(match).swap(), x=data, scale=data, bias=data
    )


PATTERNS = [
    _pattern(_norm, _ENTRIES),
    _pattern(_mapped_norm, _EXAMPLES, _ENTRIES),
    _pattern(_rms_norm, _ENTRIES),
]
