"""Layer, RMS, group and batch norm. Only their axes tell the centred ones apart.

A norm is found from the root of its variance. Whatever is multiplied with that root is its data and
its scale, in any order, and whatever is then added is its bias.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxact._accelerate.axes import Labels, size_of
from jaxact._accelerate.graph import Graph, Way, size
from jaxact._accelerate.matches import Match, Read, Swap, check_spanning
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found, Pattern, either, shared
from jaxact._accelerate.terms import PRODUCT, SUM, Term, flattened, run_along
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._normalization import programs
from jaxact.shapes._core.dtypes import accumulator_type

_Parts: TypeAlias = list[tuple[Term, float]]  # Of a sum or a product, with signs or exponents.
_MISPLACED = "no norm of jaxact has a scale and a bias along these axes"


class _Formulas(NamedTuple):
    """The patterns of what is under the root, of the data that it divides, and of their mean."""

    radicand: Pattern
    data: Pattern
    mean: Pattern | None = None


def _centered(mean: Callable[[Array], Array], *shape: int) -> _Formulas:
    def radicand(x: Array, eps: Array) -> Array:
        var = either(mean((x - mean(x)) ** 2), mean(x**2) - mean(x) ** 2)
        var = shared("var", either(jnp.maximum(0, var), var))
        return either(var + eps, var)

    formulas = radicand, lambda x: x - shared("mean", mean(x)), lambda x: shared("mean", mean(x))
    return _Formulas(*(Pattern(formula, x=shape) for formula in formulas))


_DATA = Pattern(lambda x: either(x, x + 0), x=(3,))
_KINDS = [
    _centered(jnp.mean, 3),
    # A batch norm that is written for one example, with a `pmean` over a `vmap`'s axis.
    _centered(lambda x: x.mean(1).mean(), 2, 3),
    _Formulas(Pattern(lambda x, eps: either((x**2).mean() + eps, (x**2).mean()), x=(3,)), _DATA),
]


def norm(way: Way, graph: Graph) -> Swap | None:
    total = graph.source(way[0].invars[0], "reduce_sum psum", 5)
    square = total and graph.source(total.invars[0], "square integer_pow pow mul", 2)
    if square is None or size(way[-1].outvars[0]) != size(square.outvars[0]):
        return None
    y = Term.of_result(graph, way[-1])
    root, steps = run_along(way, y)
    exponent, factors, shifts = 1.0, _Parts(), _Parts()
    for kind, equation, term, weight, _ in steps:
        if kind == "power" and not factors:
            exponent *= weight
        elif term is not None and kind == "factor" and not shifts:
            factors.append((term, weight))
        elif term is not None and kind == "shift" and factors:
            shifts.append((term, weight))
        else:
            raise LeftToJax("only a scale and then a bias may follow its root", equation)
    radicand, power = (root.parts(PRODUCT) or [(root, 0)])[0]
    if power * exponent != -0.5:
        raise LeftToJax("it does not divide by a square root", way[0])

    nothing = Found.nothing()
    for statistics in _KINDS:
        if (found := nothing.like(statistics.radicand, radicand)) is not None:
            found = found.adding({"root": root}, is_step=True)
            for arrangement in _arrangements(statistics, found, factors, shifts, exponent):
                match = Match(arrangement.found, y)
                is_needless = match.is_needless_cast("x")
                return None if is_needless else _Norm(match, arrangement).swap()
            raise LeftToJax("its root does not divide the data whose statistics it has", way[-1])
    raise LeftToJax("what is under its root is no variance and no mean of squares", nothing.stop)


class _Arrangement(NamedTuple):
    found: Found
    scale: dict[str, float]  # The names of its factors, with their exponents.
    bias: dict[str, float]  # Those of its terms, with their signs.


def _arrangements(
    statistics: _Formulas, found: Found, factors: _Parts, shifts: _Parts, exponent: float
) -> Iterator[_Arrangement]:
    """Each way in which the factors are the data and a scale, and the shifts a bias."""
    x = found.uses["x"][0].origin()

    def holds_data(term: Term) -> bool:
        return term.atom is not x.atom and size(term.atom) == size(x.atom)

    factors = [part for term, w in factors for part in flattened(term, PRODUCT, holds_data, w)]
    for data in (part for part in factors if part[1] == 1):
        others = [part for part in factors if part is not data and part[0].constant != 1]
        scale = {f"scale {i}": weight for i, (_, weight) in enumerate(others)}
        scaled = found.adding({name: term for name, (term, _) in zip(scale, others, strict=True)})
        if (whole := scaled.like(statistics.data, data[0])) is not None:
            yield _with_bias(whole, scale, shifts)
        elif statistics.mean is not None and (bare := scaled.like(_DATA, data[0])) is not None:
            # `x * inv + (bias - mean * inv)`
            terms = [part for x, sign in shifts for part in flattened(x, SUM, _is_private, sign)]
            for shift in terms:
                if whole := _like_scaled_mean(
                    statistics.mean, bare, shift, {**scale, "root": exponent}
                ):
                    yield _with_bias(whole, scale, [part for part in terms if part is not shift])


def _is_private(term: Term) -> bool:
    return sum(id(e) not in term.graph.backward for e in term.graph.readers(term.atom)) == 1


def _with_bias(found: Found, scale: dict[str, float], shifts: _Parts) -> _Arrangement:
    bias = {f"bias {i}": sign for i, (_, sign) in enumerate(shifts)}
    terms = {name: term for name, (term, _) in zip(bias, shifts, strict=True)}
    return _Arrangement(found.adding(terms), scale, bias)


def _like_scaled_mean(
    mean: Pattern, found: Found, shift: tuple[Term, float], factors: dict[str, float]
) -> Found | None:
    """With the shift's uses, if it is minus the mean times those factors."""
    known = {id(found.uses[name][0].origin().atom): name for name in factors}
    missing, (term, coefficient) = {**factors, "mean": 1}, shift

    def opens(term: Term) -> bool:
        return id(term.atom) not in known and not term.is_mean

    for part, weight in flattened(term, PRODUCT, opens):
        name = known.get(id(part.origin().atom), "mean")
        if name == "mean" and part.constant in (1, -1):
            coefficient *= part.constant
            continue
        more = found.like(mean, part) if name == "mean" else found.binding(name, part)
        if more is None or missing.pop(name, None) != weight:
            return None
        found = more
    return found if coefficient == -1 and not missing else None


