"""Keeps XLA's CPU compiler from turning a long elementwise formula into slow code."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import CPU, Candidate, Target
from jaxact.shapes._core.operands import Shaped


def one_loop(formula: Callable[..., Array]) -> Candidate:
    """The candidate for a formula whose result has its first operand's shape and type."""

    def run(first: Array, *rest: Array, **options: object) -> Array:
        return fenced(formula(*map(widen, (first, *rest)), **options)).astype(first.dtype)

    return Candidate("one_loop", run, CPU)


def jax_formula(formula: Callable[[Array], Array]) -> Candidate:
    """JAX's own value, for a call with `like_jax="still"`. It fuses with its neighbours."""

    def declines(target: Target, x: Shaped, like_jax: str | None = None) -> str | None:
        is_asked_for = like_jax == "still" and x.dtype.itemsize >= 4
        return None if is_asked_for else "it is for a value that may be as far off as JAX's"

    return Candidate("jax_formula", lambda x, **_: formula(x), CPU, declines)


def fenced(y: Array) -> Array:
    """y, computed by one vectorised loop whatever reads it. LLVM removes both operations.

    XLA takes a polynomial for cheap, and so recomputes it for every reader and every broadcast
    element; it never does that to a division. A sum would pull the formula's last steps into a
    library call that stores each of their operands, and that call stops at `reduce_precision`.
    """
    info = jnp.finfo(y.dtype)
    one = jnp.where(y < y, 2, jnp.ones_like(y))
    return lax.reduce_precision(y / one, info.nexp, info.nmant)
