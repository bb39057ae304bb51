"""Carries the variables that a wrapped submodule of Flax linen updates out of a trace."""

from collections.abc import Iterator
from typing import Any

from jaxact import _compat
from jaxact._accelerate.state.runner import Runner, Thunk


def carrying_state(run: Runner, thunk: Thunk) -> Any:
    if (module := _compat.running_linen_module()) is None or module.scope is None:
        return run(thunk)
    if module.is_initializing():  # Modules then keep their new parameters as attributes too.
        return thunk()
    root = module.scope.root

    def places() -> dict[tuple[int, str], dict[str, Any]]:
        return {(id(holder), key): holder for holder, key in _entries(root.mutable_variables())}

    before = {place: holder[place[1]] for place, holder in places().items()}

    def call() -> Any:
        result = thunk()
        now = ((place, holder[place[1]]) for place, holder in places().items())
        return result, {place: value for place, value in now if value is not before.get(place)}

    result, changes = run(call)
    for place, holder in places().items():
        if place in changes:
            holder[place[1]] = changes[place]
    return result


def _entries(collections: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each variable's dict and key. Scopes share these dicts, so they are changed in place."""
    for holder in collections.values():
        if isinstance(holder, dict):
            yield from ((holder, key) for key, x in holder.items() if not isinstance(x, dict))
            yield from _entries(holder)
