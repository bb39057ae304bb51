"""What a sum pool divides each window's sum by."""

from types import ModuleType
from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxact.lowering._core.arrays import to_rank
from jaxact.shapes._core.geometry import Geometry, WindowAxis
from jaxact.shapes._core.sizes import Dim, is_static

# Nothing, the number of entries of x in the window, or that of those and of the given padding.
Count: TypeAlias = Literal["none", "inside", "padded"]


def divisors(geometry: Geometry, count: Count, dtype: DTypeLike) -> Array:
    """One for each window, as `(*outputs, 1)`."""
    total = jnp.ones((*geometry.outputs, 1), jnp.finfo(dtype).dtype)
    if count != "none":
        for i, axis in enumerate(geometry.axes):
            start, stop = axis.low, axis.low + axis.inputs
            if count == "padded":
                start, stop = 0, stop + axis.high
            taps = _taps_between(start, stop, axis, total.dtype)
            total *= lax.broadcast_in_dim(taps, total.shape, (i,))
    return total.astype(dtype)


def divide(total: Array, geometry: Geometry, count: Count) -> Array:
    if count == "none":
        return total
    return total / to_rank(divisors(geometry, count, total.dtype), total.ndim)


def _taps_between(start: Dim, stop: Dim, axis: WindowAxis, dtype: DTypeLike) -> Array:
    """How many taps of each window lie in `[start, stop)` of the padded axis; at least 1."""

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
