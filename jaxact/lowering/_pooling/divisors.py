"""What an average pool divides each window's sum by.

That is the number of its taps that lie within the input of the geometry `counted`. For an average
that includes the padding, the padding is part of that input. A plain sum has None.
"""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxact.lowering._core.arrays import to_rank
from jaxact.shapes._core.geometry import Geometry, WindowAxis
from jaxact.shapes._core.sizes import is_static


def divisors(counted: Geometry, dtype: DTypeLike) -> Array:
    """One for each window, as `(*outputs, 1)`."""
    total = jnp.ones((*counted.outputs, 1), jnp.finfo(dtype).dtype)
    for i, axis in enumerate(counted.axes):
        total *= lax.broadcast_in_dim(_taps_within(axis, total.dtype), total.shape, (i,))
    return total.astype(dtype)


def divide(total: Array, counted: Geometry | None) -> Array:
    if counted is None:
        return total
    return total / to_rank(divisors(counted, total.dtype), total.ndim)


def _taps_within(axis: WindowAxis, dtype: DTypeLike) -> Array:
    """How many taps of each window lie within the input; at least 1."""
    start, stop = axis.low, axis.low + axis.inputs

    def count(windows: Array | np.ndarray, xp: ModuleType) -> Array:
        low, high = (
            xp.clip(-((windows * axis.stride - edge) // axis.dilation), 0, axis.window)
            for edge in (start, stop)
        )
        return jnp.asarray(xp.maximum(high - low, 1).astype(dtype))

    if not is_static(start, stop, axis.outputs, axis.window):
        return count(jnp.arange(axis.outputs), jnp)
    # Only the windows at the two ends are listed: there may be billions between them.
    head = min(-(-start // axis.stride), axis.outputs)
    last_whole = (stop - 1 - (axis.window - 1) * axis.dilation) // axis.stride
    tail = min(max(last_whole + 1, head), axis.outputs)
    whole = jnp.full(tail - head, float(axis.window), dtype)
    return jnp.concatenate(
        [count(np.arange(head), np), whole, count(np.arange(tail, axis.outputs), np)]
    )
