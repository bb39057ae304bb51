"""Softmax, log-softmax and logsumexp, and the cross-entropies that are made of them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact import _compat
from jaxact._accelerate import calls
from jaxact._accelerate.axes import Labels, size_of
from jaxact._accelerate.graph import Graph, Way, is_float, size
from jaxact._accelerate.matches import FEW_VALUES, Match, Read, Swap, check_spanning, joined
from jaxact._accelerate.misses import LeftToJax
from jaxact._accelerate.patterns import Found, Pattern, either, named
from jaxact._accelerate.terms import Term
from jaxact.lowering._softmax.losses import names_a_class
from jaxact.primitives._softmax import functions, loss_functions
from jaxact.shapes._core.dtypes import accumulator_type
from jaxact.shapes._core.sizes import known_less

_CLASSES = 3
_ROW, _INDEX = (_CLASSES,), jax.ShapeDtypeStruct((), np.int32)
_pattern = partial(
    Pattern, x=_ROW, labels=_ROW, where=jax.ShapeDtypeStruct(_ROW, bool), label=_INDEX, count=_INDEX
)


def top_of(x: Array, where: Array | None) -> Array:
    """The maximum, as `jax.nn` takes it and as people do."""
    top = _masked(x, where, -np.inf).max()
    top = either(jnp.maximum(-np.inf, top), top)
    top = either(lax.select(jnp.isfinite(top), top, jnp.zeros_like(top)), top)
    return either(lax.stop_gradient(top), top)


def _with_and_without_mask(formula: Callable[[Array, Array | None], Array]) -> Pattern:
    return _pattern(lambda x, where: either(formula(x, where), formula(x, None)))


def _masked(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else jnp.where(where, x, fill)


@_with_and_without_mask
def _softmax(x: Array, where: Array | None) -> Array:
    weights = jnp.exp(_masked(x, where, -np.inf) - top_of(x, where))
    return _masked(weights / _masked(weights, where, 0).sum(), where, 0)


@_with_and_without_mask
def _log_softmax(x: Array, where: Array | None) -> Array:
    shifted = _masked(x, where, -np.inf) - top_of(x, where)
    return _masked(shifted - jnp.log(_masked(jnp.exp(shifted), where, 0).sum()), where, -np.inf)


@_with_and_without_mask
def _logsumexp(x: Array, where: Array | None) -> Array:
    x = _masked(x, where, 0)
    total = _masked(jnp.exp(x - top_of(x, where)), where, 0).sum()
    return jnp.log(either(jnp.abs(total), total)) + top_of(x, where)


_NORMALISED = _pattern(lambda x: jnp.exp(x) / jnp.exp(x).sum())


def softmax(way: Way, graph: Graph) -> Swap | None:
    found, y = _found(_softmax, way, graph)
    if not found.uses and Found.nothing().like(_NORMALISED, y):
        raise LeftToJax("it does not subtract the maximum of its row", way[0])
    return _along_axes(functions.softmax, found, y)


def log_softmax(way: Way, graph: Graph) -> Swap | None:
    found, y = _found(_log_softmax, way, graph)
    swap = _along_axes(functions.log_softmax, found, y)
    if swap and y.atom.aval.dtype == np.float64 and known_less(FEW_VALUES, size(y.atom)):
        return swap._replace(keeps_value="in float64, jaxact's value takes more time and memory")
    return swap


def logsumexp(way: Way, graph: Graph) -> Swap | None:
    found, y = _found(_logsumexp, way, graph)
    if way[0].primitive is lax.log_p:
        total = graph.source(way[0].invars[0], "reduce_sum", 1)
        is_alike = total is not None and graph.source(total.invars[0], "exp", 2) is not None
    else:
        is_alike = _compat.call_name(way[0]) == "_logsumexp_impl"
    if is_alike and not found.uses:
        raise LeftToJax("it is not the logarithm of a plain sum of exp(x - max(x))", found.stop)
    ours = partial(loss_functions.checked_logsumexp, keepdims=False, like_jax=True)
    return _along_axes(lambda x, axes, where: ours(x, where, axes), found, y, reduces=True)


def _found(pattern: Pattern, way: Way, graph: Graph) -> tuple[Found, Term]:
    """What is in the places of the pattern's arguments, if anything, and the result."""
    call, nothing = way[0], Found.nothing()
    # JAX's own may have a derivative rule, and so be a call. Any other rule is for its author.
    if _compat.is_softmax_or_logsumexp(call) and (body := _compat.call_body(call)) is not None:
        inside = calls.opened(calls.equations_of(call, body, {}), graph.context)
        graph = graph.with_inside(call, inside)
    y = Term.of_result(graph, way[-1])
    return nothing.like(pattern, y) or nothing, y


