"""The `jit` around each public function's arrangement of primitives."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxact.lowering._core.setting import is_inline

_Result = TypeVar("_Result")


def jitted(*static: str) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """`jax.jit` with these static arguments. Inline it leaves no call, which K-FAC would skip."""

    def decorate(fn: Callable[..., _Result]) -> Callable[..., _Result]:
        call = jax.jit(fn, static_argnames=static)
        inlined = jax.jit(fn, static_argnames=static, inline=True)

        @functools.wraps(fn)
        def run(*args: Any, **kwargs: Any) -> _Result:
            return (inlined if is_inline() else call)(*args, **kwargs)

        return run

    return decorate
