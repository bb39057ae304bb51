"""Keeps tracers from NumPyro's handlers, which would record them at each site of a model."""

import sys
from typing import Any

from jaxact import _compat
from jaxact._accelerate.state.runner import Runner, Thunk, Untraceable


def carrying_state(run: Runner, thunk: Thunk) -> Any:
    if not _compat.is_under_numpyro_handler():
        return run(thunk)
    guard = sys.modules["numpyro.primitives"].Messenger()
    guard.process_message = _refuse
    with guard:
        return run(thunk)


def _refuse(message: dict[str, Any]) -> None:
    raise Untraceable(
        f"It is a NumPyro model, whose site {message.get('name')!r} the handlers around it must "
        "see. Wrap the network that the model calls instead, as in "
        "`mean = accelerate(network)(weights, x)`, or wrap the `potential_fn`."
    )
