"""A product of data and weights, which may be on either side and in any layout."""

from jax import Array, lax

from jaxact import _compat
from jaxact._accelerate.axes import size_of
from jaxact._accelerate.graph import Graph, Way
from jaxact._accelerate.matches import Match, Read, Swap, check_spanning, is_plain, joined
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found
from jaxact._accelerate.rules.epilogues import NO_TAIL, Tail
from jaxact._accelerate.terms import Operation, Term
from jaxact.primitives._linear import programs
from jaxact.primitives._linear.options import read_types
from jaxact.primitives._linear.programs import ProductOptions
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._core.precision import read_precision
from jaxact.shapes._linear import Layer

# On fewer multiply-adds or rows, XLA's product is as fast. An activation saves a pass as well.
_LEAST_ALONE, _LEAST_WITH_ACTIVATION, _LEAST_ROWS = 2**26, 2**22, 64


def product(way: Way, graph: Graph) -> Swap:
    (equation,), y = way, Term.of_result(graph, way[0])
    summed, batch = equation.params["dimension_numbers"]
    if any(batch):
        raise LeftToJax("it is a batch of products, and no dense layer")
    if not is_plain(*equation.invars, y.atom):
        raise LeftToJax("a dense layer gains only in float32, on static and unsharded types")
    # The data's axes come first in the result, or in its transposition, as after Equinox's layers.
    count = _compat.operand_avals(equation)[0].ndim - len(summed[0])
    moves = [e for e in graph.readers(y.atom) if e.primitive is lax.transpose_p]
    is_right = bool(moves) and moves[0].params["permutation"][0] >= count
    channels = range(count) if is_right else range(count, y.atom.aval.ndim)
    _, operands, reduced = y.operation() or Operation(None, ())
    products, outputs = y.atom.aval.size * size_of(reduced or ()), [y.labels[i] for i in channels]
    if products < _LEAST_WITH_ACTIVATION or y.atom.aval.size < _LEAST_ROWS * size_of(outputs):
        raise LeftToJax("it is too small, or has too few rows, to gain as a dense layer")

    terms = {"data": operands[is_right], "weights": operands[not is_right]}
    match = Match(Found.nothing().adding(terms).reducing(0, reduced), y)
    (x, weights), columns = match.operands.values(), match.atoms(tuple(outputs))
    inputs = tuple(atom for atom in x.atoms if atom in match.reduced[0])
    rows = [(atom,) for atom in x.atoms if atom not in inputs]
    if {*joined(rows), *columns} != set(match.result) or len(inputs) != len(match.reduced[0]):
        raise LeftToJax("its data is broadcast, and would have to be written out in full")
    if x.atoms != (*joined(rows), *inputs):
        raise LeftToJax("a dense layer would have to transpose its data")
    check_spanning(weights.atoms, [inputs, columns])
    is_transposed = weights.atoms == (*columns, *inputs) != (*inputs, *columns)
    axes = [columns, inputs] if is_transposed else [inputs, columns]
    program = programs.transposed_dense if is_transposed else programs.dense

    def run(read: Read, tail: Tail = NO_TAIL) -> Array:
        arrays = x.spanning(read, [*rows, inputs], x.dtype), weights.spanning(read, axes, x.dtype)
        precision = read_precision("dense", equation.params["precision"])
        layer = Layer(Geometry(), size_of(axes[0]), size_of(axes[1]), precision=precision)
        options = ProductOptions(layer, read_types("dense", arrays, None), tail.activation)
        return program(*arrays, tail.vectors, options)

    no_gain = "so small a product gains as a dense layer only with an activation after it"
    swap = match.swap(run, (*joined(rows), *columns))
    return swap._replace(channels=channels, no_gain=no_gain if products < _LEAST_ALONE else None)
