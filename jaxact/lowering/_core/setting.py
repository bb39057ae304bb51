"""The user's choice of implementation."""

import os
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax

from jaxact.shapes._core.arguments import one_of

Implementation: TypeAlias = Literal["auto", "xla", "portable", "decomposed"]
IMPLEMENTATIONS: tuple[Implementation, ...] = get_args(Implementation)


class Setting(NamedTuple):
    implementation: Implementation = "auto"
    # For the tests and the benchmark: a candidate of this name is asked before all others.
    form: str | None = None
    # For the tests, whose arrays are tiny: the general kernels also take the calls they lose.
    ignores_speed: bool = False

    def __str__(self) -> str:
        return f"{self.implementation}:{self.form}" if self.form else self.implementation


_DEFAULT = os.environ.get("JAXACT_IMPLEMENTATION") or "auto"
_context = jax.make_user_context(
    default_value=Setting(one_of("jaxact", "JAXACT_IMPLEMENTATION", _DEFAULT, IMPLEMENTATIONS))
)


def implementation(name: Implementation) -> AbstractContextManager[None]:
    """A context that chooses how operators traced inside it, and their gradients, are computed.

    `"auto"` takes the fastest lowering that supports each call, `"xla"` the platform's tuned
    StableHLO without native kernels, and `"portable"` the plain formula. `"decomposed"` is another
    name for `"xla"`. The setting is thread-local and part of `jit`'s cache key.

    >>> with jaxact.implementation("portable"):
    ...     print(jaxact.explain(jaxact.relu, jnp.ones(3))[0].implementation)
    portable
    """
    return use_setting(Setting(one_of("implementation", "name", name, IMPLEMENTATIONS)))


def use_setting(setting: Setting) -> AbstractContextManager[None]:
    return _context(setting)


def current_setting() -> Setting:
    return _context.value
