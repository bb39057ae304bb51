"""Message passing: rows that are gathered, weighted and added to other rows.

That is a product with a sparse matrix, and needs no array of edges by features.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxact._accelerate.graph import SAME, Graph, Way, size
from jaxact._accelerate.matches import Read, Swap, is_static_and_whole
from jaxact._accelerate.misses import LeftToJax
from jaxact.lowering._sparse.native import LEAST_TERMS
from jaxact.primitives._sparse.operators import edge_sum
from jaxact.shapes._core.dtypes import is_half
from jaxact.shapes._core.sizes import Shape
from jaxact.shapes._sparse import Fill, Fills


class _End(NamedTuple):
    """A gather or a scatter of whole slices along one axis of an array of nodes."""

    nodes: Any
    indices: Any
    axis: int  # The messages have their edges there.
    is_batched: bool  # Whether the indices have the axes before that too.
    mode: GatherScatterMode

    @property
    def length(self) -> int:
        return self.nodes.aval.shape[self.axis]

    def read(self, read: Read, rank: int) -> Array:
        """The indices, with the rank of the messages."""
        indices = read(self.indices)[..., 0]
        if self.mode == GatherScatterMode.CLIP:
            indices = jnp.clip(indices, 0, min(self.length - 1, jnp.iinfo(indices.dtype).max))
        before = () if self.is_batched else range(self.axis)
        return jnp.expand_dims(indices, (*before, *range(self.axis + 1, rank)))


class _Factor(NamedTuple):
    atom: Any
    shape: Shape  # With the rank of the messages.
    divides: bool


def message_passing(way: Way, graph: Graph) -> Swap | None:
    gather, scatter = way[0], way[-1]
    messages: Any = scatter.invars[2]
    if messages is not way[-2].outvars[0] or (factors := _factors(way, graph)) is None:
        return None
    source, target = _gathered(gather), _scattered(scatter)
    if source is None or target is None or source.axis != target.axis:
        return None
    if (fills := _fills(gather, scatter)) is None:
        raise LeftToJax("a bad index reads a number other than 0 or NaN")
    shape, axis, dtype = _shape(messages), source.axis, source.nodes.aval.dtype
    # Each example has edges or weights of its own, as each head has in attention over a graph.
    varying = {i for factor in factors for i, length in enumerate(factor.shape) if length > 1}
    examples = sorted({*range(axis), *varying} - {axis})
    features = [i for i in range(len(shape)) if i != axis and i not in examples]
    width = math.prod(shape[i] for i in features)
    if not is_static_and_whole(*gather.invars, *scatter.invars) or size(messages) < LEAST_TERMS:
        raise LeftToJax("message passing gains only on many static and unsharded messages")
    if dtype != np.float32 and not is_half(dtype):
        raise LeftToJax("message passing gains only on floats of up to 32 bits")
    if width == 1 and max(examples, default=0) > axis:
        raise LeftToJax("its weights are an array of edges by features already")
    adds_to_zeros = graph.constant(target.nodes) == 0
    copies_nodes = not adds_to_zeros or is_half(dtype) or max(examples, default=0) > axis
    if copies_nodes and max(source.length, target.length) > shape[axis]:
        raise LeftToJax("it would copy more nodes than there are edges")
    order, leading = [*examples, axis, *features], [shape[i] for i in examples]

    def per_edge(array: Array) -> Array:
        """With a leading axis of examples, unless they all share it."""
        if array.size == array.shape[axis]:
            return jnp.broadcast_to(array.ravel(), shape[axis])
        array = array.transpose(order).reshape([array.shape[i] for i in (*examples, axis)])
        return jnp.broadcast_to(array, (*leading, shape[axis])).reshape(-1, shape[axis])

    def run(read: Read) -> list[Array]:
        x = read(source.nodes).astype(np.float32).transpose(order)
        edges = [per_edge(end.read(read, len(shape))) for end in (source, target)]
        edges += [per_edge(_product(factors, read))] if factors else []
        product = partial(edge_sum, rows=target.length, fills=fills)
        if examples:
            in_axes = (0, *(0 if array.ndim == 2 else None for array in edges))
            y = jax.vmap(product, in_axes)(x.reshape(-1, source.length, width), *edges)
        else:
            y = product(x.reshape(source.length, width), *edges)
        y = y.reshape(*leading, target.length, *(shape[i] for i in features))
        y = y.transpose(np.argsort(order))
        return [(y if adds_to_zeros else y + read(target.nodes).astype(y.dtype)).astype(dtype)]

    operands = [source.nodes, source.indices, target.indices, *(one.atom for one in factors)]
    operands += [] if adds_to_zeros else [target.nodes]
    return Swap(list({id(atom): atom for atom in operands}.values()), scatter.outvars, run)


def _product(factors: Sequence[_Factor], read: Read) -> Array:
    weights = jnp.ones((), np.float32)
    for factor in factors:
        values = read(factor.atom).reshape(factor.shape).astype(np.float32)
        weights = weights / values if factor.divides else weights * values
    return weights


def _factors(way: Way, graph: Graph) -> list[_Factor] | None:
    """What the messages are multiplied or divided by, or None if anything else is done to them."""
    factors = []
    for before, step in zip(way, way[1:-1], strict=False):
        messages: Any = before.outvars[0]
        others = [atom for atom in step.invars if atom is not messages]
        divides = step.primitive is lax.div_p and step.invars[0] is messages
        if step.outvars[0].aval.strip_weak_type() != messages.aval.strip_weak_type():
            return None
        if (divides or step.primitive is lax.mul_p) and len(others) == 1:
            factors.append(_Factor(*_unbroadcast(others[0], messages.aval.ndim, graph), divides))
        elif step.primitive.name not in (*SAME, "convert_element_type"):
            return None
    return factors


def _unbroadcast(atom: Any, rank: int, graph: Graph) -> tuple[Any, Shape]:
    """What it is a broadcast of, and that one's shape at its own rank."""
    equation = graph.producer(atom)
    if equation is None or equation.primitive is not lax.broadcast_in_dim_p or not atom.aval.shape:
        return atom, atom.aval.shape or (1,) * rank
    source: Any = equation.invars[0]
    if size(source) == size(atom):
        return atom, atom.aval.shape
    lengths = dict(zip(equation.params["broadcast_dimensions"], source.aval.shape, strict=True))
    return source, tuple(lengths.get(i, 1) for i in range(rank))


