"""Where jaxact differs from PyTorch on purpose. docs/porting.md states each of these.

`entries` is a pattern of the entries' names. The functions take a call's arguments by the names in
op_db_calls.py.
"""

import dataclasses
from collections.abc import Callable

import numpy as np


@dataclasses.dataclass(frozen=True)
class Difference:
    name: str
    reason: str
    entries: str


@dataclasses.dataclass(frozen=True)
class Accepted(Difference):
    """PyTorch raises an error and jaxact does not."""

    when: Callable


@dataclasses.dataclass(frozen=True)
class Refused(Difference):
    """jaxact raises an error with this message, and PyTorch none."""

    when: Callable
    message: str


@dataclasses.dataclass(frozen=True)
class Amended(Difference):
    """`amend` turns PyTorch's result `y` and gradient `dx`, for the cotangent `dy`, into jaxact's.

    It also gets the name of the `entry`. Every number is still compared, to the usual bound.
    """

    amend: Callable


def _kinks(entry, y, dx, dy, x, min_val=None, max_val=None, **_):
    kinks = (min_val, max_val) if entry == "hardtanh" else (0,)
    return y, np.where(np.isin(x, kinks), dy, dx)


def _nan(entry, y, dx, dy, x, **_):
    slope = {"relu": 0, "relu6": 0, "hardtanh": 1}.get(entry, np.nan)
    return y, np.where(np.isnan(x), slope * dy, dx)


def _limits(entry, y, dx, dy, x, **_):
    value, slope = (np.sign(x), 0) if entry == "softsign" else (np.maximum(x, 0), x > 0)
    return np.where(np.isinf(x), value, y), np.where(np.isinf(x), slope * dy, dx)


def _constants(entry, y, dx, dy, x, alpha=None, **_):
    if entry == "hardsigmoid":
        return y, dx / (6 * float(np.float32(1 / 6)))
    # For celu, PyTorch's slope on the left is alpha / rounded * exp(x / rounded).
    rounded, left = float(np.float32(alpha)), np.float64(np.clip(x, -1000, 0))
    factor = rounded / alpha * np.exp(left / alpha - left / rounded)
    return y, np.where(x <= 0, factor * dx, dx)


def _masked_rows(entry, y, dx, x, dim, mask, **_):
    if mask is None:
        return y, dx
    empty = ~np.broadcast_to(mask, x.shape).any(dim, keepdims=True)
    return np.where(empty, -np.inf if "log" in entry else 0, y), np.where(empty, 0, dx)


def _overwritten(y, dx, indices, **_):
    rows = indices.reshape(*indices.shape[:2], -1)
    recurs = np.triu(rows[..., :, None] == rows[..., None, :], 1).any(-1)
    return y, np.where(recurs.reshape(dx.shape), 0, dx)


DIFFERENCES = [
    Amended(
        "slopes at kinks",
        "They are jax.nn's: 1 for a leaky relu at 0, and for hardtanh at its bounds.",
        "prelu|hardtanh",
        _kinks,
    ),
    Amended(
        "slopes at NaN",
        "They are jax.nn's: NaN, or a constant if the activation is piecewise linear.",
        "relu6?|hardtanh|[cs]?elu",
        _nan,
    ),
    Amended(
        "limits at infinity",
        "Values and slopes take their limits, where PyTorch gives NaN.",
        "silu|mish|softsign",
        _limits,
    ),
    Amended(
        "float64 constants",
        "PyTorch's float64 gradients use 1/6 and alpha rounded to float32.",
        "hardsigmoid|celu",
        _constants,
    ),
    Amended(
        "wholly masked rows",
        "They have probability 0, so that padding makes no NaN.",
        r"masked\..*",
        _masked_rows,
    ),
    Amended(
        "repeated indices",
        "An entry that a later one overwrites does not reach the result, so its gradient is 0.",
        r"max_unpool\dd",
        _overwritten,
    ),
    Refused(
        "missing axes",
        "An axis must exist, also in a scalar or an empty array.",
        r".*softm(ax|in).*|batch_norm",
        lambda x, **_: x.shape in [(), (0,)],
        "axis . is out of range",
    ),
    Refused(
        "negative eps",
        "It gives NaN wherever the variance is small.",
        ".*(group|layer|rms)_norm",
        lambda eps, **_: eps < 0,
        "eps must not be negative",
    ),
    Refused(
        "negative momentum",
        "Beyond [0, 1] the update is no average, and can make a variance negative.",
        ".*(batch|instance)_norm.*",
        lambda momentum, **_: momentum < 0,
        "momentum must lie between 0 and 1",
    ),
    Accepted(
        "wide padding",
        "A pool takes any padding, as in JAX.",
        r"(max|avg)_pool\dd",
        lambda kernel_size, padding, **_: padding > np.min(kernel_size) / 2,
    ),
    Accepted(
        "empty axes",
        "Zero-size arrays give zero-size results, whichever axis is empty.",
        r"max_pool\dd",
        lambda x, kernel_size, **_: x.size == 0 and kernel_size == 1,
    ),
    Accepted(
        "strided SAME",
        "It gives ceil(n / stride) outputs, as in JAX.",
        r"conv\dd",
        lambda padding, stride, **_: padding == "same" and np.max(stride) > 1,
    ),
    Accepted(
        "mixed types",
        "Operands are promoted, as in jax.numpy.",
        r"conv\dd",
        lambda x, bias, **_: bias is not None and x.dtype != bias.dtype,
    ),
    Accepted(
        "broadcast slopes",
        "The slope and x broadcast against each other, as in jax.nn.",
        "prelu",
        lambda x, weight, **_: x.ndim == 0 and weight.ndim == 1,
    ),
    Accepted(
        "no axes",
        "An empty tuple of axes reduces nothing, as in NumPy.",
        ".*(layer|rms)_norm",
        lambda normalized_shape, **_: normalized_shape == (),
    ),
]
