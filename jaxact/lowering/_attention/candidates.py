"""The tuned ways to compute attention. It is a fused operator, so its decomposition comes last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
from jax import Array, lax

from jaxact.lowering._attention import cudnn, native, portable
from jaxact.lowering._attention.portable import Form, Parts
from jaxact.lowering._core.dispatch import GPU, Candidate, Formula, of_gradient
from jaxact.shapes._attention import SAVED, AttentionOptions, Operands

# The scores of one block. A CPU holds several arrays of 16 MiB, and a GPU needs 1 GiB to stay busy.
_MOST_SCORES = 2**22
_MOST_SCORES_ON_GPU = 2**28

# `(operands, *, options) -> y`
_Attention: TypeAlias = Callable[..., Array]


def decomposition(parts: Parts) -> Callable[..., list[Array]]:
    return partial(portable.attention, Form(parts, _MOST_SCORES, on_gpu=False))


def _large_blocks(parts: Parts, x: Operands[Array], *, options: AttentionOptions) -> list[Array]:
    return portable.attention(Form(parts, _MOST_SCORES_ON_GPU, on_gpu=True), x, options=options)


def _on_gpu(parts: Parts, x: Operands[Array], *, options: AttentionOptions) -> Array:
    return _large_blocks(parts, x, options=options)[0]


def _value_of(fn: _Attention, parts: Parts) -> Formula:
    """No gradient on a GPU reads what is saved, so XLA drops that."""

    def value(x: Operands[Array], *, save: int, options: AttentionOptions) -> list[Array]:
        saved = _large_blocks(parts, x, options=options)[1 : 1 + save] if save else []
        return [fn(x, options=options), *saved]

    return value


def _of_wanted(
    fn: _Attention, x: Operands[Array], wanted: Sequence[str], options: AttentionOptions
) -> tuple[Callable[..., Array], list[Array]]:
    """`fn` as a function of the wanted operands, and those."""

    def of_wanted(*moving: Array) -> Array:
        return fn(x._replace(**dict(zip(wanted, moving, strict=True))), options=options)

    return of_wanted, [getattr(x, name) for name in wanted]


def _tangent_of(fn: _Attention) -> Formula:
    def tangent(*arguments: Any, wanted: Sequence[str], options: AttentionOptions) -> list[Array]:
        *tangents, x = arguments[: -len(SAVED)]
        return [jax.jvp(*_of_wanted(fn, x, wanted, options), tangents)[1]]

    return tangent


def _gradient_of(fn: _Attention) -> Formula:
    def gradient(
        dy: Array, x: Operands[Array], *_: Array, wanted: Sequence[str], options: AttentionOptions
    ) -> list[Array]:
        of_wanted, point = _of_wanted(fn, x, wanted, options)
        return list(jax.vjp(of_wanted, *point)[1](dy))

    return gradient


def _cudnn(otherwise: _Attention, x: Operands[Array], *, options: AttentionOptions) -> Array:
    branches = (partial(fn, x, options=options) for fn in (cudnn.attention, otherwise))
    return lax.cond(cudnn.are_finite(x), *branches)


def _cudnn_gradient(
    otherwise: _Attention, dy: Array, x: Operands[Array], *_: Array, **params: Any
) -> list[Array]:
    gradients = map(_gradient_of, (cudnn.attention, otherwise))
    branches = (partial(fn, dy, x, **params) for fn in gradients)
    return lax.cond(cudnn.are_finite(x), *branches)


def value(parts: Parts) -> list[Candidate]:
    large = partial(_on_gpu, parts)
    fused = _value_of(partial(_cudnn, large), parts)
    return [
        native.DECODE,
        native.VALUE,
        Candidate("cudnn", fused, ("cuda",), cudnn.declines, cudnn.loses),
        Candidate("large_blocks", _value_of(large, parts), GPU, composite=True),
    ]


def tangent(parts: Parts) -> list[Candidate]:
    return [Candidate("large_blocks", _tangent_of(partial(_on_gpu, parts)), GPU, composite=True)]


def gradient(parts: Parts) -> list[Candidate]:
    large = partial(_on_gpu, parts)
    fused = partial(_cudnn_gradient, large)
    declines, loses = of_gradient(cudnn.declines), of_gradient(cudnn.loses)
    return [
        native.GRADIENT,
        Candidate("cudnn", fused, ("cuda",), declines, loses),
        Candidate("large_blocks", _gradient_of(large), GPU, composite=True),
    ]
