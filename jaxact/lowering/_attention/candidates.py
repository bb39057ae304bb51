"""The tuned ways to compute attention. It is a fused operator, so its decomposition comes last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from jaxact.lowering._attention import cudnn, native, portable
from jaxact.lowering._core.dispatch import GPU, Candidate, Declines, Formula, Target
from jaxact.shapes._attention import AttentionOptions
from jaxact.shapes._core.operands import Shaped

# The scores of one block. A CPU holds several arrays of 16 MiB, and a GPU needs 1 GiB to stay busy.
_MOST_SCORES = 2**22
_MOST_SCORES_ON_GPU = 2**28
# The arrays that the forward pass saves.
SAVED = ("wide_y", "top", "total")

Softmax = Callable[[Array], Array]


def decomposition(softmax: Softmax) -> Callable[..., list[Array]]:
    return partial(portable.attention, portable.Form(softmax, _MOST_SCORES, on_gpu=False))


def _large_blocks(softmax: Softmax, *operands: Array, options: AttentionOptions) -> list[Array]:
    form = portable.Form(softmax, _MOST_SCORES_ON_GPU, on_gpu=True)
    return portable.attention(form, *operands, options=options)


def _on_gpu(softmax: Softmax, *operands: Array, options: AttentionOptions) -> Array:
    return _large_blocks(softmax, *operands, options=options)[0]


def _value_of(fn: Callable[..., Array], softmax: Softmax) -> Formula:
    """No gradient on a GPU reads what is saved, so XLA drops that."""

    def value(*operands: Array, save: bool, options: AttentionOptions) -> list[Array]:
        saved = _large_blocks(softmax, *operands, options=options)[1:] if save else []
        return [fn(*operands, options=options), *saved]

    return value


def _of_wanted(
    fn: Callable[..., Array],
    arrays: Sequence[Array],
    wanted: Sequence[int],
    options: AttentionOptions,
) -> tuple[Callable[..., Array], list[Array]]:
    """`fn` as a function of the wanted operands, and those. `arrays` end in the saved ones."""
    operands = dict(enumerate(arrays[: -len(SAVED)]))

    def of_wanted(*moving: Array) -> Array:
        return fn(*(operands | dict(zip(wanted, moving, strict=True))).values(), options=options)

    return of_wanted, [operands[i] for i in wanted]


def _tangent_of(fn: Callable[..., Array]) -> Formula:
    def tangent(*arrays: Array, wanted: Sequence[int], options: AttentionOptions) -> list[Array]:
        of_wanted, point = _of_wanted(fn, arrays[len(wanted) :], wanted, options)
        return [jax.jvp(of_wanted, point, list(arrays[: len(wanted)]))[1]]

    return tangent


def _gradient_of(fn: Callable[..., Array]) -> Formula:
    def gradient(
        dy: Array, *arrays: Array, wanted: Sequence[int], options: AttentionOptions
    ) -> list[Array]:
        of_wanted, point = _of_wanted(fn, arrays, wanted, options)
        return list(jax.vjp(of_wanted, *point)[1](dy))

    return gradient


def _cudnn(otherwise: Callable[..., Array], *operands: Array, options: AttentionOptions) -> Array:
    branches = (partial(fn, *operands, options=options) for fn in (cudnn.attention, otherwise))
    return lax.cond(cudnn.are_finite(operands[:3]), *branches)


def _cudnn_gradient(
    otherwise: Callable[..., Array], dy: Array, *arrays: Array, **params: Any
) -> list[Array]:
    gradients = map(_gradient_of, (cudnn.attention, otherwise))
    branches = (partial(fn, dy, *arrays, **params) for fn in gradients)
    return lax.cond(cudnn.are_finite(arrays[:3]), *branches)


def _about_gradient(question: Declines) -> Declines:
    def ask(target: Target, dy: Shaped, *arrays: Shaped, **params: Any) -> str | None:
        return question(target, *arrays[: -len(SAVED)], **params)

    return ask


def value(softmax: Softmax) -> list[Candidate]:
    large = partial(_on_gpu, softmax)
    fused = _value_of(partial(_cudnn, large), softmax)
    return [
        native.DECODE,
        native.VALUE,
        Candidate("cudnn", fused, ("cuda",), cudnn.declines, cudnn.loses),
        Candidate("large_blocks", _value_of(large, softmax), GPU, composite=True),
    ]


def tangent(softmax: Softmax) -> list[Candidate]:
    return [Candidate("large_blocks", _tangent_of(partial(_on_gpu, softmax)), GPU, composite=True)]


def gradient(softmax: Softmax) -> list[Candidate]:
    large = partial(_on_gpu, softmax)
    fused = partial(_cudnn_gradient, large)
    declines, loses = _about_gradient(cudnn.declines), _about_gradient(cudnn.loses)
    return [
        native.GRADIENT,
        Candidate("cudnn", fused, ("cuda",), declines, loses),
        Candidate("large_blocks", _gradient_of(large), GPU, composite=True),
    ]
