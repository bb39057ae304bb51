"""An activation and its first derivative through the kernels that src/formulas.cc defines."""

import math
import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np
from jax import Array

from jaxact.lowering._activations.declaration import Activation, Length
from jaxact.lowering._core.dispatch import Candidate, Target
from jaxact.lowering._native import machine
from jaxact.lowering._native.call import (
    call_elementwise,
    is_bfloat16,
    native_candidate,
    unsupported_type,
)
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import Shape

# On fewer values, a kernel saves less than XLA does by fusing the formula with its neighbours.
_LEAST_VALUES = 2**11
# XLA's loops have 256-bit vectors, even with AVX-512.
_XLA_LANES = 8
# XLA leaves a shorter row to one thread.
_LEAST_SPLIT_LENGTH = 2**16


def kernel_name(activation: Activation, options: Mapping[str, object]) -> str:
    return "_".join([activation.name, *(name for name in activation.options if options[name])])


def loop_number(activation: Activation, options: Mapping[str, object]) -> int:
    """What another kernel calls the activation in its epilogue, since attributes are numbers."""
    return zlib.crc32(kernel_name(activation, options).encode())


def _run(activation: Activation, *operands: Array, order: int = 0, **options: object) -> Array:
    """The value from `(x,)`, or the gradient from `(dy, x)`."""
    x, name = operands[-1], kernel_name(activation, options) + "_grad" * order
    return call_elementwise(name, operands, count=x.size, bfloat16=is_bfloat16(x))


def unsupported_cpu() -> str | None:
    is_fused = machine.current().fuses_multiply_add
    return None if is_fused else "the kernels' error bounds need a fused multiply-add"


def _declines(target: Target, *operands: Shaped, order: int = 0, **_: object) -> str | None:
    if order > 1:
        return "kernels give only the first derivative"
    if len(operands) > order + 1:
        return "kernels have only the parameter's default value"
    if operands[0].dtype == np.float16:
        return "XLA converts float16 without a pass of its own"
    return unsupported_cpu() or unsupported_type(operands[0].dtype)


def _splits_rows_unevenly(shape: Shape) -> bool:
    """Whether XLA's threads get unequal parts of a row, for which it has no vectorised loop."""
    *rows, length = [size for size in shape if size > 1] or [1]
    parts = math.ceil(machine.current().cores / math.prod(rows))
    return length >= _LEAST_SPLIT_LENGTH and length % parts != 0


def _loses(
    activation: Activation, target: Target, x: Shaped, *_: Shaped, **__: object
) -> str | None:
    if target.examples * math.prod(x.shape) < _LEAST_VALUES:
        return "so few values are best fused"
    if activation.length is Length.MEDIUM:
        keeps_up = machine.current().lanes <= _XLA_LANES and x.dtype == np.float32
    else:
        keeps_up = activation.length is Length.SHORT
    if keeps_up and not _splits_rows_unevenly((target.examples, *x.shape)):
        return "XLA's loop is as fast, and fuses with its neighbours"
    return None


def candidate(activation: Activation) -> Candidate:
    run, loses = partial(_run, activation), partial(_loses, activation)
    return native_candidate("elementwise_kernel", run, _declines, loses)
