"""The portable loops over a window's taps, unrolled as far as suits each platform."""

from functools import partial

from jaxact.lowering._core import loops
from jaxact.lowering._core.dispatch import CPU, GPU, UNTUNED, Candidate, Formula

# A tap that takes a power is so long that unrolling more than 3×3 takes seconds to compile.
_MOST_UNROLLED_POWERS = 9

_ACCELERATORS = (*GPU, *UNTUNED)


def row_by_row(formula: Formula) -> Candidate:
    return Candidate("row_by_row", partial(formula, unroll=loops.by_rows), CPU)


def whole_window(formula: Formula) -> Candidate:
    """One fused expression."""
    return Candidate("unrolled", partial(formula, unroll=loops.unrolled), _ACCELERATORS)


def small_window(formula: Formula) -> Candidate:
    """The same for a formula that takes powers."""
    unroll = partial(loops.unrolled, most=_MOST_UNROLLED_POWERS, otherwise=loops.rolled)
    return Candidate("unrolled", partial(formula, unroll=unroll), _ACCELERATORS)
