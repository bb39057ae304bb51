"""A product of data and weights, which may be on either side, in any layout, narrow and batched."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact._accelerate import stacks
from jaxact._accelerate.axes import Labels, size_of
from jaxact._accelerate.graph import Graph, Way, size
from jaxact._accelerate.matches import (
    Match,
    Operand,
    Read,
    Swap,
    is_static_and_whole,
    joined,
    rearranged,
)
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found
from jaxact._accelerate.rules.epilogues import NO_TAIL, Tail
from jaxact._accelerate.rules.weights import Weights, stored
from jaxact._accelerate.terms import Operation, Term
from jaxact.lowering._activations.epilogue import Epilogue
from jaxact.lowering._native import matrix_types
from jaxact.primitives._linear import programs
from jaxact.primitives._linear.options import Types
from jaxact.primitives._linear.programs import ProductOptions
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.precision import read_precision
from jaxact.shapes._linear import Layer, NarrowOperands

_FLOATS = (np.float32, jnp.bfloat16, np.float16)
import os

# On less, XLA's product is as fast. The work is that of all multiply-adds, or of reading all weights.
_LEAST_WORK, _PRODUCTS_PER_WEIGHT = int(os.environ.get("LEAST", 2**19)), 8
_LEAST_SIDE = int(os.environ.get("SIDE", 16))
# Data is transposed for a swap only if the weights are so many times as large.
_FAR_LARGER = 8


class _Axes(NamedTuple):
    """The atoms of a product, each in the order in which the weights or else the data have them."""

    examples: Labels  # Each has a matrix of its own.
    rows: Labels
    inputs: Labels
    columns: Labels
    is_transposed: bool  # Whether a matrix is stored as (columns, inputs).

    @property
    def matrix(self) -> list[Labels]:
        return [self.columns, self.inputs] if self.is_transposed else [self.inputs, self.columns]


def product(way: Way, graph: Graph) -> Swap | None:
    """A `dot_general`, with the cast after it if it is one of integers."""
    dot, y = way[0], Term.of_result(graph, way[-1])
    own = y if len(way) == 1 else _operation(y).operands[0]
    if len(way) > 1 and (len(way) > 2 or own.atom.aval.dtype != np.int32):
        return None
    if not is_static_and_whole(*dot.invars, y.atom) or y.atom.aval.dtype not in _FLOATS:
        raise LeftToJax("a dense layer gains only on static, unsharded floats of up to 32 bits")
    _, operands, reduced = _operation(own)
    sides = list(map(stored, operands))
    side = _side_of_the_weights(dot, sides, graph)
    weights, data = sides[side], operands[1 - side]
    types = {weights.stored_type, data.atom.aval.dtype}
    if not types <= set(map(np.dtype, matrix_types.TYPES)):
        raise LeftToJax("a dense layer gains only on floats of up to 32 bits and on small integers")
    terms = {"data": data, **weights.terms()}
    match = Match(Found.nothing().adding(terms).reducing(0, reduced), y)
    x, kernel = match.operands["data"], match.operands["kernel"]
    axes = _axes(x, kernel, match)
    place = stacks.place_of(kernel.source, graph)
    is_plain = (
        kernel.source_type == x.dtype and x.dtype in _FLOATS and len(terms) == 2 and not place
    )
    _check_gain(axes, is_widened=kernel.source_type != np.float32)

    outer = tuple(atom for atom in axes.examples if atom in x.atoms)
    is_outer_sum = (
        is_plain and not axes.is_transposed and x.atoms == (*outer, *axes.inputs, *axes.rows)
    )
    is_in_order = x.atoms == (*outer, *axes.rows, *axes.inputs)
    is_outer_sum = is_outer_sum and not is_in_order and outer == axes.examples
    if not (is_in_order or is_outer_sum) and _FAR_LARGER * size(x.source) > size(kernel.source):
        raise LeftToJax("a dense layer would have to transpose its data")
    channels = [
        i for i, label in enumerate(y.labels) if set(match.atoms((label,))) <= set(kernel.atoms)
    ]
    channel_atoms = match.atoms(tuple(y.labels[i] for i in channels))
    # A lone matrix has no axis of examples.
    leading = [axes.examples] if axes.examples else []
    shared = bool(leading) and not outer

    def run(read: Read, tail: Tail = NO_TAIL) -> Array:
        precision = read_precision("dense", dot.params["precision"])
        layer = Layer(Geometry(), *map(size_of, axes.matrix), precision=precision)
        wide = (
            x.dtype if x.dtype in _FLOATS and (is_plain or x.dtype == match.dtype) else np.float32
        )
        options = ProductOptions(layer, Types(np.dtype(wide), match.dtype), tail.activation)
        rows = [(atom,) for atom in axes.rows]
        data_axes = [axes.inputs, axes.rows] if is_outer_sum else [*rows, axes.inputs]
        data = x.spanning(read, [*([] if shared else leading), *data_axes], wide)
        narrow = _narrow_operands(read, match, weights, axes, place)
        vectors = jax.tree.map(
            lambda vector: rearranged(
                vector,
                channel_atoms,
                (*axes.examples, *axes.columns),
                tuple(map(size_of, (*leading, axes.columns))),
            ),
            tail.vectors,
        )

        def example(data: Array, narrow: NarrowOperands, vectors: programs.Vectors) -> Array:
            if is_outer_sum:
                sums = options._replace(layer=layer._replace(in_channels=size_of(axes.rows)))
                return programs.dense_kernel_gradient(data, narrow.kernel, sums)
            if is_plain:
                program = programs.transposed_dense if axes.is_transposed else programs.dense
                return program(data, narrow.kernel, vectors, options)
            narrow = narrow._replace(x=data, bias=vectors.bias)
            if vectors.scale is None:
                return programs.narrow_dense(narrow, options, axes.is_transposed)
            y = programs.narrow_dense(narrow, options._replace(activation=None), axes.is_transposed)
            return Epilogue(vectors.scale, vectors.shift, tail.activation)(y)

        if not leading:
            return example(data, narrow, vectors)
        mapped = NarrowOperands(None, 0, 0, 0, None, stack=1, layer=None)
        return jax.vmap(example, (None if shared else 0, mapped, 0))(data, narrow, vectors)

    swap = match.swap(run, (*axes.examples, *axes.rows, *axes.columns), also_reads=place or ())
    return swap._replace(channels=None if is_outer_sum else channels, shares=dot.invars[side])


def _operation(term: Term) -> Operation:
    operation = term.operation()
    assert operation is not None, "A product and a cast are on arrays."
    return operation


def _side_of_the_weights(dot: JaxprEqn, sides: Sequence[Weights], graph: Graph) -> int:
    left, right = sides
    if left.stored_type.itemsize != right.stored_type.itemsize:
        narrow = min(sides, key=lambda side: side.stored_type.itemsize)
        if size(narrow.kernel.atom) == max(size(side.kernel.atom) for side in sides):
            return sides.index(narrow)
    # The data's axes come first in the result, or in its transposition, as after Equinox's layers.
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    count = _compat.operand_avals(dot)[0].ndim - len(summed)
    result: Any = dot.outvars[0]
    moves = [e for e in graph.readers(result) if e.primitive is lax.transpose_p]
    order = [i for i in moves[0].params["permutation"] if i >= len(batch)] if moves else []
    is_vector = max(result.aval.shape[count:], default=1) < _LEAST_SIDE
    return 0 if is_vector or (order and order[0] >= count) else 1


def _axes(x: Operand, kernel: Operand, match: Match) -> _Axes:
    summed = set(match.reduced[0])
    if not summed <= set(x.atoms) & set(kernel.atoms) or {*x.atoms, *kernel.atoms} != {
        *match.result,
        *summed,
    }:
        raise LeftToJax("an operand is broadcast, and would have to be written out in full")
    inputs = tuple(atom for atom in kernel.atoms if atom in summed)
    first = kernel.atoms.index(inputs[0]) if inputs else 0
    before, after = kernel.atoms[:first], kernel.atoms[first + len(inputs) :]
    shared = [i + 1 for i, atom in enumerate(before) if atom in x.atoms]
    count = len(before) if after else max(shared, default=0)
    examples, columns = before[:count], after or before[count:]
    in_data = {atom in x.atoms for atom in examples}
    if (
        kernel.atoms != (*before, *inputs, *after)
        or set(columns) & set(x.atoms)
        or len(in_data) > 1
    ):
        raise LeftToJax("a dense layer would have to transpose its weights")
    rows = tuple(atom for atom in x.atoms if atom not in kernel.atoms)
    return _Axes(examples, rows, inputs, columns, is_transposed=not after)


def _check_gain(axes: _Axes, *, is_widened: bool) -> None:
    weights = size_of(joined([axes.examples, axes.inputs, axes.columns]))
    work = weights * max(size_of(axes.rows), _PRODUCTS_PER_WEIGHT * (8 if is_widened else 1))
    if work < _LEAST_WORK or min(map(size_of, axes.matrix)) < _LEAST_SIDE:
        raise LeftToJax("it is too small or too thin to gain as a dense layer")


def _narrow_operands(
    read: Read, match: Match, weights: Weights, axes: _Axes, place: stacks.Place | None
) -> NarrowOperands:
    """The weights' operands, each with any axis of examples."""
    leading = [axes.examples] if axes.examples else []

    def per_block(name: str) -> Array | None:
        if (values := match.operands.get(name)) is None:
            return None
        # Each side is cut into blocks by as many of its first atoms as the values vary along.
        ends = [
            [i + 1 for i, atom in enumerate(side) if atom in values.atoms] for side in axes.matrix
        ]
        blocks = [side[: max(end, default=0)] for side, end in zip(axes.matrix, ends, strict=True)]
        return values.spanning(read, [*leading, *blocks], np.float32)

    source = match.operands["kernel"]
    kernel = source.spanning(read, [*leading, *axes.matrix], source.source_type)
    scale, zero_point = per_block("scale"), per_block("zero_point")
    operands = NarrowOperands(
        None,
        kernel,
        1 / scale if scale is not None and weights.divides else scale,
        -zero_point if zero_point is not None and weights.adds else zero_point,
    )
    if place is None or leading:
        return operands
    stack = lax.stop_gradient(read(place.stack)).reshape(-1, *kernel.shape)
    return operands._replace(stack=stack, layer=jnp.clip(read(place.index), 0, len(stack) - 1))
