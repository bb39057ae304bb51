"""Layer and RMS normalisation as a chain of row reductions, which XLA makes one GPU kernel.

The kernel has one result, so nothing can be saved for a gradient. Each link costs compile time, and
is left out where the type does not need it.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact.lowering._core.arrays import widen
from jaxact.lowering._core.chains import why_no_chain
from jaxact.lowering._core.dispatch import GPU, Candidate, Target
from jaxact.lowering._normalization.portable import scale_and_shift
from jaxact.shapes._core.operands import Shaped

# A row is scaled so that no entry is above this, and the sum of its squares is finite.
_LARGEST = 2.0**40


def _sum(rows: Array) -> Array:
    return rows.sum(-1, keepdims=True)


def _deviations(rows: Array, dtype: np.dtype) -> tuple[Array, float]:
    """A multiple of `rows - mean`, and its factor. No division rounds, so a constant gives 0."""
    length = rows.shape[-1]
    spare_bits = jnp.finfo(rows.dtype).nmant - jnp.finfo(dtype).nmant
    factor = 2.0 ** -(length.bit_length() + 2)
    rows = rows * factor
    # Where half-precision entries are close enough to cancel, their float32 sum is exact.
    if length.bit_length() >= spare_bits:
        rows = rows - _sum(rows) * (1 / length)
    return rows * length - _sum(rows), factor * length


def _row_norm(
    x: Array,
    eps: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axes: Sequence[int],
    centered: bool,
    **_: object,
) -> list[Array]:
    length = math.prod(x.shape[axis] for axis in axes)
    # XLA tries every way to tile the kernel, and there are fewer for a matrix.
    rows, factor = widen(x).reshape(-1, length), 1.0
    if centered:
        rows, factor = _deviations(rows, x.dtype)

    # In this unit eps is just its sign. A row that needs a larger unit dwarfs even that.
    info = jnp.finfo(rows.dtype)
    root = jnp.sqrt(jnp.abs(eps)) * factor
    unit = jnp.maximum(root, info.tiny)
    largest = jnp.minimum(jnp.abs(rows).max(-1, keepdims=True), info.max)
    rows = rows * (1 / jnp.maximum(largest * (1 / _LARGEST), unit))
    # With eps = 0, a constant row has nothing to scale.
    eps_in_unit = jnp.where(eps == 0, info.tiny, jnp.sign(eps))
    z = rows * lax.rsqrt(_sum(rows * rows) * (1 / length) + eps_in_unit)

    return [scale_and_shift(z.reshape(x.shape), scale, bias, x.dtype)]


def _declines(
    target: Target, x: Shaped, *_: Shaped, axes: Sequence[int], save: int, **__: object
) -> str | None:
    return "it saves nothing for a gradient" if save else why_no_chain(x.shape, axes)


VALUE = Candidate("row_chain", _row_norm, GPU, _declines)
