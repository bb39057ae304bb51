"""What XLA's GPU compiler can make one kernel of: reductions along rows, each broadcast back.

Such a kernel starts from a reduction that has one reader, which is broadcast back to the array that
was reduced. It then takes in what follows, short of bit operations, and has a single result.

That is the work of the passes `SoftmaxRewriterTriton` and `PriorityFusion`, as of jax 0.11.2.
`make gpu-estimate ARGS=--kernels` shows what they make of a formula.
"""

import math
from collections.abc import Sequence

from jaxact.shapes._core.sizes import Shape, is_static

# A row has to fit in the registers of one block of threads.
_LONGEST_ROW = 2**14


def why_no_chain(shape: Shape, axes: Sequence[int]) -> str | None:
    if sorted(axes) != list(range(-len(axes), 0)):
        return "the rows are not the last axes"
    length = math.prod(shape[axis] for axis in axes)
    return None if is_static(length) and length <= _LONGEST_ROW else "a row may be too long"
