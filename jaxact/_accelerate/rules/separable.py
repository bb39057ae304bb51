"""Joins a depthwise convolution with the pointwise ones around it, as in MobileNet's blocks.

A backward pass needs the arrays in between, so a program that holds one is left as it is.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate.graph import Graph, Way, shape_of, size
from jaxact._accelerate.matches import PlainConvolution, Read, Swap, is_plain
from jaxact.lowering._linear.native_separable import is_depthwise, is_expansion, is_projection
from jaxact.primitives._linear import programs
from jaxact.primitives._linear.programs import Convolution, Vectors


def block(way: Way, graph: Graph) -> Swap | None:
    """It ends in a projection or, for squeeze-and-excitation, in the sums of its channels."""
    middle = _convolution(way[0], graph)
    if middle is None or not is_depthwise(middle.layer):
        return None
    parts = [middle]
    if (before := _before(middle, graph)) and is_expansion(before.layer):
        # In a row of depthwise and pointwise layers, each of the latter goes with the one before.
        earlier = _before(before, graph)
        if not (earlier and is_depthwise(earlier.layer) and is_projection(before.layer)):
            parts.insert(0, before)
    if (after := _after(middle, graph)) and is_projection(after.layer):
        parts.append(after)
    sums = _channel_sums(middle.y, graph)
    if len(parts) == 1 and not sums:
        return None

    def run(read: Read) -> list[Array]:
        layers = [part.call(read) for part in parts]
        return programs.separable(read(parts[0].x), layers, sums=bool(sums))

    return Swap(_operands(parts[0].x, parts=parts), [parts[-1].y, *sums], run)


def gated(way: Way, graph: Graph) -> Swap | None:
    """A pointwise layer on channels that each image scales, as squeeze-and-excitation does.

    For one image, that scaling is a depthwise layer with a window of one pixel.
    """
    after = _convolution(way[0], graph)
    product = after and graph.producer(after.x)
    if not (after and is_projection(after.layer) and product and product.primitive is lax.mul_p):
        return None
    layer, (gate, x) = after.layer, sorted(product.invars, key=size)
    images, *pixels, channels = shape = after.x.aval.shape
    scaling = layer._replace(out_channels=channels, groups=channels)
    shapes = [shape_of(x), shape_of(gate)]
    if shapes != [shape, (images, *[1] * len(pixels), channels)] or not is_plain(x, gate):
        return None
    if not is_depthwise(scaling):
        return None

    def run(read: Read) -> list[Array]:
        call = after.call(read)

        def of_image(x: Array, gate: Array, residual: Array | None) -> list[Array]:
            own = call._replace(vectors=call.vectors._replace(residual=residual))
            return programs.separable(x, [Convolution(gate[..., None, :], Vectors(), scaling), own])

        return jax.vmap(of_image)(read(x), read(gate), call.vectors.residual)

    return Swap(_operands(x, gate, parts=[after]), [after.y], run)


def _operands(*data: Any, parts: Sequence[PlainConvolution]) -> list[Any]:
    operands = (*data, *(atom for part in parts for atom in part.others))
    return list({id(atom): atom for atom in operands}.values())


def _convolution(equation: JaxprEqn | None, graph: Graph) -> PlainConvolution | None:
    """The one that covers an equation."""
    swap = graph.selected.get(id(equation))
    if equation is None or swap is None or graph.context.at(equation).order > 0:
        return None
    return swap.convolution


def _before(convolution: PlainConvolution, graph: Graph) -> PlainConvolution | None:
    before = _convolution(graph.producer(convolution.x), graph)
    return before if before and _after(before, graph) is convolution else None


def _after(convolution: PlainConvolution, graph: Graph) -> PlainConvolution | None:
    """The one whose data is this one's result, if that has no other use and no residual."""
    y, readers = convolution.y, graph.readers(convolution.y)
    if len(readers) != 1 or y in graph.results or convolution.has_residual:
        return None
    after = _convolution(readers[0], graph)
    return after if after and after.x is y and not any(x is y for x in after.others) else None


def _channel_sums(y: Any, graph: Graph) -> list[Var]:
    """The result of a sum over all its pixels, if there is one."""
    pixels = list(range(1, y.aval.ndim - 1))
    sums = (reader for reader in graph.readers(y) if reader.primitive is lax.reduce_sum_p)
    return [one.outvars[0] for one in sums if sorted(one.params["axes"]) == pixels][:1]
