"""Keeps XLA's CPU compiler from turning a long elementwise formula into slow code.

Nothing here changes a result.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.dispatch import CPU, Candidate
from jaxact.shapes._core.sizes import Shape, is_static

_LONG = 1 << 17  # Below this, the copy that joins two parts costs what the split saves.
_SHORT_ROW = 8  # A row of a vector or more hides the check on each index.
_BLOCK_ROWS = 1024  # A multiple of this many rows divides evenly among the threads.


def one_loop(formula: Callable[..., Array]) -> Candidate:
    """The candidate for a formula whose result has its first operand's shape and type."""

    def run(first: Array, *rest: Array, **options: object) -> Array:
        def compute(*operands: Array) -> Array:
            return _fenced(formula(*map(widen, operands), **options)).astype(first.dtype)

        return _in_even_parts(compute, first, *(jnp.broadcast_to(x, first.shape) for x in rest))

    return Candidate("one_loop", run, CPU)


def _fenced(y: Array) -> Array:
    """y, computed by one vectorised loop whatever reads it. LLVM removes both operations.

    XLA takes a polynomial for cheap, and so recomputes it for every reader and every broadcast
    element; it never does that to a division. A sum would pull the formula's last steps into a
    library call that stores each of their operands, and that call stops at `reduce_precision`.
    """
    info = jnp.finfo(y.dtype)
    one = jnp.where(y < y, 2, jnp.ones_like(y))
    return lax.reduce_precision(y / one, info.nexp, info.nmant)


def _in_even_parts(formula: Callable[..., Array], *operands: Array) -> Array:
    """`formula` on operands of one shape, with the last rows of a long odd axis done apart.

    When threads cannot share the outermost axis evenly, XLA checks each index of it against the
    end. Unless long rows lie inside that check, the loop runs 4 to 8 times slower.
    """
    shape = operands[0].shape
    axis = _uneven_axis(shape)
    # Slicing an axis that may be sharded would move data between devices.
    if axis is None or jax.device_count("cpu") > 1:
        return formula(*operands)
    cut = shape[axis] - shape[axis] % _BLOCK_ROWS
    parts = [
        formula(*(lax.slice_in_dim(x, start, stop, axis=axis) for x in operands))
        for start, stop in ((0, cut), (cut, None))
    ]
    return lax.concatenate(parts, axis)


def _uneven_axis(shape: Shape) -> int | None:
    if not is_static(*shape) or math.prod(shape) < _LONG:
        return None
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    return axis if shape[axis] % 2 and math.prod(shape[axis + 1 :]) < _SHORT_ROW else None
