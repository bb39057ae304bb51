"""What looked like one of jaxact's operators and stayed JAX's, and why."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import summarize

from jaxact import _compat
from jaxact.shapes._core.sizes import Shape

KEEPS_JAX_RULE = (
    "a derivative that is taken inside the wrapped function keeps JAX's rule, unless it is a first "
    "gradient that accelerate recognises. Wrap first, then differentiate: jax.grad(accelerate(f))"
)


class LeftToJax(Exception):
    """Raised by a rule or a check that refuses a swap. `stop` is the operation to blame."""

    def __init__(self, reason: str, stop: JaxprEqn | None = None) -> None:
        super().__init__(reason)
        self.reason, self.stop = reason, stop


@dataclasses.dataclass(frozen=True)
class Left:
    """An operation that `accelerate` left to JAX. `explain` describes the fields."""

    operator: str
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    source: str
    reason: str


class Miss(NamedTuple):
    operator: str
    equation: JaxprEqn  # Its last.
    reason: str
    stop: JaxprEqn | None = None

    def described(self, fallback_source: str) -> Left:
        avals: list[Any] = [x.aval for x in self.equation.invars if hasattr(x.aval, "shape")]
        stopped = "" if self.stop is None else f"stopped at `{name_of(self.stop)}`: "
        return Left(
            self.operator,
            tuple(aval.shape for aval in avals),
            tuple(str(aval.dtype) for aval in avals),
            summarize((self.stop or self.equation).source_info) or fallback_source,
            stopped + self.reason,
        )


def name_of(equation: JaxprEqn) -> str:
    return _compat.call_name(equation) or _compat.kind(equation)


class Misses:
    """Those of one jaxpr, and of the jaxprs in its equations."""

    def __init__(self) -> None:
        self.own: list[Miss] = []
        self.inner: dict[Misses, JaxprEqn] = {}

    def described(self, reason: str | None = None, source: str = "") -> Iterator[Left]:
        """All of them, or those with one reason. `source` is that of the call that holds them."""
        yield from (miss.described(source) for miss in self.own if reason in (None, miss.reason))
        for misses, call in self.inner.items():
            if misses.own or misses.inner:
                yield from misses.described(reason, summarize(call.source_info) or source)
