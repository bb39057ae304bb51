"""A jaxpr as a graph: who writes and who reads each variable, and which are constant."""

import copy
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxact import _compat
from jaxact._accelerate.context import Context
from jaxact.shapes._core.sizes import Shape, known_less

# Equations of which each reads the one before.
Way: TypeAlias = tuple[JaxprEqn, ...]

SAME = ("copy", *_compat.CASTS_TO_VARYING)
MOVES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", *SAME}
_ENDS_A_WAY = {"dot_general", "conv_general_dilated", "reduce_window_sum"}
_ENTRYWISE = {*MOVES, "add", "sub", "mul", "div", "neg", "abs", "square", "integer_pow", "select_n"}
_CACHED_VALUES = 2**20

# What keeps an array uniform, as a function of its operands' one value.
_FOLDS: dict[str, Any] = {
    **dict.fromkeys(MOVES - {"copy"}, np.asarray),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"sqrt": np.sqrt, "lt": np.less, "gt": np.greater},
    "div": lambda a, b: a / b if jnp.issubdtype(a.dtype, jnp.floating) else np.trunc(a / b),
    "select_n": lambda which, *cases: cases[int(which)],
}


def read_by(equations: Iterable[JaxprEqn]) -> list[Var]:
    return [atom for equation in equations for atom in equation.invars if isinstance(atom, Var)]


def live(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """The equations, less those that nothing needs."""
    needed, kept = {atom for atom in results if isinstance(atom, Var)}, []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars) or _compat.has_effects(equation):
            needed.update(read_by([equation]))
            kept.append(equation)
    return kept[::-1]


def kind_of(equation: JaxprEqn) -> str:
    """Its primitive's name, or that of another with the same meaning."""
    name = equation.primitive.name
    if name == "dot_general" and not equation.params["dimension_numbers"][0][0]:
        return "mul"  # As `einsum` spells it.
    return "custom_jvp" if _compat.is_custom_jvp(equation) else name


def size(atom: Any) -> Any:
    return getattr(atom.aval, "size", 0)


def shape_of(atom: Any) -> Shape:
    return atom.aval.shape


def is_float(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.floating)


