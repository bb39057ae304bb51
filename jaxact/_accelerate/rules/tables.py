"""Sines and cosines that are broadcast, as a rotary embedding's are over the heads.

XLA takes them for cheap, and so computes them anew for each entry of the large array. On a CPU
that is a call of a scalar function each. Fenced, they are a table with the same values.
"""

from collections.abc import Sequence

from jax import Array

from jaxact import _compat
from jaxact._accelerate.graph import Graph, Way, is_float, size
from jaxact._accelerate.matches import FEW_VALUES, Read, Swap, is_static_and_whole
from jaxact.lowering._activations.cpu import fenced
from jaxact.shapes._core.sizes import known_less

# The steps that may come before the broadcast, such as a scale.
_REACH = 3


def table(way: Way, graph: Graph) -> Swap | None:
    (equation,) = way
    (x,), (y,) = equation.invars, equation.outvars
    if not is_float(y) or not is_static_and_whole(y):
        return None
    later = (other[-1].outvars[0] for other in graph.ways_from(equation, _REACH))
    if not any(known_less(max(2 * size(y), FEW_VALUES), size(z)) for z in later):
        return None

    def run(read: Read) -> Sequence[Array]:
        return list(map(fenced, _compat.bind_again(equation, [read(x)])))

    return Swap([x], [y], run)
