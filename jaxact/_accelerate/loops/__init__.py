"""Rewrites of a `scan` that multiplies few rows by the same weights in each step.

They know no particular cell. Each gives a program in JAX's own operations, which is then marked
like any other.
"""

import functools
import math
import weakref
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxact import _compat
from jaxact._accelerate.graph import Graph, is_float
from jaxact._accelerate.loops import layout, offsets, residuals, siblings
from jaxact._accelerate.loops.body import SCOPE, Loop, bytes_of, read_scan
from jaxact._accelerate.loops.schedule import Schedule


class Rewritten:
    """The programs that may stand for one `scan`. Each is traced when it is first wanted."""

    def __init__(self, loop: Loop, avals: list[Any]) -> None:
        self._loop, self._avals = loop, avals

    @functools.cached_property
    def value(self) -> ClosedJaxpr | None:
        """None if the loop is best as it is."""
        loop = self._loop
        schedule = Schedule(siblings.merged(loop, loop.room), loop.room)
        return jax.make_jaxpr(schedule.run)(*self._avals) if schedule.moves_anything else None

    @functools.cached_property
    def for_gradients(self) -> offsets.Programs:
        return offsets.programs(siblings.merged(self._loop, math.inf), self._avals)

    @property
    def has_stacks(self) -> bool:
        return any(map(is_float, (*self._loop.sliced, *self._loop.stacked)))

    @property
    def suits_gradients(self) -> bool:
        """Whether stacks of all its products take no more than JAX's backward pass keeps."""
        loop = self._loop
        wanted = bytes_of(*(layer.result for layer in loop.layers))
        kept = {*loop.carried, *loop.sliced, *loop.graph.results, *loop.nonlinear_operands()}
        return 0 < wanted <= bytes_of(*kept)


_known: weakref.WeakKeyDictionary[Any, dict[Hashable, Rewritten | None]]
_known = weakref.WeakKeyDictionary()


def rewritten(scan: JaxprEqn, graph: Graph) -> Rewritten | None:
    """The same object for the same loop, so that JAX can reuse what it has compiled for it."""
    if scan.primitive.name != "scan" or SCOPE in _compat.scopes(scan):
        return None
    context = graph.context.at(scan)
    if context.objection("loop", scan):
        return None
    avals = [atom.aval for atom in scan.invars]
    known = _known.setdefault(scan.params["jaxpr"], {})
    origins = residuals.origins(scan, graph)
    key = context, origins, *(scan.params[name] for name in ("length", "reverse", "unroll")), *avals
    if key not in known:
        loop = read_scan(scan, context)
        known[key] = None
        if loop is not None and (loop.layers or loop.outer_products):
            known[key] = Rewritten(layout.rows_first(residuals.recomputed(loop, origins)), avals)
    return known[key]
