"""Finds the channels-first convolutions that are best run channels-last.

By itself, such a layer transposes its data piece by piece, on the way in and on the way out. Where
many layers read each other's results, each is instead put between two whole transpositions, and XLA
cancels all of those but the first and the last.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxact._accelerate.graph import MOVES, Graph, size
from jaxact._accelerate.matches import Images, is_plain

# Transposing an array as a whole takes at most so many times as long as in pieces.
_WHOLE_OVER_PIECES = 4


class ImageLayer(NamedTuple):
    """A swap that has `Images`."""

    images: Images
    result: Var
    equations: Sequence[JaxprEqn]


def best_channels_last(layers: Sequence[ImageLayer], graph: Graph) -> set[Var]:
    """Their images' names. The layers come in the program's order."""
    groups = _connected([layer for layer in layers if is_plain(layer.result)], graph)
    return {layer.images.name for group in groups if _gains(group, graph) for layer in group}


def _connected(layers: Sequence[ImageLayer], graph: Graph) -> list[list[ImageLayer]]:
    """The groups of layers that read each other's results."""
    group_of: dict[Var, list[ImageLayer]] = {}
    for layer in layers:
        group = group_of[layer.result] = [layer]
        for source in _sources(layer, graph):
            if (other := group_of.get(source, group)) is not group:
                smaller, group = sorted([group, other], key=len)
                group += smaller
                group_of.update((one.result, group) for one in smaller)
    return list({id(group): group for group in group_of.values()}.values())


def _gains(group: Sequence[ImageLayer], graph: Graph) -> bool:
    inside = {id(equation) for layer in group for equation in layer.equations}
    results = {layer.result for layer in group}
    entering = {x for layer in group for x in _sources(layer, graph)} - results
    leaving = {y for y in results if not inside.issuperset(map(id, _readers(y, graph)))}
    in_pieces = [x for images, y, _ in group if images.transposes for x in (*images.read, y)]
    return sum(map(size, in_pieces)) >= _WHOLE_OVER_PIECES * sum(map(size, entering | leaving))


def _sources(layer: ImageLayer, graph: Graph) -> Iterator[Var]:
    """The images that it reads, from before any moves."""
    for atom in layer.images.read:
        while (move := graph.producer(atom)) is not None and move.primitive.name in MOVES:
            atom = move.invars[0]
        if isinstance(atom, Var):
            yield atom


def _readers(y: Any, graph: Graph) -> Iterator[JaxprEqn | None]:
    """The equations that read it after any moves. None stands for the function's caller."""
    if y in graph.results:
        yield None
    for reader in graph.readers(y):
        if reader.primitive.name in MOVES:
            yield from _readers(reader.outvars[0], graph)
        elif id(reader) in graph.live:
            yield reader
