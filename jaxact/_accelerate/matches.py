"""A match, whose operands are known with their axes, and the swap that a rule makes of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Var
from jax.typing import DTypeLike

from jaxact import _compat
from jaxact._accelerate.axes import Atoms, Labels, size_of
from jaxact._accelerate.graph import is_float, kind_of
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found
from jaxact._accelerate.terms import Term
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._core import avals
from jaxact.primitives._core.reduced import is_reduced
from jaxact.primitives._linear.programs import Convolution
from jaxact.shapes._core.sizes import Dim, Shape, is_empty, is_static
from jaxact.shapes._linear import Layer

# From a variable or a literal of the jaxpr to its value.
Read: TypeAlias = Callable[[Any], Array]

# A copy of so few stays in the L1 cache, and is worth the accuracy of a swap.
FEW_VALUES = 2**12
_FUSED = "its data is made of much smaller arrays, and XLA need not write it out"


class PlainConvolution(NamedTuple):
    """What the third round knows of a swap that is one channels-last convolution of float32."""

    x: Any
    others: Sequence[Any]  # Its other operands.
    y: Any
    layer: Layer
    call: Callable[..., Convolution]  # Takes what the swap's `run` takes.
    has_residual: bool = False


class Images(NamedTuple):
    """Those of a channels-first convolution or of a pool, which could be run channels-last."""

    name: Var  # It is run so if `Graph.channels_last` has this.
    read: Sequence[Any]
    transposes: bool  # Whether its kernel would otherwise transpose them.


class Swap(NamedTuple):
    """How jaxact's operators compute some variables of the program from others."""

    operands: Sequence[Any]
    results: Sequence[Var]
    run: Callable[..., Sequence[Array]]  # Takes a `Read`, and any options that a later rule gives.
    name: str = ""  # By default, its rule's.
    no_gain: str | None = None  # Why it is not made by itself.
    # Why the program's own equations give the value, and `run` only the derivatives.
    keeps_value: str | None = None
    shares: Any = None  # A value on its way that others may read too, or cover in their swaps.
    # The rest is for the later rounds.
    match: "Match | None" = None
    activation: Following | None = None  # What it is, if another operator can apply it.
    takes_activation: bool = False  # Whether `run` takes `activation=`.
    channels: Sequence[int] | None = None  # If `run` takes `tail=`, the result's axes for that.
    takes_residual: bool = False  # Whether that tail may have one.
    convolution: PlainConvolution | None = None
    images: Images | None = None


class Operand(NamedTuple):
    """What a name of a match is in the program."""

    source: Any  # The variable or the literal from before any moves.
    atoms: Labels
    dtype: np.dtype  # Where the arithmetic reads it.
    constant: float | None

    @property
    def source_type(self) -> np.dtype:
        return self.source.aval.dtype

    def value(self, read: Read) -> Array:
        """Its entries are in the order of `atoms`."""
        x = read(self.source)
        # The casts between integers that count as moves may wrap round.
        return x.astype(self.dtype) if jnp.issubdtype(self.dtype, jnp.integer) else x

    def within(self, read: Read, axes: Sequence[Labels]) -> Array:
        """Its value, with an axis for each group of atoms. That has size 1 if it lacks them all."""
        groups = [group if set(group) & set(self.atoms) else () for group in axes]
        return rearranged(self.value(read), self.atoms, joined(groups), tuple(map(size_of, groups)))

    def spanning(self, read: Read, axes: Sequence[Labels], dtype: DTypeLike) -> Array:
        """The same at full size."""
        return jnp.broadcast_to(self.within(read, axes).astype(dtype), tuple(map(size_of, axes)))


def is_static_and_whole(*atoms: Any) -> bool:
    return all(
        is_static(*aval.shape)
        and not is_empty(aval.shape)
        and not aval.sharding.mesh.explicit_axes
        and not is_reduced(aval)
        for aval in (atom.aval for atom in atoms)
    )


def is_plain(*atoms: Any) -> bool:
    """Whether equations on these may be merged. In half precision, each one's result is rounded."""
    return is_static_and_whole(*atoms) and all(atom.aval.dtype == np.float32 for atom in atoms)


