"""Carries Haiku's new parameters, its state and its random keys out of a trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jaxact import _compat
from jaxact._accelerate.state.runner import Runner, Thunk


def carrying_state(run: Runner, thunk: Thunk) -> Any:
    if not _compat.is_in_haiku_transform():
        return run(thunk)

    def accelerate(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda **state: run(partial(fn, **state))

    return _compat.with_haiku_state(accelerate)(thunk)()
