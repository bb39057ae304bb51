"""What the libraries' adapters share."""

from collections.abc import Callable
from typing import Any, TypeAlias

Thunk: TypeAlias = Callable[[], Any]
# Traces a function without arguments, evaluates the trace, and gives the function's result.
Runner: TypeAlias = Callable[[Thunk], Any]


class Untraceable(Exception):
    """Stops a trace before it leaves a tracer in a library's state, and says what to wrap."""