def joined(axes: Iterable[Labels]) -> Labels:
    return tuple(atom for axis in axes for atom in axis)


def check_spanning(atoms: Iterable[Any], axes: Sequence[Labels], room: Dim = 0) -> None:
    """Refuses a swap that would broadcast an operand with these atoms to over `room` entries."""
    size = size_of(joined(axes))
    if size != size_of(atoms) and (not is_static(size, room) or size > max(room, FEW_VALUES)):
        raise LeftToJax("an operand is broadcast, and would have to be written out in full")


def rearranged(x: Array, atoms: Labels, wanted: Labels, shape: Shape) -> Array:
    """`x`, whose entries are in the order of `atoms`, in the order `wanted`, with any more."""
    if wanted != atoms:
        x = x.reshape([atom.size for atom in atoms])
        x = x.transpose([atoms.index(atom) for atom in wanted if atom in atoms])
        x = jnp.expand_dims(x, [i for i, atom in enumerate(wanted) if atom not in atoms])
        x = jnp.broadcast_to(x, [atom.size for atom in wanted])
    return x.reshape(shape)


class Match:
    """A part of the program whose arithmetic has been found, with its axes solved.

    Attributes:
      operands: by their names.
      steps: likewise, the values between that have names.
      reduced: the atoms that are summed or picked along, by their axis's size in the pattern.
      result: the result's atoms.
    """

    def __init__(self, found: Found, result: Term) -> None:
        self._result, self.dtype = result, result.atom.aval.dtype
        paths = {n: [use.moves(may_round=False) for use in uses] for n, uses in found.uses.items()}
        self._atoms = _solved(paths.values())
        self.result = self.atoms(result.labels)
        self.reduced: dict[int, Labels] = {}
        for axis, labels in found.reductions:
            if set(self.reduced.setdefault(axis, self.atoms(labels))) != set(self.atoms(labels)):
                raise LeftToJax("its reductions take different axes")

        def operand(name: str, source: Term) -> Operand:
            use = found.uses[name][0]
            return Operand(
                source.atom, self.atoms(source.labels), use.atom.aval.dtype, use.constant
            )

        self.steps = {n: operand(n, each[0][-1]) for n, each in paths.items() if n in found.steps}
        own = {name: each for name, each in paths.items() if name not in found.steps}
        _check_no_operand_is_a_step(found, paths)
        self.operands = {name: operand(name, x) for name, x in _sources(own, result).items()}

    def atoms(self, labels: Labels) -> Labels:
        return self._atoms.of(labels)

    def widest_type(self, *names: str) -> np.dtype:
        """A float type that holds the result and these operands. A product's may be integers."""
        dtypes = {self.dtype, *(self.operands[name].source_type for name in names)}
        if len(dtypes) == 1:
            return self.dtype
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)

    def is_needless_cast(self, data: str) -> bool:
        """Whether it ends in a cast. That belongs to an operator only if it undoes the data's."""
        last = self._result.equation
        is_cast = last is not None and kind_of(last) == "convert_element_type"
        return is_cast and self.operands[data].source_type != self.dtype

    def swap(
        self,
        run: Callable[..., Array | Sequence[Array]],
        order: Labels,
        *,
        gives: Mapping[str, Labels] = {},
        also_reads: Sequence[Any] = (),
    ) -> Swap:
        """`run` gives the result, with its entries in that order, and then the steps in `gives`."""
        steps = [self.steps[name] for name in gives]
        results = [self._result.atom, *(step.source for step in steps)]
        orders, wanted = [order, *gives.values()], [self.result, *(step.atoms for step in steps)]
        # A constant is no operand, unless it is a scalar argument of the wrapped function.
        varying = [x for x in self.operands.values() if x.constant is None]
        sources = [x.source for x in (varying if varying or also_reads else self.operands.values())]
        operands = list({id(atom): atom for atom in (*also_reads, *sources)}.values())

        def run_in_place(read: Read, **options: Any) -> Sequence[Array]:
            def compute(*values: Array) -> list[Array]:
                given = dict(zip(map(id, operands), values, strict=True))
                arrays = run(lambda x: given[id(x)] if id(x) in given else read(x), **options)
                parts = zip(jax.tree.leaves(arrays), orders, wanted, results, strict=True)
                return [
                    rearranged(y, a, b, v.aval.shape).astype(v.aval.dtype) for y, a, b, v in parts
                ]

            values = list(map(read, operands))
            if _keeps_sharding(compute, values):
                return compute(*values)
            return avals.ignoring_explicit_axes(compute, [y.aval for y in results])(*values)

        swap = Swap(operands, results, run_in_place, match=self)
        is_fused = "x" in self.operands and self._result.graph.is_outer(self.operands["x"].source)
        return swap._replace(keeps_value=_FUSED) if is_fused else swap


