"""Lets a form that is written for channels-last arrays take a convolution in any layout.

What the form cannot read or write as it comes is transposed around it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.dispatch import Candidate, Declines, Formula, Target, accepts_all
from jaxact.lowering._layout import native, portable
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer, Role, images


class Unmoved(NamedTuple):
    """The arrays that a form gets with their channels first, though its `layer` says otherwise."""

    read: bool = False  # Its first operand.
    written: bool = False  # Its result and any residual or, for a kernel's gradient, dy.
    kernel: bool = False


ALL_MOVED = Unmoved()
# Which of them a form can take so, for a role and a layer.
Takes: TypeAlias = Callable[[Role, Layer], Unmoved]


def in_any_layout(role: Role, candidate: Candidate, takes: Takes | None = None) -> Candidate:
    """With `takes`, the candidate's functions get the parameter `unmoved`.

    Its questions are always asked about channels-last shapes.
    """
    move = native.move_if_faster if candidate.native else portable.move_channels
    declines, loses = (
        question if question is accepts_all else partial(_ask, role, takes, question)
        for question in (candidate.declines, candidate.loses)
    )
    run = partial(_run, role, takes, move, candidate.run)
    return candidate._replace(run=run, declines=declines, loses=loses)


def formula_in_any_layout(role: Role, formula: Formula) -> Formula:
    return partial(_run, role, None, portable.move_channels, formula)


def _inner_params(role: Role, takes: Takes | None, layer: Layer) -> dict[str, Any]:
    plain = layer._replace(channels_first=False, outputs_first=False)
    if takes is None:
        return {"layer": plain}
    read, written, kernel = takes(role, plain)
    first = layer.channels_first
    unmoved = Unmoved(read and first, written and first, kernel and layer.outputs_first)
    return {"layer": plain, "unmoved": unmoved}


def _ask(
    role: Role,
    takes: Takes | None,
    question: Declines,
    target: Target,
    *operands: Shaped,
    layer: Layer,
    **params: object,
) -> str | None:
    inner, shapes = _inner_params(role, takes, layer), [x.shape for x in operands]
    for i in (0, 1) if role == "kernel" else images(len(operands)):
        axes = list(shapes[i])
        axes.append(axes.pop(layer.channel_axis))
        shapes[i] = tuple(axes)
    if role != "kernel":
        shapes[1] = inner["layer"].kernel_shape
    moved = map(ShapeDtypeStruct, shapes, (x.dtype for x in operands))
    return question(target, *moved, **inner, **params)


def _run(
    role: Role,
    takes: Takes | None,
    move: Callable[..., Array],
    formula: Formula,
    a: Array,
    b: Array,
    *rest: Array,
    layer: Layer,
    **params: object,
) -> Array | Sequence[Array]:
    inner, rank = _inner_params(role, takes, layer), layer.geometry.rank
    unmoved = inner.get("unmoved", ALL_MOVED)
    moves_kernel = layer.outputs_first and not unmoved.kernel

    def moved(x: Any, is_unmoved: bool, to_last: bool = True) -> Array:
        return x if is_unmoved or not layer.channels_first else move(x, rank=rank, to_last=to_last)

    a = moved(a, unmoved.read)
    if role == "kernel":
        gradient: Any = formula(a, moved(b, unmoved.written), **inner, **params)
        return jnp.moveaxis(gradient, (-1, -2), (0, 1)) if moves_kernel else gradient
    kernel = jnp.moveaxis(b, (0, 1), (-1, -2)) if moves_kernel else b
    vectors, residual = rest[:3], [moved(x, unmoved.written) for x in rest[3:]]
    y = formula(a, kernel, *vectors, *residual, **inner, **params)
    return moved(y, unmoved.written, to_last=False)