class Graph:
    def __init__(
        self, equations: Sequence[JaxprEqn], results: Sequence[Any], context: Context
    ) -> None:
        self.equations, self.context = equations, context
        self.results = {atom for atom in results if isinstance(atom, Var)}
        self.named: dict[Var, Any] = {}  # The first round's swaps, by their first results.
        self.selected: dict[int, Any] = {}  # Two rounds' swaps, by the `id`s of their arithmetic.
        self.channels_last: set[Var] = set()  # Once all swaps are selected; see layouts.py.
        self.live = set(map(id, live(equations, results)))
        self.backward = {id(e) for e in equations if "transpose" in _compat.transformations(e)}
        self._positions: MutableMapping[int, int] = {
            id(equation): i for i, equation in enumerate(equations)
        }
        self._producers: MutableMapping[Var, JaxprEqn] = {
            v: e for e in equations for v in e.outvars
        }
        self._readers: dict[Var, list[JaxprEqn]] = {}
        self._constants: MutableMapping[Var, np.ndarray] = {}
        for equation in equations:
            for variable in dict.fromkeys(read_by([equation])):
                self._readers.setdefault(variable, []).append(equation)
            self._fold(equation)

    def _fold(self, equation: JaxprEqn) -> None:
        if (fold := _FOLDS.get(equation.primitive.name)) is not None:
            values = list(map(self.constant, equation.invars))
            dtype = getattr(equation.outvars[0].aval, "dtype", None)
            if _is_real(dtype) and all(value is not None for value in values):
                with np.errstate(all="ignore"):
                    self._constants[equation.outvars[0]] = np.asarray(fold(*values)).astype(dtype)

    def with_inside(self, call: JaxprEqn, equations: Sequence[JaxprEqn]) -> "Graph":
        """A view in which these equations compute a call's result."""
        inner, view = Graph(equations, [], self.context), copy.copy(self)
        view._producers = ChainMap(inner._producers, self._producers)
        view._constants = ChainMap(inner._constants, self._constants)
        view._positions = ChainMap(
            dict.fromkeys(inner._positions, self.position(call)), self._positions
        )
        return view

    def constant(self, atom: Any) -> np.ndarray | None:
        """The one real value of all its entries, if that is known."""
        if not isinstance(atom, Literal):
            return self._constants.get(atom)
        aval: Any = atom.aval
        is_number = not aval.shape and _is_real(aval.dtype)
        return np.asarray(atom.val).astype(aval.dtype) if is_number else None

    def position(self, equation: JaxprEqn) -> int:
        return self._positions[id(equation)]

    def producer(self, atom: Any) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def readers(self, atom: Any) -> Sequence[JaxprEqn]:
        return () if isinstance(atom, Literal) else self._readers.get(atom, ())

    def name(self, equation: JaxprEqn) -> str | None:
        """That of the operator that ends in it, if the first round has found one."""
        swap = self.named.get(equation.outvars[0]) if equation.outvars else None
        return None if swap is None else swap.name

    def computes(self, equation: JaxprEqn) -> bool:
        """Whether it does arithmetic on data, unlike a move or the making of a mask."""
        if equation.primitive.name in MOVES:
            return False
        return any(is_float(y) and y not in self._constants for y in equation.outvars)

    def serves_backward(self, equation: JaxprEqn) -> bool:
        """Whether it is part of a backward pass, or looks like one's residual."""
        readers = [reader for y in equation.outvars for reader in self.readers(y)]
        is_residual = bool(readers) and self.backward.issuperset(map(id, readers))
        return is_residual or id(equation) in self.backward

    def between(self, operands: Iterable[Any], results: Iterable[Var]) -> list[JaxprEqn]:
        """The equations that compute the results if the operands are given."""
        found: dict[int, JaxprEqn] = {}
        waiting, seen = list(results), {atom for atom in operands if isinstance(atom, Var)}
        while waiting:
            if (variable := waiting.pop()) not in seen and (equation := self.producer(variable)):
                seen.add(variable)
                found[id(equation)] = equation
                waiting += read_by([equation])
        return sorted(found.values(), key=self.position)

    def ways_from(self, start: JaxprEqn, reach: int) -> Iterator[Way]:
        """The shortest way to each equation near `start`, through those that shrink no array.

        `reach` limits the steps that are no moves. No way leads from a forward pass to a backward.
        """
        waiting: list[tuple[Way, int]] = [((start,), 0)]
        seen, is_backward = set[int](), id(start) in self.backward
        for way, steps in waiting:
            yield way
            if len(way) > 1 and not _goes_on(way):
                continue
            # Where a norm's factor multiplies both its data and its mean, the data comes first.
            y = way[-1].outvars[0]
            for reader in sorted(self.readers(y), key=lambda reader: not _grows(y, reader)):
                more = steps + (reader.primitive.name not in MOVES)
                if more <= reach and id(reader) not in seen and reader.outvars:
                    seen.add(id(reader))
                    if is_backward or id(reader) not in self.backward:
                        waiting.append(((*way, reader), more))

    def before(self, atom: Any, reach: int) -> Iterator[JaxprEqn]:
        """The equations that lead to it within `reach` steps besides moves, up to any product."""
        if (equation := self.producer(atom)) is not None:
            yield equation
            reach -= equation.primitive.name not in MOVES
            if reach >= 0 and kind_of(equation) not in _ENDS_A_WAY:
                for operand in equation.invars[:3]:
                    yield from self.before(operand, reach)

    def source(self, atom: Any, kinds: str, reach: int) -> JaxprEqn | None:
        """The first of those that is one of these primitives."""
        return next(
            (e for e in self.before(atom, reach) if e.primitive.name in kinds.split()), None
        )

    def is_outer(self, atom: Any, reach: int = 6) -> bool:
        """Whether it is large, and is computed entry by entry from far smaller arrays."""
        equation, is_large = self.producer(atom), known_less(_CACHED_VALUES, size(atom))
        if equation is None or kind_of(equation) not in _ENTRYWISE or not is_large or reach == 0:
            return False
        large = (x for x in equation.invars if known_less(size(atom), 8 * size(x)))
        return all(self.is_outer(x, reach - 1) for x in large)


def _is_real(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "c"


def _grows(atom: Any, reader: JaxprEqn) -> bool:
    return any(known_less(size(atom), size(y)) for y in reader.outvars)


def _goes_on(way: Way) -> bool:
    name, before, after = kind_of(way[-1]), way[-2].outvars[0], way[-1].outvars[0]
    if name in _ENDS_A_WAY or (len(way[-1].outvars) > 1 and not _compat.is_custom_jvp(way[-1])):
        return False
    return name == "slice" or not known_less(size(after), size(before))
