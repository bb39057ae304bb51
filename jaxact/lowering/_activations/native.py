"""An activation and its first derivative through the kernels that src/formulas.cc defines."""

import math
import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._core.dispatch import Candidate, Target
from jaxact.lowering._native import library
from jaxact.lowering._native.call import (
    call_kernel,
    is_bfloat16,
    native_candidate,
    unsupported_type,
)
from jaxact.shapes._core.operands import Shaped

# On fewer values, a kernel saves less than XLA does by fusing the formula with its neighbours.
_LEAST_VALUES = 2**11


def kernel_name(activation: Activation, options: Mapping[str, object]) -> str:
    return "_".join([activation.name, *(name for name in activation.options if options[name])])


def loop_number(activation: Activation, options: Mapping[str, object]) -> int:
    """What another kernel calls the activation in its epilogue, since attributes are numbers."""
    return zlib.crc32(kernel_name(activation, options).encode())


def _run(activation: Activation, *operands: Array, order: int = 0, **options: object) -> Array:
    """The value from `(x,)`, or the gradient from `(dy, x)`."""
    x = operands[-1]
    (y,) = call_kernel(
        kernel_name(activation, options) + "_grad" * order,
        operands,
        [ShapeDtypeStruct(x.shape, x.dtype)],
        count=x.size,
        bfloat16=is_bfloat16(x),
    )
    return y


def unsupported_isa() -> str | None:
    is_baseline = library.loaded().isa == "baseline"
    return "the kernels' error bounds hold from AVX2 on" if is_baseline else None


def _declines(target: Target, *operands: Shaped, order: int = 0, **_: object) -> str | None:
    if order > 1:
        return "kernels give only the first derivative"
    if len(operands) > order + 1:
        return "kernels have only the parameter's default value"
    if operands[0].dtype == np.float16:
        return "XLA converts float16 without a pass of its own"
    return unsupported_isa() or unsupported_type(operands[0].dtype)


def _loses(target: Target, x: Shaped, *_: Shaped, **__: object) -> str | None:
    values = target.examples * math.prod(x.shape)
    return "so few values are best fused" if values < _LEAST_VALUES else None


def candidate(activation: Activation) -> Candidate:
    return native_candidate("elementwise_kernel", partial(_run, activation), _declines, _loses)
