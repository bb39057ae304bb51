"""Fuses a product or a norm with what follows: a bias, a fixed norm, a residual, an activation."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxact._accelerate.axes import Labels, size_of
from jaxact._accelerate.graph import Graph, Way, shape_of, size
from jaxact._accelerate.matches import Match, Read, Swap, is_plain
from jaxact._accelerate.patterns import Found
from jaxact._accelerate.terms import Step, Term, run_along
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._linear.programs import Vectors


class Tail(NamedTuple):
    """What follows a product, and is to be done with it."""

    vectors: Vectors = Vectors()
    activation: Following | None = None


NO_TAIL = Tail()


def _run_of(way: Way, graph: Graph) -> tuple[Match, Labels, list[Step], Following | None] | None:
    """The match of what follows the way's start, that one's labels, its steps, and any activation.

    The operands of the match are those of the steps.
    """
    y = x = Term.of_result(graph, way[-1])
    last, activation = graph.named.get(y.atom), None
    if last is not None and last.activation is not None and (operation := y.named()) is not None:
        (x,), activation = operation.operands, last.activation
        ends = [i + 1 for i, equation in enumerate(way) if equation.outvars[0] is x.atom]
        if not ends or graph.context.objection("activation", *way[ends[0] :]):
            return None
        way = way[: ends[0]]
    start, steps = run_along(way, x)
    if size(y.atom) != size(start.atom) or {step.kind for step in steps} - {"shift", "factor"}:
        return None
    terms = {str(i): step.term for i, step in enumerate(steps) if step.term is not None}
    found = Found.nothing().adding(terms).adding({"start": start}, is_step=True)
    return Match(found, y), start.labels, steps, activation


def after_norm(way: Way, graph: Graph) -> Swap | None:
    norm, y = graph.named[way[0].outvars[0]], way[-1].outvars[0]
    if not norm.takes_activation or y not in graph.named or y.aval != norm.results[0].aval:
        return None
    if (run := _run_of(way, graph)) is None:
        return None
    match, labels, steps, activation = run
    if steps or activation is None or match.atoms(labels) != match.result:
        return None
    return Swap(norm.operands, [y, *norm.results[1:]], partial(norm.run, activation=activation))


def after_product(way: Way, graph: Graph) -> Swap | None:
    """`activation((product + bias) * scale + shift + residual)`, where each part may be missing."""
    product, y = graph.named.get(way[0].outvars[0]), way[-1].outvars[0]
    if product is None or product.channels is None or not is_plain(y, *way[0].outvars):
        return None
    # A backward pass would take the sum apart again.
    takes_residual = product.takes_residual and graph.context.at(way[0]).order == 0
    # Most ways lead through a residual sum.
    if y not in graph.named and not all(map(_is_by_a_vector, way[1 : len(way) - takes_residual])):
        return None
    if (run := _run_of(way, graph)) is None:
        return None
    match, labels, steps, activation = run
    operands, residual = list(match.operands.values()), None
    ends_in_a_sum = bool(steps) and (steps[-1].kind, steps[-1].weight) == ("shift", 1)
    if takes_residual and ends_in_a_sum and {*operands[-1].atoms} == {*match.atoms(labels)}:
        steps, (*operands, residual) = steps[:-1], operands
    channels = match.atoms(tuple(labels[axis] for axis in product.channels))
    is_in_order = re.fullmatch("(shift)*(factor)*(shift)*", "".join(step.kind for step in steps))
    if not is_in_order or not all(set(x.atoms) <= set(channels) for x in operands):
        return None

    def tail(read: Read) -> Tail:
        found = _folded(steps, [x.spanning(read, [channels], np.float32) for x in operands])
        if residual is not None:
            found.setdefault("scale", jnp.ones(size_of(channels), np.float32))
            found["residual"] = residual.spanning(
                read, [match.atoms((axis,)) for axis in labels], np.float32
            )
        if "scale" in found:
            zeros = jnp.full_like(found["scale"], -0.0)  # Unlike 0, adding -0 changes no value.
            found = {"bias": zeros, "shift": zeros, **found}
        return Tail(Vectors(**found), activation)

    def compute(read: Read) -> Sequence[Array]:
        return product.run(read, tail=tail(read))

    swap = match.swap(compute, match.atoms(labels), also_reads=product.operands)
    plain, is_unmoved = product.convolution, match.result == match.atoms(labels)
    if plain is not None and is_unmoved and shape_of(y) == shape_of(plain.y):
        added = [x.source for x in match.operands.values() if x.constant is None]
        with_tail = plain._replace(
            others=[*plain.others, *added],
            y=y,
            call=lambda read: plain.call(read, tail(read)),
            has_residual=residual is not None,
        )
        swap = swap._replace(convolution=with_tail)
    if (images := product.images) is not None and residual is not None:
        images = images._replace(read=[*images.read, residual.source])
    return swap._replace(shares=product.shares, images=images)


def _is_by_a_vector(equation: JaxprEqn) -> bool:
    return sum(size(atom) == size(equation.outvars[0]) for atom in equation.invars) < 2


def _folded(steps: Sequence[Step], vectors: Sequence[Array]) -> dict[str, Array]:
    """The steps as one bias, scale and shift, by their names."""
    found: dict[str, Array] = {}
    for step, vector in zip(steps, vectors, strict=True):
        if step.kind == "factor":
            factor = vector if step.weight == 1 else 1 / vector
            found["scale"] = found["scale"] * factor if "scale" in found else factor
        else:
            name = "shift" if "scale" in found else "bias"
            term = vector if step.weight == 1 else -vector
            found[name] = found[name] + term if name in found else term
    return found
