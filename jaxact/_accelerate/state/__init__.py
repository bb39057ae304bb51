"""Keeps `accelerate`'s tracers out of the state that libraries hold beside a function's results."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from jaxact._accelerate.context import current_report
from jaxact._accelerate.misses import Left
from jaxact._accelerate.state import haiku, keras, linen, nnx, numpyro
from jaxact._accelerate.state.runner import Runner, Untraceable


def carrying(
    run: Runner,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """`fn(*args, **kwargs)`, through `run` if its changes of state can leave a trace."""
    for library in (linen, keras, haiku, numpyro):
        run = partial(library.carrying_state, run)
    try:
        return nnx.carrying_state(run, fn, args, kwargs)
    except Untraceable as error:
        reason = str(error)
    if (report := current_report()) is not None:
        report.add([Left(getattr(fn, "__name__", type(fn).__name__), (), (), "", reason)])
    warnings.warn(f"accelerate: the function runs without any swaps. {reason}", stacklevel=4)
    return fn(*args, **kwargs)
