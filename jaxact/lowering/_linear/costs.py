"""Where XLA's own product or convolution is faster than a kernel.

A convolution is judged by the work in one image, so that its form, and with that the rounding of an
example's result, does not depend on the size of the batch.
"""

import math
from typing import Literal, TypeAlias

from jaxact.lowering._core.dispatch import Target
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer

# The product itself, or its gradient by the data or by the kernel.
Role: TypeAlias = Literal["forward", "data", "kernel"]

# On fewer rows, XLA's product is faster than packing a dense layer's kernel. XLA's gradients
# transpose an operand first, and so win only on a single row.
_LEAST_ROWS = {"forward": 24, "data": 2, "kernel": 2}
# Fewer products take XLA less time than a kernel needs to plan its work.
_LEAST_PRODUCTS = 2**15


def matrix_kernel_loses(
    role: Role, target: Target, data: Shaped, *_: Shaped, layer: Layer, **__: object
) -> str | None:
    if layer.geometry.rank > 0:
        return None
    rows = math.prod(data.shape[:-1])
    if rows < _LEAST_ROWS[role]:
        return "so few rows do not repay packing the operands"
    if rows * layer.in_channels * layer.out_channels < _LEAST_PRODUCTS:
        return "so few products do not repay a kernel's call"
    return None
