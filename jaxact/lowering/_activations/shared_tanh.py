"""A float64 tanh or sigmoid, and its derivatives, from one call of src/tanh_core.cc.

Each of them asks for that call on the same operand, and XLA merges equal calls. So an accurate
slope costs no second exponential.
"""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations import native
from jaxact.lowering._activations.arithmetic import with_sign_of
from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native.call import call_kernel, native_candidate
from jaxact.shapes._core.operands import Shaped

# Fewer are best left in one loop with their neighbours.
_LEAST_VALUES = 2**8


def _run(is_sigmoid: bool, *operands: Array, order: int = 0, **_: object) -> Array:
    """The value from `(x,)`, or dy times a derivative from `(dy, x)`."""
    x = operands[-1] / 2 if is_sigmoid else operands[-1]
    (core,) = call_kernel("tanh_core", [x], [ShapeDtypeStruct(x.shape, x.dtype)], count=x.size)
    is_near = jnp.abs(core) < 0.5
    # The select keeps XLA from merging this factor with later ones into a subnormal constant.
    gap = jnp.where(is_near, 0, jnp.abs(core) * 2.0**-1022)  # 2 (1 - |y|)
    y = jnp.where(is_near, core, with_sign_of(core, 1 - gap / 2))
    if order == 0:
        return jnp.where(is_near | (core > 0), (1 + y) / 2, gap / 4) if is_sigmoid else y
    slope = jnp.where(is_near, 1 - core * core, gap * (1 - gap / 4))
    derivative = [slope, -2 * y * slope, (4 * y * y - 2 * slope) * slope][order - 1]
    return operands[0] * (derivative / 2 ** (order + 1) if is_sigmoid else derivative)


def _declines(
    target: Target, x: Shaped, *_: Shaped, order: int = 0, like_jax: str | None = None, **__: object
) -> str | None:
    if like_jax != "moving" or x.dtype != np.float64:
        return "it is for a float64 value that may be as far off as JAX's"
    return "it gives three derivatives" if order > 3 else native.unsupported_cpu()


def _loses(target: Target, x: Shaped, *_: Shaped, **__: object) -> str | None:
    is_tiny = target.examples * math.prod(x.shape) < _LEAST_VALUES
    return "so few values are best fused" if is_tiny else None


TANH, SIGMOID = (
    native_candidate("shared_kernel", partial(_run, is_sigmoid), _declines, _loses, niche=True)
    for is_sigmoid in (False, True)
)
