"""The one warning that a call wanted a kernel, and that there are none."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_is_quiet = ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For a program that is lowered only to be looked at. The warning waits for a real call."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def warn(reason: str) -> None:
    if not _is_quiet.get():
        _warn_once(reason)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jaxact runs more slowly than it could, because {reason}. Set "
        "JAXACT_IMPLEMENTATION=xla to accept that without this warning.",
        RuntimeWarning,
        stacklevel=1,  # The callers are JAX's lowering rules.
    )
