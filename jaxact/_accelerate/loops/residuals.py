"""A backward loop computes a value anew if its forward loop made that from others that it stacked.

JAX keeps `1 - y` and `y * (1 - y)` beside an activation's result y. Once nothing reads such a
stack, JAX drops it, which makes room for those that the other rewrites add. Newer versions also
stack what is the same in each step, such as joined weights. The backward loop reads that once.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxact import _compat
from jaxact._accelerate import calls
from jaxact._accelerate.graph import Graph, read_by
from jaxact._accelerate.loops.body import Loop, argument_counts, renamed

_CHEAP = {"add", "sub", "mul", "neg", "integer_pow", "one_minus_square", "copy"}
_MOST_STEPS = 3


class Origin(NamedTuple):
    """A stack is this result of the `scan` with this body."""

    body: Any
    result: int
    fixed_count: int  # Of the body's arguments.


def origins(scan: JaxprEqn, graph: Graph) -> tuple[Origin | None, ...]:
    """One for each operand, where the last `scan` that gives any has stacked it."""
    makers = (graph.producer(x) for x in scan.invars)
    earlier = max(
        (e for e in makers if e and e.primitive is scan.primitive), key=graph.position, default=None
    )
    if earlier is None or earlier.effects or (counts := argument_counts(earlier)) is None:
        return (None,) * len(scan.invars)
    stacks = {id(y): i for i, y in enumerate(earlier.outvars) if i >= counts[1]}
    body = earlier.params["jaxpr"]
    return tuple(
        Origin(body, stacks[id(x)], counts[0]) if id(x) in stacks else None for x in scan.invars
    )


def recomputed(loop: Loop, sources: Sequence[Origin | None]) -> Loop:
    own = sources[len(loop.fixed) + len(loop.carried) :]
    if (first := next(filter(None, own), None)) is None:
        return loop
    body = _compat.open_jaxpr(first.body)
    earlier = Graph(calls.opened(body.eqns, loop.context), body.outvars, loop.context)
    pairs = ((body.outvars[o.result], x) for o, x in zip(own, loop.sliced, strict=True) if o)
    slices: dict[Var, Var] = {y: x for y, x in pairs if isinstance(y, Var)}
    varying = set(body.invars[first.fixed_count :])
    same = [
        slices.pop(y)
        for y in list(slices)
        if varying.isdisjoint([y, *read_by(earlier.between((), [y]))])
    ]
    names, before, dropped = dict(slices), list[JaxprEqn](), set[Var]()
    for equation in earlier.equations:
        if equation.outvars and (y := equation.outvars[0]) in slices:
            steps = earlier.between([x for x in names if x is not y], [y])
            made = {step.outvars[0] for step in steps}
            is_cheap = len(steps) <= _MOST_STEPS and all(e.primitive.name in _CHEAP for e in steps)
            if is_cheap and all(x in names or x in made for x in read_by(steps)):
                names |= {x: Var(x.aval) for x in made if x not in names}
                before += [renamed(step, names) for step in steps]
                dropped.add(slices[y])
    unused = {x: Var(x.aval) for x in dropped}
    return dataclasses.replace(
        loop,
        equations=[*before, *loop.equations],
        operands=[unused.get(x, x) for x in loop.operands],
        fixed=[*loop.fixed, *same],
        sliced=[unused.get(x, x) for x in loop.sliced if x not in same],
    )
