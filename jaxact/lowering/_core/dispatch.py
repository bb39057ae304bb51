"""Chooses among a primitive's candidates. Both the lowering and `explain` ask `choose`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jax import Array

from jaxact.lowering._core.setting import Setting
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_empty

CPU = ("cpu",)
GPU = ("cuda", "rocm")
UNTUNED = (None, "tpu")

# `(*operands, **params)`, which gives the primitive's result or its list of results.
Formula: TypeAlias = Callable[..., Array | Sequence[Array]]
# `(target, *operands, **params)`, which says why a candidate does not take a call, or gives None.
# The operands are only `Shaped`.
Declines: TypeAlias = Callable[..., str | None]


class Target(NamedTuple):
    """What a call is being lowered for."""

    platform: str | None  # None stands for any that has no tuned candidates, such as TPU.
    setting: Setting
    partitioned: bool = False  # XLA will split the call across devices.
    exported: bool = False
    explicit: bool = False  # The operands' types say how.
    examples: int = 1  # Of the `vmap`s that the primitive could not absorb.


def accepts_all(target: Target, *operands: Shaped, **params: object) -> None:
    return None


def first_reason(*questions: Declines) -> Declines:
    """Asks each of them in turn."""

    def answer(target: Target, *operands: Shaped, **params: object) -> str | None:
        reasons = (question(target, *operands, **params) for question in questions)
        return next(filter(None, reasons), None)

    return answer


def of_gradient(question: Declines) -> Declines:
    """Asks a question about a fused operator's one operand, or record of them, of its gradient."""
    return lambda target, dy, x, *saved, **params: question(target, x, **params)


class Candidate(NamedTuple):
    """One way to compute a primitive.

    Attributes:
      name: what `explain` calls this form.
      platforms: those that it is tuned for. A candidate with none is portable: it serves all
        platforms, and only such a one is given empty operands.
      declines: says why it cannot compute a call.
      loses: says why a later candidate is faster at one, from the call's work alone.
      niche: whether it suits few calls, and a more general kernel comes after it.
      native: whether it calls a C++ kernel.
      why_missing: says why this process lacks that kernel, or gives None.
      composite: whether it binds other jaxact primitives, which then make their own choices.
    """

    name: str
    run: Formula
    platforms: tuple[str | None, ...] = ()
    declines: Declines = accepts_all
    loses: Declines = accepts_all
    niche: bool = False
    native: bool = False
    why_missing: Callable[[], str | None] = lambda: None
    composite: bool = False


class PassedOver(NamedTuple):
    candidate: Candidate
    reason: str
    is_missed: bool = False  # It would have taken the call, but its kernel is missing.


class Chosen(NamedTuple):
    candidate: Candidate
    passed_over: list[PassedOver]  # The platform's candidates that were asked before it.

    @property
    def missed(self) -> str | None:
        """Why the kernel that the call wanted is missing, or None."""
        return next((other.reason for other in self.passed_over if other.is_missed), None)


def choose(
    candidates: Sequence[Candidate],
    target: Target,
    operands: Sequence[Shaped],
    params: Mapping[str, object],
) -> Chosen:
    """The first candidate that takes the call. The last in a list is portable, and takes any."""
    passed_over: list[PassedOver] = []
    for candidate in sorted(candidates, key=lambda other: other.name != target.setting.form):
        if candidate.platforms and target.platform not in candidate.platforms:
            continue
        if reason := _reason_against(candidate, target, operands, params):
            passed_over.append(PassedOver(candidate, reason))
        elif reason := candidate.why_missing():
            passed_over.append(PassedOver(candidate, reason, is_missed=True))
        else:
            return Chosen(candidate, passed_over)
    raise NotImplementedError(f"Every candidate declined: {passed_over}")


def _reason_against(
    candidate: Candidate, target: Target, operands: Sequence[Shaped], params: Mapping[str, object]
) -> str | None:
    reason = _ruled_out(candidate, target, operands)
    reason = reason or candidate.declines(target, *operands, **params)
    is_forced = target.setting.ignores_speed and not candidate.niche
    if is_forced or candidate.name == target.setting.form:
        return reason
    return reason or candidate.loses(target, *operands, **params)


def why_only_portable(target: Target, operands: Sequence[Shaped]) -> str | None:
    """Why no tuned candidate may take a call, or None."""
    if target.setting.implementation == "portable":
        return overruled(target)
    return "an operand is empty" if any(is_empty(x.shape) for x in operands) else None


def overruled(target: Target) -> str:
    """The reason of a candidate that the user's setting rules out."""
    return f"the implementation is {target.setting.implementation!r}"


def _ruled_out(candidate: Candidate, target: Target, operands: Sequence[Shaped]) -> str | None:
    if candidate.native and target.setting.implementation != "auto":
        return overruled(target)
    return why_only_portable(target, operands) if candidate.platforms else None
