"""The user's choice of implementation."""

import os
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
from jax.extend.core import JaxprEqn

from jaxact import _compat
from jaxact.shapes._core.arguments import one_of

Implementation: TypeAlias = Literal["auto", "xla", "portable", "inline"]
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

    The setting is thread-local and part of `jit`'s cache key. It also holds for what `accelerate`
    swaps, whether the block is around the wrapped function or inside it.

    Args:
      name: `"auto"` takes the fastest lowering that supports each call. `"xla"` takes the
        platform's tuned StableHLO without native kernels, and `"portable"` the plain formula.
        Under `"inline"` every operator traces to JAX's own operations and derivative rules,
        without jaxact's error bounds, and `accelerate` changes nothing. That is for tools that
        read programs, such as FLOP counts, `jet`, K-FAC, Quax and ONNX export.

    Returns:
      A context manager.

    Raises:
      ValueError: if the name is unknown.

    Examples:
      >>> with jaxact.implementation("portable"):
      ...     print(jaxact.explain(jaxact.relu, jnp.ones(3))[0].implementation)
      portable
    """
    return _Block(one_of("implementation", "name", name, IMPLEMENTATIONS))


# Equations record their named scopes, so `accelerate` can tell which block each was traced in.
_SCOPES: dict[str, Implementation] = {f"jaxact:{name}": name for name in IMPLEMENTATIONS}


class _Block(AbstractContextManager[None]):
    def __init__(self, name: Implementation) -> None:
        self._name, self._entered = name, list[ExitStack]()

    def __enter__(self) -> None:
        self._entered.append(stack := ExitStack())
        stack.enter_context(use_setting(Setting(self._name)))
        stack.enter_context(jax.named_scope(f"jaxact:{self._name}"))

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()


def chosen_at(equation: JaxprEqn) -> Implementation | None:
    """That of the innermost `implementation` block around an equation, within its jaxpr."""
    return next(filter(None, map(_SCOPES.get, reversed(_compat.scopes(equation)))), None)


# The name of the primitive whose candidate is being traced.
lowered_primitive = ContextVar("lowered_primitive", default="jaxact_kernel")


def use_setting(setting: Setting) -> AbstractContextManager[None]:
    return _context(setting)


def is_inline() -> bool:
    return current_setting().implementation == "inline"


def current_setting() -> Setting:
    return _context.value