class _Norm:
    """A match, and the ways to compute it for each arrangement of its axes."""

    def __init__(self, match: Match, arrangement: _Arrangement) -> None:
        self._match, self._scale, self._bias = match, arrangement.scale, arrangement.bias
        self._order = match.operands["x"].atoms
        self._reduced = {atom for atoms in match.reduced.values() for atom in atoms}
        names = (*self._scale, *self._bias)
        self._varying = {atom for name in names for atom in match.operands[name].atoms}
        self._eps = match.operands["eps"].constant if "eps" in match.operands else 0.0

    def swap(self) -> Swap:
        if self._eps is None or not self._eps >= 0:
            raise LeftToJax("its eps is traced or negative")
        if not self._reduced or set(self._order) != {*self._match.result, *self._reduced}:
            raise LeftToJax("its statistics are not means over axes of its data")
        is_centered = "mean" in self._match.steps
        if self._bias and not is_centered:
            raise LeftToJax("an RMS norm has no bias")
        # A letter for each atom of x: reduced or free, in capitals where a parameter varies.
        letters = "".join(
            "frFR"[(atom in self._reduced) + 2 * (atom in self._varying)] for atom in self._order
        )
        if not is_centered or re.fullmatch("f*(r*|R*)", letters):
            if self._varying <= self._reduced or "f" in letters:
                return self._by_rows()
            raise LeftToJax(_MISPLACED)
        for spelling, swap in (
            ("(r+)(F+|f+)(r*)", self._batch),  # Such as (examples, pixels, channels).
            ("(f*)(r+)([fF]*)([rR]*)", partial(self._groups, False)),  # Channels-last.
            ("(f*)(F*)(R*)(r+)", partial(self._groups, True)),  # Channels-first.
        ):
            if parts := re.fullmatch(spelling, letters):
                spans = map(parts.span, range(1, parts.re.groups + 1))
                return swap(*(self._order[start:stop] for start, stop in spans))
        if self._varying <= self._reduced:
            return self._by_rows()
        raise LeftToJax(_MISPLACED)

    def _x(self, read: Read, axes: Sequence[Labels]) -> Array:
        return self._match.operands["x"].spanning(read, axes, self._match.widest_type("x"))

    def _parameters(self, read: Read, axes: Sequence[Labels]) -> tuple[Array | None, Array | None]:
        dtype = accumulator_type(self._match.widest_type("x"))
        scale = bias = None
        for name, weight in (*self._scale.items(), *self._bias.items()):
            value = self._match.operands[name].spanning(read, axes, dtype)
            if name in self._scale:
                value = value if weight == 1 else value ** (weight if weight % 1 else int(weight))
                scale = value if scale is None else scale * value
            else:
                value = value if weight == 1 else -value
                bias = value if bias is None else bias + value
        return scale, bias

    def _by_rows(self) -> Swap:
        axes = [(atom,) for atom in self._order]
        reduced = tuple(
            i - len(axes) for i, atom in enumerate(self._order) if atom in self._reduced
        )
        spanned = [(atom,) if atom in self._reduced | self._varying else () for atom in self._order]
        # The parameters of a layer are a row long. Those that differ between rows may not grow.
        for name in (*self._scale, *self._bias):
            check_spanning(self._match.operands[name].atoms, spanned, size_of(self._reduced))

        def run(read: Read) -> Array:
            x, (scale, bias) = self._x(read, axes), self._parameters(read, spanned)
            if "mean" in self._match.steps:
                return programs.layer_norm(x, scale, bias, self._eps, reduced)
            return programs.rms_norm(x, scale, self._eps, reduced)

        return self._match.swap(run, self._order)

    def _batch(self, before: Labels, channels: Labels, after: Labels) -> Swap:
        def run(read: Read, activation: Following | None = None) -> list[Array]:
            x = self._x(read, [*((atom,) for atom in before), channels, *((a,) for a in after)])
            parameters, axis = self._parameters(read, [channels]), -1 - len(after)
            y, stats = programs.batch_norm(x, *parameters, None, self._eps, axis, None, activation)
            return [y, stats.mean, stats.var]

        swap = self._match.swap(run, self._order, gives={"mean": channels, "var": channels})
        return swap._replace(takes_activation=True)

    def _groups(self, channels_first: bool, examples: Labels, *parts: Labels) -> Swap:
        groups, members, pixels = parts if channels_first else (*parts[1:], parts[0])
        channels = (*groups, *members)
        axes = [examples, channels, pixels] if channels_first else [examples, pixels, channels]
        grouped = tuple(map(size_of, (examples, *parts)))

        def run(read: Read, activation: Following | None = None) -> Array:
            x, parameters = self._x(read, axes), self._parameters(read, [channels])
            return programs.group_norm(
                x, *parameters, self._eps, grouped, channels_first, activation
            )

        return self._match.swap(run, self._order)._replace(takes_activation=True)
