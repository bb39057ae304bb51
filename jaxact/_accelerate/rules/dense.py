"""A product of data and weights, which may be on either side, in any layout, narrow and batched."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact._accelerate import stacks
from jaxact._accelerate.axes import Labels, size_of
from jaxact._accelerate.graph import Graph, Way, is_float, size
from jaxact._accelerate.matches import Match, Read, Swap, is_static_and_whole, joined, rearranged
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found
from jaxact._accelerate.rules import weights as stored
from jaxact._accelerate.rules.epilogues import NO_TAIL, Tail
from jaxact._accelerate.terms import Operation, Term
from jaxact.lowering._activations.epilogue import Epilogue
from jaxact.lowering._linear import costs
from jaxact.lowering._native import matrix_types
from jaxact.primitives._linear import programs
from jaxact.primitives._linear.options import Types
from jaxact.primitives._linear.programs import ProductOptions, Vectors
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.precision import read_precision
from jaxact.shapes._linear import Layer, NarrowOperands, Role

_FLOATS = (np.float32, jnp.bfloat16, np.float16)
# XLA has loops of its own for a thinner matrix, and fuses them with their neighbours.
_LEAST_SIDE = 16
# Data is transposed for a swap only if the weights are so many times as large.
_FAR_LARGER = 8


class _Axes(NamedTuple):
    """The atoms of a product, in the order in which the weights or else the data have them."""

    examples: Labels  # Each has a matrix of its own.
    rows: Labels
    inputs: Labels
    columns: Labels
    is_transposed: bool  # Whether a matrix is stored as (columns, inputs).

    @property
    def matrix(self) -> list[Labels]:
        return [self.columns, self.inputs] if self.is_transposed else [self.inputs, self.columns]

    @property
    def leading(self) -> list[Labels]:
        return [self.examples] if self.examples else []


def product(way: Way, graph: Graph) -> Swap | None:
    """A `dot_general`, with the cast after it if it is one of integers."""
    dot, y = way[0], Term.of_result(graph, way[-1])
    sums = y if len(way) == 1 else _operation(y).operands[0]
    of_integers = sums.atom.aval.dtype == np.int32 and not any(map(is_float, dot.invars))
    if len(way) > 1 + of_integers:
        return None
    _, operands, reduced = _operation(sums)
    sides = list(map(stored.followed_back, operands))
    side = _side_of_the_weights(dot, sides, graph)
    weights, data = sides[side], operands[1 - side]
    is_readable = all(t in matrix_types.TYPES for t in (weights.stored_type, data.atom.aval.dtype))
    if not is_readable or y.atom.aval.dtype not in _FLOATS:
        raise LeftToJax("a dense layer gains only on floats of up to 32 bits, or few integer rows")
    if not is_static_and_whole(*dot.invars, y.atom):
        raise LeftToJax("a dense layer gains only on static and unsharded types")

    match = Match(Found.nothing().adding({"data": data, **weights.terms()}).reducing(0, reduced), y)
    x, kernel, axes = match.operands["data"], match.operands["kernel"], _axes(match)
    place = None if axes.examples else stacks.place_of(kernel.source, graph)
    is_plain = len(match.operands) == 2 and kernel.source_type == x.dtype and x.dtype in _FLOATS
    own = tuple(atom for atom in axes.examples if atom in x.atoms)
    is_in_order = x.atoms == (*own, *axes.rows, *axes.inputs)
    if _may_be_attention(x.source, graph):  # Once swapped, it needs none of the moves after it.
        is_in_order |= match.atoms(data.labels) == (*own, *axes.rows, *axes.inputs)
    # As in a kernel's gradient, both operands may have the summed axes first.
    is_outer_sum = is_plain and not (is_in_order or axes.is_transposed)
    is_outer_sum &= x.atoms == (*axes.examples, *axes.inputs, *axes.rows)
    is_float32 = kernel.source_type == np.float32 and not place
    _check_gain(axes, is_outer_sum, graph.context.examples, is_float32=is_float32)
    if len(way) == 2 and not _suits_integers(axes):
        return None
    is_large = _FAR_LARGER * size(x.source) > size(kernel.source)
    if is_large and not (is_in_order or is_outer_sum or _are_apart(axes.inputs, x.atoms)):
        raise LeftToJax("a dense layer would have to transpose its data")
    channels = [i for i, n in enumerate(y.labels) if set(match.atoms((n,))) <= set(kernel.atoms)]
    # Scaled weights and integers are multiplied in float32.
    is_half = x.dtype == match.dtype or (is_plain and x.dtype in _FLOATS)
    types = Types(x.dtype if is_half else np.dtype(np.float32), match.dtype)

    def by_example(vector: Array) -> Array:
        given = match.atoms(tuple(y.labels[i] for i in channels))
        wanted = [*axes.leading, axes.columns]
        return rearranged(vector, given, joined(wanted), tuple(map(size_of, wanted)))

    def run(read: Read, tail: Tail = NO_TAIL) -> Array:
        precision = read_precision("dense", dot.params["precision"])
        first, second = map(size_of, [axes.rows, axes.columns] if is_outer_sum else axes.matrix)
        layer = Layer(Geometry(), first, second, precision=precision)
        options = ProductOptions(layer, types, tail.activation)
        rows = [(atom,) for atom in axes.rows]
        inner = [axes.inputs, axes.rows] if is_outer_sum else [*rows, axes.inputs]
        data = x.spanning(read, [own, *inner] if own else inner, types.operands)
        arrays = stored.read_operands(read, match, weights, [*axes.leading, *axes.matrix])
        if is_outer_sum:
            example = partial(_outer_sum, options)
        elif is_plain and place is None:
            example = partial(_plain, options, axes.is_transposed)
        else:
            arrays = arrays if place is None else stacks.with_place(arrays, place, read)
            example = partial(_narrow, options, axes.is_transposed)
        if axes.examples:
            example = jax.vmap(example, (0 if own else None, 0, 0))  # type: ignore[assignment]
        return example(data, arrays, jax.tree.map(by_example, tail.vectors))

    swap = match.swap(run, (*axes.examples, *axes.rows, *axes.columns), also_reads=place or ())
    return swap._replace(channels=None if is_outer_sum else channels, shares=dot.invars[side])


def _outer_sum(options: ProductOptions, x: Array, weights: NarrowOperands, _: Vectors) -> Array:
    return programs.dense_kernel_gradient(x, weights.kernel, options)


def _plain(
    options: ProductOptions, transposed: bool, x: Array, weights: NarrowOperands, vectors: Vectors
) -> Array:
    program = programs.transposed_dense if transposed else programs.dense
    return program(x, weights.kernel, vectors, options)


def _narrow(
    options: ProductOptions, transposed: bool, x: Array, weights: NarrowOperands, vectors: Vectors
) -> Array:
    operands = weights._replace(x=x, bias=vectors.bias)
    if vectors.scale is None:
        return programs.narrow_dense(operands, options, transposed)
    y = programs.narrow_dense(operands, options._replace(activation=None), transposed)
    return Epilogue(vectors.scale, vectors.shift, options.activation)(y)


def _operation(term: Term) -> Operation:
    operation = term.operation()
    assert operation is not None, "A product and a cast are operations on arrays."
    return operation


def _side_of_the_weights(dot: JaxprEqn, sides: Sequence[stored.Weights], graph: Graph) -> int:
    larger = int(size(sides[1].kernel.atom) >= size(sides[0].kernel.atom))
    if sides[larger].stored_type.itemsize < sides[1 - larger].stored_type.itemsize:
        return larger
    # The weights' axes come last in the result, or in its transposition, as after Equinox's layers.
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    count = _compat.operand_avals(dot)[0].ndim - len(summed)
    result: Any = dot.outvars[0]
    moves = [e for e in graph.readers(result) if e.primitive is lax.transpose_p]
    order = [i for i in moves[0].params["permutation"] if i >= len(batch)] if moves else []
    is_thin = larger == 0 and np.prod(result.aval.shape[count:]) < _LEAST_SIDE
    return 0 if is_thin or (order and order[-1] < count) else 1


def _axes(match: Match) -> _Axes:
    x, kernel = match.operands["data"].atoms, match.operands["kernel"].atoms
    summed = set(match.reduced[0])
    if not summed <= set(x) & set(kernel) or {*x, *kernel} != {*match.result, *summed}:
        raise LeftToJax("an operand is broadcast, and would have to be written out in full")
    inputs = tuple(atom for atom in kernel if atom in summed)
    first = kernel.index(inputs[0]) if inputs else 0
    before, after = kernel[:first], kernel[first + len(inputs) :]
    # What comes before the matrix counts as examples, even if they all have the same data.
    ends = [i + 1 for i, atom in enumerate(before) if after or atom in x]
    examples = before[: max(ends, default=0)]
    columns = after or before[len(examples) :]
    is_mixed = len({atom in x for atom in examples}) > 1 or not set(columns).isdisjoint(x)
    if kernel != (*before, *inputs, *after) or is_mixed:
        raise LeftToJax("a dense layer would have to transpose its weights")
    rows = tuple(atom for atom in x if atom not in kernel)
    return _Axes(examples, rows, inputs, columns, is_transposed=not after)


def _may_be_attention(atom: Any, graph: Graph) -> bool:
    product = graph.producer(atom)
    if product is None or product.primitive is not lax.dot_general_p:
        return False
    _, (batch, _) = product.params["dimension_numbers"]
    return bool(batch)


def _are_apart(summed: Labels, atoms: Labels) -> bool:
    """As are heads and widths, when the heads come first. XLA must then transpose the data too."""
    places = [atoms.index(atom) for atom in summed]
    return max(places) - min(places) >= len(places)


def _suits_integers(axes: _Axes) -> bool:
    """With more rows XLA's integer instructions are faster, and a longer sum might wrap round."""
    return size_of(axes.rows) <= 4 and size_of(axes.inputs) <= 2**15


def _check_gain(axes: _Axes, is_outer_sum: bool, mapped: int, *, is_float32: bool) -> None:
    """The `mapped` examples of an outer `vmap` most likely become rows."""
    examples, rows, inputs, columns = map(size_of, axes[:4])
    if min(inputs, columns, 2 * rows if is_outer_sum else inputs) < _LEAST_SIDE:
        raise LeftToJax("it is too small or too thin to gain as a dense layer")
    role: Role = "kernel" if is_outer_sum else "data" if axes.is_transposed else "forward"
    weights = inputs * columns
    why_not = partial(costs.why_xla_keeps_up, role, is_float32=is_float32)
    reason = why_not(rows, weights, examples)
    if reason and (is_outer_sum or why_not(rows * mapped, weights, examples)):
        raise LeftToJax(f"it is too small to gain as a dense layer: {reason}")