def _fills(gather: JaxprEqn, scatter: JaxprEqn) -> Fills | None:
    def is_filled(equation: JaxprEqn) -> bool:
        return equation.params["mode"] == GatherScatterMode.FILL_OR_DROP

    value = gather.params["fill_value"] if is_filled(gather) else 0
    if value == value and value != 0:
        return None
    source: Fill = "nearest" if not is_filled(gather) else "zeros" if value == 0 else "nan"
    return Fills(source, "zeros" if is_filled(scatter) else "nearest")


def _gathered(gather: JaxprEqn) -> _End | None:
    numbers = gather.params["dimension_numbers"]
    return _end(gather, gather.outvars[0], *numbers)


def _scattered(scatter: JaxprEqn) -> _End | None:
    return _end(scatter, scatter.invars[2], *scatter.params["dimension_numbers"])


def _end(
    equation: JaxprEqn,
    messages: Any,
    whole_axes: Shape,
    dropped_axes: Shape,
    indexed_axes: Shape,
    batch_of_nodes: Shape,
    batch_of_indices: Shape,
) -> _End | None:
    """From the dimension numbers of either, which have the same meanings in the same order."""
    nodes, indices = equation.invars[:2]
    shape, mode = _shape(nodes), equation.params["mode"]
    if len(indexed_axes) != 1 or dropped_axes != indexed_axes or mode == GatherScatterMode.ONE_HOT:
        return None
    (axis,), edges = indexed_axes, _shape(indices)[-2:-1]
    batch = tuple(range(axis)) if batch_of_nodes else ()
    is_plain = (
        batch_of_nodes == batch_of_indices == batch
        and len(_shape(indices)) == len(batch) + 2
        and whole_axes == tuple(i for i in range(len(batch), len(shape)) if i != axis)
        and _shape(messages) == (*shape[:axis], *edges, *shape[axis + 1 :])
    )
    return _End(nodes, indices, axis, bool(batch), mode) if is_plain else None


def _shape(atom: Any) -> Shape:
    return atom.aval.shape
