"""Loops over a grid of indices, such as a window's taps.

Each takes `unroll`, which gives the number of steps per iteration. Unrolled steps fuse into one
pass, but compile slowly and let XLA recompute an operand's producer for each; a loop is a fence.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Beyond these, compiling the unrolled steps takes longer than a second or so.
_LONGEST_UNROLLED_ROW = 31
MOST_UNROLLED = 64

# Each term that is added in turn can move a float32 sum by 1e-8 of its size, all in one direction.
# So a long sum is taken in runs of this many terms, and so is the sum of the runs.
LONGEST_RUN = 256

Carry = TypeVar("Carry")
# An int along an unrolled axis, and traced along one that the loop counts.
Index: TypeAlias = int | Array
# From the number of steps along each axis.
Unroll: TypeAlias = Callable[[Sequence[int]], int]

_partitioned = jax.make_user_context(default_value=False)


def partitioned(flag: bool) -> AbstractContextManager[None]:
    """A context that says whether XLA will split the loops traced in it across devices.

    Short ones are then unrolled. To slice a sharded axis at a constant offset, XLA exchanges a halo
    with the neighbouring devices; for an offset that a loop counts, it gathers the whole axis.
    """
    return _partitioned(flag)


def rolled(counts: Sequence[int]) -> int:
    return 1


def by_rows(counts: Sequence[int]) -> int:
    """Unrolls one row of the window, and keeps the loop over the rows as a fence."""
    row = counts[-1]
    return row if row < math.prod(counts) and row <= _LONGEST_UNROLLED_ROW else 1


def unrolled(counts: Sequence[int], most: int = MOST_UNROLLED, otherwise: Unroll = by_rows) -> int:
    """Unrolls a small window entirely."""
    return math.prod(counts) if math.prod(counts) <= most else otherwise(counts)


def fold(
    step: Callable[[Carry, list[Index]], Carry], init: Carry, counts: Sequence[int], unroll: Unroll
) -> Carry:
    """Folds `step` over the multi-indices below `counts`, in row-major order."""
    body, iterations = _iterations(step, counts, unroll)
    return body(0, init) if iterations == 1 else _repeat(body, iterations, init)


def accumulate(
    add: Callable[[Array, list[Index]], Array], zeros: Array, counts: Sequence[int], unroll: Unroll
) -> Array:
    """`fold` for a step that adds to its carry. The rounding error does not grow with the count."""
    body, iterations = _iterations(add, counts, unroll)
    per_run = LONGEST_RUN * iterations // math.prod(counts)

    def total(first: Index, count: int) -> Array:
        if count <= per_run:
            return _repeat(lambda i, carry: body(first + i, carry), count, zeros)
        length = max(per_run, -(-count // LONGEST_RUN))
        runs, rest = divmod(count, length)
        whole = _repeat(lambda i, carry: carry + total(first + i * length, length), runs, zeros)
        return whole + total(first + runs * length, rest) if rest else whole

    return body(0, zeros) if iterations == 1 else total(0, iterations)


def _iterations(
    step: Callable[[Carry, list[Index]], Carry], counts: Sequence[int], unroll: Unroll
) -> tuple[Callable[[Index, Carry], Carry], int]:
    """The function that takes one iteration's steps, and the number of iterations."""
    steps = unrolled(counts, otherwise=unroll) if _partitioned.value else unroll(counts)
    looped = next(axis for axis in range(len(counts) + 1) if math.prod(counts[axis:]) <= steps)

    def body(index: Index, carry: Carry) -> Carry:
        outer: list[Index] = []
        for count in reversed(counts[:looped]):
            divisor = jnp.asarray(count, jnp.result_type(index))
            outer.insert(0, lax.rem(index, divisor))
            index = lax.div(index, divisor)
        for inner in np.ndindex(*counts[looped:]):
            carry = step(carry, [*outer, *inner])
        return carry

    return body, math.prod(counts[:looped])


def _repeat(body: Callable[[Index, Carry], Carry], count: int, init: Carry) -> Carry:
    # Without the checkpoint, JAX's derivative would keep a copy of the data for each iteration.
    return lax.fori_loop(0, count, partial(jax.checkpoint, prevent_cse=False)(body), init)