def _solved(uses: Iterable[Sequence[Sequence[Term]]]) -> Atoms:
    """From the moves that lead to each use of each name."""
    atoms, terms = Atoms(), dict[int, Term]()
    equal: list[tuple[Labels, Labels]] = []
    for paths in uses:
        first: dict[int, Term] = {}
        for path in paths:
            equal += [(first.setdefault(id(x.atom), x).labels, x.labels) for x in path]
            term: Term | None = path[-1]
            while term is not None and id(term) not in terms:
                terms[id(term)], term = term, term.reader
    equal = [*(term.equal for term in terms.values() if term.equal is not None), *equal]
    if all(left is right or atoms.equate(left, right) for left, right in equal):
        # Two axes of one array are equated where it meets its own sums along the wrong axis.
        arrays = map(atoms.of, {term.labels for term in terms.values()})
        if all(len(set(each)) == len(each) and size_of(each) != 0 for each in arrays):
            return atoms
    raise LeftToJax("an array is empty, or meets its own sums along other axes")


def _check_no_operand_is_a_step(
    found: Found, paths: Mapping[str, Sequence[Sequence[Term]]]
) -> None:
    """A swap would compute such a value anew, and its gradient would miss that use."""
    walked: set[Term] = set()
    for name, uses in found.uses.items():
        for use in uses:
            term = use.origin() if name in found.steps else use.reader
            while term is not None and term not in walked:
                walked.add(term)
                term = term.reader
    graph = next(iter(found.uses.values()))[0].graph
    steps = {term.atom for term in walked if isinstance(term.atom, Var)}
    for swap in [graph.named[atom] for atom in steps if atom in graph.named]:
        steps.update(e.outvars[0] for e in graph.between(swap.operands, swap.results))
    for origin in (each[0][-1] for name, each in paths.items() if name not in found.steps):
        if origin.equation and origin.atom in steps and graph.computes(origin.equation):
            raise LeftToJax("one of its intermediates is also an operand", origin.equation)


def _sources(paths: Mapping[str, Sequence[Sequence[Term]]], result: Term) -> dict[str, Term]:
    """The earliest term that each operand is moved from.

    A backward pass adds cotangents wherever a value has several readers, so it goes no further.
    """
    graph, origins = result.graph, {name: each[0][-1] for name, each in paths.items()}
    if not graph.backward and not graph.context.is_backward:
        return origins
    own = set(map(id, graph.between([term.atom for term in origins.values()], [result.atom])))

    def is_shared(term: Term, uses: Sequence[Sequence[Term]]) -> bool:
        if not is_float(term.atom) or term.constant is not None:
            return False
        others = (e for e in graph.readers(term.atom) if id(e) not in own)
        is_common = all(any(x.atom is term.atom for x in path) for path in uses)
        return is_common and not all(map(graph.serves_backward, others))

    return {
        name: next((term for term in each[0] if is_shared(term, each)), origins[name])
        for name, each in paths.items()
    }


def _keeps_sharding(compute: Callable[..., list[Array]], operands: Sequence[Array]) -> bool:
    """Whether a swap and its gradient take any explicit sharding as it is, as kernels need."""

    def both_passes(*operands: Array) -> object:
        results, pullback = jax.vjp(compute, *operands)
        return pullback(results)

    if any(avals.mesh_axes(*_compat.partitions(jax.typeof(x))) for x in operands):
        try:
            jax.eval_shape(both_passes, *operands)
        except Exception:  # JAX refuses a sharding with many types. Any other error comes again.
            return False
    return True