def _in_order(match: Match) -> Labels:
    """All atoms, first those of x as it lies in memory."""
    atoms = [*match.operands["x"].atoms, *match.result, *match.reduced[_CLASSES]]
    return tuple(dict.fromkeys(atoms))


def _along_axes(
    fn: Callable[..., Array], found: Found, y: Term, *, reduces: bool = False
) -> Swap | None:
    if not found.uses or (match := Match(found, y)).is_needless_cast("x"):
        return None
    order, classes = _in_order(match), match.reduced[_CLASSES]
    axes, x, mask = [(atom,) for atom in order], match.operands["x"], match.operands.get("where")
    along = tuple(i - len(order) for i, atom in enumerate(order) if atom in classes)
    check_spanning(x.atoms, axes)
    if not reduces and not set(classes) <= set(match.result):
        raise LeftToJax("its sums are not along an axis of its result")

    def run(read: Read) -> Array:
        where = None if mask is None else mask.within(read, axes)
        return fn(x.spanning(read, axes, match.widest_type("x")), along, where=where)

    return match.swap(run, tuple(atom for atom in order if not reduces or atom not in classes))


def _pick(row: Array, label: Array, count: Array) -> Array:
    index = either(lax.select(label < 0, label + count, label), label)
    return row.at[index].get(mode="fill", wrap_negative_indices=False)


@_pattern
def _picked_logit(x: Array, label: Array, count: Array) -> Array:
    return named("logsumexp", (), x) - _pick(x, label, count)


@_pattern
def _picked_log_probability(x: Array, label: Array, count: Array) -> Array:
    return _pick(named("log_softmax", _ROW, x), label, count)


@_pattern
def _weighted_log_probabilities(x: Array, labels: Array, where: Array) -> Array:
    masked = _masked(labels * named("log_softmax", _ROW, x, where), where, 0)
    return either(labels * named("log_softmax", _ROW, x), masked).sum()


def picked_logit(way: Way, graph: Graph) -> Swap | None:
    if not any(graph.source(atom, "gather", 0) for atom in way[-1].invars):
        return None
    return _loss(_picked_logit, way, graph, lambda loss, *_: loss)


def picked_log_probability(way: Way, graph: Graph) -> Swap:
    def finish(loss: Array, labels: Array, x: Array, axis: int) -> Array:
        # Both spellings give NaN for a label that is out of range, but this one has no gradient.
        return -jnp.where(names_a_class(labels, x, axis), loss, np.nan)

    return _loss(_picked_log_probability, way, graph, finish)


def weighted_log_probabilities(way: Way, graph: Graph) -> Swap | None:
    if all(equation.primitive is not lax.mul_p for equation in way):
        return None
    return _loss(_weighted_log_probabilities, way, graph, lambda loss, *_: -loss)


def _loss(pattern: Pattern, way: Way, graph: Graph, finish: Callable[..., Array]) -> Swap:
    nothing, y = Found.nothing(), Term.of_result(graph, way[-1])
    if (found := nothing.like(pattern, y)) is None:
        raise LeftToJax("its labels are not applied as Optax applies them", nothing.stop)
    match = Match(found, y)
    operands, order = match.operands, _in_order(match)
    classes = tuple(atom for atom in order if atom in match.reduced[_CLASSES])
    if "count" in operands and operands["count"].constant != size_of(classes):
        raise LeftToJax("negative labels do not count from the last class")
    rows = [(atom,) for atom in order if atom not in classes]
    axis = order.index(classes[0]) if classes else len(rows)
    axes = [*rows[:axis], classes, *rows[axis:]]
    for name in operands.keys() & {"x", "labels"}:
        check_spanning(operands[name].atoms, axes)
    # Half-precision logits go in as they are, even if the program widens them first.
    dtype = operands["x"].source_type
    if accumulator_type(dtype).itemsize < match.dtype.itemsize:
        dtype = match.dtype

    def run(read: Read) -> Array:
        if (label := operands.get("label")) is not None:
            labels = label.spanning(read, rows, label.dtype)
            if "count" in operands:
                labels = jnp.where(labels < 0, labels + size_of(classes), labels)
        else:
            labels = operands["labels"].spanning(read, axes, operands["labels"].source_type)
            labels = labels if is_float(operands["labels"].source) else labels.astype(match.dtype)
        where = operands["where"].within(read, axes) if "where" in operands else None
        x = operands["x"].spanning(read, axes, dtype)
        loss = loss_functions.cross_entropy(x, labels, axis=axis, where=where)
        return finish(loss, labels, x, axis)

    return match.swap(run, joined(rows))
