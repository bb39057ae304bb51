"""What the caller and the platform allow to be swapped, and whether `explain` is asking."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, find_top_trace, primitives

from jaxact import _compat
from jaxact._accelerate.misses import Left
from jaxact.lowering._core import dispatch
from jaxact.lowering._core.setting import chosen_at
from jaxact.shapes._core.arguments import one_of
from jaxact.shapes._core.sizes import is_static, known_less

Family: TypeAlias = Literal[
    "activation",
    "softmax",
    "loss",
    "attention",
    "dense",
    "conv",
    "pool",
    "norm",
    "sparse",
    "loop",
    "random",
]
FAMILIES: tuple[Family, ...] = get_args(Family)
_OTHER_NAMES: dict[str, Family] = {
    "activations": "activation",
    "losses": "loss",
    "convolution": "conv",
    "pooling": "pool",
    "normalisation": "norm",
    "normalization": "norm",
}

# An equation's source is then the caller's code, and never that of `accelerate`.
source_info_util.register_exclusion(str(Path(__file__).parent))


@dataclasses.dataclass(eq=False)
class Report:
    """Collects what is left to JAX in one call of `explain`."""

    platform: str
    left: list[Left] = dataclasses.field(default_factory=list)

    def add(self, more: Iterable[Left]) -> None:
        """Nested calls of `accelerate` give their own reasons for an operation. The first stays."""
        unique: dict[Left, Left] = {}
        for left in (*self.left, *more):
            unique.setdefault(dataclasses.replace(left, reason=""), left)
        self.left = list(unique.values())


# A report is part of `jit`'s cache key, so `explain` traces even a cached function again.
_report = jax.make_user_context(default_value=None)


def reporting_to(report: Report) -> AbstractContextManager[None]:
    return _report(report)


def current_report() -> Report | None:
    return _report.value


def default_platform() -> str:
    default = jax.default_device.value or jax.default_backend()
    return default if isinstance(default, str) else default.platform


class Refusal(NamedTuple):
    family: Family
    reason: str
    # Whether it holds for a swap of some equations, if not for all of the family.
    covers: Callable[[Sequence[JaxprEqn]], bool] | None = None


class Choice(NamedTuple):
    """The arguments of `accelerate`."""

    refusals: tuple[Refusal, ...]  # The families that they rule out.
    has_only: bool


def read_choice(only: str | Iterable[str] | None, skip: str | Iterable[str] | None) -> Choice:
    wanted = FAMILIES if only is None else _read_families("only", only)
    skipped = [] if skip is None else _read_families("skip", skip)
    refusals = tuple(
        Refusal(family, f"{'skip= names' if family in skipped else 'only= omits'} {family!r}")
        for family in FAMILIES
        if family in skipped or family not in wanted
    )
    return Choice(refusals, has_only=only is not None)


_ONLY_ON_CPU: tuple[Family, ...] = ("sparse", "loop", "random")
# Their error bounds cost further passes over memory, which `make gpu-estimate` counts.
SLOWER_ON_GPU: tuple[Family, ...] = ("softmax", "norm")
# No card has shown these to win, and there is no estimate for them.
UNTIMED_ON_GPU: tuple[Family, ...] = ("attention", "loss")


def _has_overlapping_sums(equations: Sequence[JaxprEqn]) -> bool:
    """Whether they hold an average pool whose windows overlap, or its gradient."""
    for equation in equations:
        steps = [step.primitive for body in _compat.inner_jaxprs(equation) for step in body.eqns]
        is_general = equation.primitive is primitives.reduce_window_p and steps == [lax.add_p]
        if is_general or equation.primitive is primitives.reduce_window_sum_p:
            strides = equation.params["window_strides"]
            if equations[0].primitive is primitives.pad_p:  # A gradient has gaps for strides.
                strides = [gap + 1 for *_, gap in equations[0].params["padding_config"]]
            result: Any = equation.outvars[0].aval
            axes = zip(equation.params["window_dimensions"], strides, result.shape, strict=True)
            return any(known_less(stride, taps) and count != 1 for taps, stride, count in axes)
    return False


def _is_table(equations: Sequence[JaxprEqn]) -> bool:
    return any(equation.primitive in (lax.sin_p, lax.cos_p) for equation in equations)


def _gpu_refusals() -> list[Refusal]:
    unless = "so it is swapped only if only= lists its family"
    slower = f"on a GPU jaxact's is slower, {unless}"
    untimed = f"on a GPU jaxact's is not known to be faster, {unless}"
    return [
        *(Refusal(family, slower) for family in SLOWER_ON_GPU),
        *(Refusal(family, untimed) for family in UNTIMED_ON_GPU),
        Refusal("pool", f"its windows overlap, and {untimed}", _has_overlapping_sums),
    ]


def _platform_refusals(platform: str, choice: Choice) -> list[Refusal]:
    if platform in dispatch.CPU:
        return []
    needless = "JAX's is slow only on a CPU"
    always = [Refusal(family, needless) for family in _ONLY_ON_CPU]
    always.append(Refusal("activation", needless, _is_table))
    if platform in ("gpu", *dispatch.GPU):
        return always if choice.has_only else [*always, *_gpu_refusals()]
    reason = f"jaxact has no form that is tuned for {platform}"
    return [*always, Refusal("conv", reason), Refusal("pool", reason)]


_SCOPES = {
    f"jaxact:skip:{name}": Refusal(name, f"an inner accelerate skips {name!r}") for name in FAMILIES
}


@contextlib.contextmanager
def recording(refusals: Iterable[Refusal]) -> Iterator[None]:
    """Marks the equations that are traced in it, so that an outer `accelerate` leaves them too."""
    with contextlib.ExitStack() as stack:
        for refusal in refusals:
            stack.enter_context(jax.named_scope(f"jaxact:skip:{refusal.family}"))
        yield


def _recorded(equation: JaxprEqn) -> list[Refusal]:
    return [_SCOPES[scope] for scope in _compat.scopes(equation) if scope in _SCOPES]


def _read_families(argument: str, given: str | Iterable[str]) -> Sequence[str]:
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [
        _OTHER_NAMES.get(str(name).lower()) or one_of("accelerate", argument, name, FAMILIES)
        for name in names
    ]


class Context(NamedTuple):
    """The call of `accelerate`, and the derivatives that one of its jaxprs is a part of."""

    refusals: tuple[Refusal, ...] = ()
    order: int = 0  # How often the jaxpr has been differentiated inside the wrapped function.
    is_backward: bool = False  # Whether it belongs to a backward pass.
    # Gives a stand-in for a call whose rule closes over values of the function, if any rule does.
    serve_closure: Callable[[JaxprEqn], JaxprEqn | None] | None = None
    examples: int = 1  # Of the `vmap`s that are known to be around the call.

    @classmethod
    def current(cls, choice: Choice) -> "Context":
        report = current_report()
        platform = default_platform() if report is None else report.platform
        examples = math.prod(filter(is_static, _compat.mapped_sizes(find_top_trace(()))))
        return cls((*choice.refusals, *_platform_refusals(platform, choice)), examples=examples)

    def at(self, equation: JaxprEqn) -> "Context":
        """That of an equation, and of the jaxprs in it."""
        inner, transformations = (
            self.refusing(_recorded(equation)),
            _compat.transformations(equation),
        )
        if "transpose" in transformations:  # It repeats the forward pass's, so they cannot count.
            return inner._replace(order=max(self.order, 1), is_backward=True)
        return inner._replace(order=self.order + transformations.count("jvp"))

    def refusing(self, more: Sequence[Refusal]) -> "Context":
        return (
            self._replace(refusals=tuple(dict.fromkeys((*self.refusals, *more)))) if more else self
        )

    def objection(self, family: Family | None, *equations: JaxprEqn) -> str | None:
        """Why the user or the platform rules out a swap of these equations, or None."""
        implementations = set(map(chosen_at, equations))
        if "inline" in implementations:
            return "the implementation is 'inline'"
        refusals = (*self.refusals, *(one for each in equations for one in _recorded(each)))
        for refused, reason, covers in refusals:
            if refused == family and (covers is None or covers(equations)):
                return reason
        return "it spans several `implementation` blocks" if len(implementations) > 1 else None
