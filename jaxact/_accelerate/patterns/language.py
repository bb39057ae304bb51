"""How a pattern is written, and what its match is given."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive, Var
from jax.typing import DTypeLike

from jaxact import _compat
from jaxact._accelerate.context import Family, LeftToJax
from jaxact._accelerate.graph import BROADCAST, FEW_VALUES
from jaxact._accelerate.patterns.axes import Labels
from jaxact._accelerate.patterns.nodes import Node, Scope
from jaxact.lowering._activations.epilogue import Following
from jaxact.shapes._core.sizes import Dim, Shape, is_static

EITHER, SHARED = Primitive("either"), Primitive("shared")
EITHER.def_abstract_eval(lambda first, *_: first)
SHARED.def_abstract_eval(lambda x, **_: x)


def either(*spellings: Array) -> Array:
    """Matches what any of them matches. They are tried in order."""
    return EITHER.bind(*spellings)


def shared(name: str, x: Array) -> Array:
    """Marks a step that the program may read elsewhere too, if the swap can give it."""
    return SHARED.bind(x, name=name)


def size_of(atoms: Iterable[Any]) -> Dim:
    return math.prod(atom.size for atom in atoms)


class Operand(NamedTuple):
    """What an argument of a pattern, or a shared step, is in the program."""

    source: Any  # The variable from before any moves, or a constant's value.
    atoms: Labels
    dtype: np.dtype  # Where the arithmetic reads it.

    @property
    def constant(self) -> float | None:
        return None if isinstance(self.source, Var) else self.source.item()

    @property
    def source_type(self) -> np.dtype:
        return getattr(self.source, "aval", self.source).dtype

    def value(self, read: "Read") -> Array:
        """Its entries are in the order of `atoms`."""
        x = read(self.source) if isinstance(self.source, Var) else jnp.asarray(self.source)
        # The casts between integers that the matcher has skipped may wrap round.
        return x.astype(self.dtype) if jnp.issubdtype(self.dtype, jnp.integer) else x

    def within(self, read: "Read", axes: Sequence[Labels]) -> Array:
        """Its value, with an axis for each group of atoms. That has size 1 if it lacks them all."""
        groups = [group if set(group) & set(self.atoms) else () for group in axes]
        wanted = tuple(atom for group in groups for atom in group)
        return rearranged(self.value(read), self.atoms, wanted, tuple(map(size_of, groups)))

    def spanning(self, read: "Read", axes: Sequence[Labels], dtype: DTypeLike) -> Array:
        """The same at full size."""
        return jnp.broadcast_to(self.within(read, axes).astype(dtype), tuple(map(size_of, axes)))

    def check_spanning(self, axes: Sequence[Labels], room: Dim = 0) -> None:
        """Refuses a swap in which `spanning` would broadcast it to over `room` entries."""
        size = size_of(atom for group in axes for atom in group)
        if size == size_of(self.atoms):
            return
        if not is_static(size, room) or size > max(room, FEW_VALUES):
            raise LeftToJax(BROADCAST)


def rearranged(x: Array, atoms: Labels, wanted: Labels, shape: Shape) -> Array:
    """`x`, whose entries are in the order of `atoms`, in the order `wanted`, with any more."""
    if wanted != atoms:
        x = x.reshape([atom.size for atom in atoms])
        x = x.transpose([atoms.index(atom) for atom in wanted if atom in atoms])
        x = jnp.expand_dims(x, [i for i, atom in enumerate(wanted) if atom not in atoms])
        x = jnp.broadcast_to(x, [atom.size for atom in wanted])
    return x.reshape(shape)


class Match(NamedTuple):
    """A part of the program that has a pattern's arithmetic and axes."""

    operands: Mapping[str, Operand]  # Without those that only another spelling has.
    shared: Collection[str]  # Those among them that are steps, and not arguments.
    # The atoms that are summed or picked along, by the size of their axis in the pattern.
    reduced: Mapping[int, Labels]
    result: Labels
    dtype: np.dtype
    precisions: Sequence[Any]  # Of the products.

    def widest_type(self, *names: str) -> np.dtype:
        """A float type that holds the result and these operands. A product's may be integers."""
        dtypes = {self.dtype, *(self.operands[name].source_type for name in names)}
        if len(dtypes) == 1:
            return self.dtype
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


Read: TypeAlias = Callable[[Var], Array]


class Swap(NamedTuple):
    """How jaxact's operators compute a match."""

    # `run(read)` gives the result and then the `shared` steps. A norm also takes `activation=`.
    run: Callable[..., Sequence[Array]]
    orders: Sequence[Labels]  # The order of each one's entries.
    shared: Sequence[str] = ()
    takes_activation: bool = False
    activation: Following | None = None  # What it is, if it is nothing but an activation.


class Argument(NamedTuple):
    """Of a pattern's function. Axes that play the same part have the same size, and no others."""

    shape: tuple[int, ...] = ()
    dtype: DTypeLike | None = None  # By default the program's float type.


class Pattern:
    """A function that spells an operator out, and what gives its match's swap or refuses it."""

    def __init__(
        self,
        name: str,
        family: Family,
        function: Callable[..., Array],
        swap: Callable[[Match], Swap],
        **arguments: Argument,
    ) -> None:
        self.name, self.family, self.swap = name, family, swap
        self.arguments = {
            name: arguments.get(name, Argument()) for name in inspect.signature(function).parameters
        }
        self._function = function
        self.traced = functools.cache(self._traced)

    def _traced(self, dtype: np.dtype) -> tuple[Node, dict[Var, str]]:
        """The result, and the arguments' names."""
        types = [jax.ShapeDtypeStruct(a.shape, a.dtype or dtype) for a in self.arguments.values()]
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            jaxpr = _compat.open_jaxpr(jax.make_jaxpr(self._function)(*types))
        names = dict(zip(jaxpr.invars, self.arguments, strict=True))
        return Node(jaxpr.outvars[0], Scope(jaxpr.eqns, {})), names
