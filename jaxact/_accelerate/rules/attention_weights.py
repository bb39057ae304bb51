"""The middle of attention: how its weights come from its scores, by a softmax with any sink."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact._accelerate.axes import Label
from jaxact._accelerate.graph import Graph, Way
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found, Pattern, either
from jaxact._accelerate.rules.softmaxes import top_of
from jaxact._accelerate.terms import Step, Term, run_along

# The axes that are reduced. A pattern's is known by its size.
WIDTH, KEYS, _KEYS_AND_SINK = 0, 2, 3


class Middle(NamedTuple):
    scores: Term
    start: int  # The place in the way of the equation that gives the scores.
    after: Sequence[Step]  # Those from the softmax to the weights.
    found: Found  # With the name "sink", if there is one.
    where: Sequence[Term] = ()


def _less_top(x: Array) -> Array:
    return x - top_of(x, None)


def _sink_in_the_sum(x: Array, sink: Array) -> Array:
    top = jnp.maximum(top_of(x, None), sink)
    top = either(lax.stop_gradient(top), top)
    weights = jnp.exp(x - top)
    return weights / (weights.sum() + jnp.exp(sink - top))


_SINK_IN_THE_SUM = Pattern(_sink_in_the_sum, x=(KEYS,))
_LESS_TOP = {size: Pattern(_less_top, x=(size,)) for size in (KEYS, _KEYS_AND_SINK)}


def middle_of(way: Way, weights: Term, graph: Graph) -> Middle | None:
    """`way` leads from the first product to `weights`, which the second one reads."""
    softmax = next((i for i, e in enumerate(way) if i and graph.name(e) == "softmax"), None)
    if softmax is None:
        return _with_sink_in_the_sum(way, weights)
    cut = next((i for i in range(softmax, len(way)) if way[i].primitive is lax.slice_p), None)
    if cut is not None:
        return _with_sink_as_a_column(way, weights, softmax, cut)
    weights, after = _run_after(way[softmax:], weights)
    operation = weights.named()
    assert operation is not None
    scores, *where = operation.operands
    scores, found = _without_top(way, scores, Found.nothing(), KEYS)
    return _middle(way, scores, after, found.reducing(KEYS, operation.reduced), where)


def check_steps(steps: Sequence[Step], kinds: Sequence[str], reason: str) -> None:
    for step in reversed(steps):
        if step.kind not in kinds:
            raise LeftToJax(reason, step.equation)


def _run_after(way: Way, weights: Term) -> tuple[Term, list[Step]]:
    weights, steps = run_along(way, weights)
    check_steps(steps, ("factor", "mask"), "its weights are changed after the softmax")
    return weights, steps


def _place(way: Way, term: Term) -> int | None:
    return next((i for i, equation in enumerate(way) if equation.outvars[0] is term.atom), None)


def _middle(
    way: Way, scores: Term, after: Sequence[Step], found: Found, where: Sequence[Term] = ()
) -> Middle | None:
    start = _place(way, scores)
    return None if start is None else Middle(scores, start, after, found, where)


def _x_on_the_way(way: Way, found: Found) -> tuple[Term, Found]:
    """A pattern's `x`, which is no operand of the swap."""
    uses = found.uses["x"]
    x = next((use for use in uses if _place(way, use) is not None), uses[0])
    return x, found._replace(steps=found.steps | {"x"})


def _without_top(way: Way, scores: Term, found: Found, axis: int) -> tuple[Term, Found]:
    """Some models subtract each row's maximum first, which changes no softmax."""
    shifted = found.like(_LESS_TOP[axis], scores)
    return (scores, found) if shifted is None else _x_on_the_way(way, shifted)


def _with_sink_in_the_sum(way: Way, weights: Term) -> Middle | None:
    names = [equation.primitive.name for equation in way]
    later = range(names.index("exp") if "exp" in names else len(way), len(way))
    if (division := next((i for i in later if names[i] in ("div", "mul")), None)) is None:
        return None
    normalised, steps = run_along(way[division:], weights)
    if any(step.kind == "other" for step in steps):
        return None
    if (found := Found.nothing().like(_SINK_IN_THE_SUM, normalised)) is None:
        return None
    check_steps(steps, ("factor", "mask"), "its weights are changed after the softmax")
    scores, found = _x_on_the_way(way, found)
    return _middle(way, scores, steps, found)


def _with_sink_as_a_column(way: Way, weights: Term, softmax: int, cut: int) -> Middle | None:
    """The sink is joined to the scores, and its weight is cut off after the softmax."""
    refusal = LeftToJax("its weights are sliced, and not only to drop a sink's", way[cut])
    sliced, after = _run_after(way[cut:], weights)
    if (dropped := _dropped_entry(way[cut])) is None:
        raise refusal
    axis, is_first = dropped
    keys, longer = sliced.labels[axis], Label(sliced.labels[axis].size + 1)
    whole, between = run_along(way[softmax:cut], sliced.operand(0, axis, longer))
    if between or (operation := whole.named()) is None or len(operation.operands) > 1:
        raise refusal
    joined, found = _without_top(way, operation.operands[0], Found.nothing(), _KEYS_AND_SINK)
    joined = joined.origin()
    if (join := joined.equation) is None or join.primitive is not lax.concatenate_p:
        raise refusal
    axis, sizes = join.params["dimension"], [x.shape for x in _compat.operand_avals(join)]
    if [shape[axis] for shape in sizes] != ([1, keys.size] if is_first else [keys.size, 1]):
        raise refusal
    found = found.adding({"sink": joined.operand(int(not is_first), axis, Label(1))})
    for labels in (longer,), operation.reduced, (joined.labels[axis],):
        found = found.reducing(_KEYS_AND_SINK, labels)
    scores = joined.operand(int(is_first), axis, keys)
    return _middle(way, scores, after, found.reducing(KEYS, (keys,)))


def _dropped_entry(cut: JaxprEqn) -> tuple[int, bool] | None:
    """The axis along which a slice drops just one entry, and whether that is the first."""
    shape, starts = _compat.operand_avals(cut)[0].shape, cut.params["start_indices"]
    result = [stop - start for start, stop in zip(starts, cut.params["limit_indices"], strict=True)]
    axes = [axis for axis, size in enumerate(shape) if size != result[axis]]
    is_strided = any(stride != 1 for stride in cut.params["strides"] or ())
    if len(axes) != 1 or shape[axes[0]] != result[axes[0]] + 1 or is_strided:
        return None
    return axes[0], starts[axes[0]] == 1
