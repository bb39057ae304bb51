"""Sparse products through the kernels in src/."""

from typing import get_args

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._core.dispatch import Target
from jaxact.lowering._native.call import Attribute, call_kernel, native_candidate
from jaxact.lowering._sparse.portable import narrowed
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._sparse import Fill, Fills

_LARGEST_INDEX = np.iinfo(np.int32).max
# With fewer terms, XLA's loop ends before a kernel's call has begun.
LEAST_TERMS = 2**9


def _attributes(x: Array, sources: Array, rows: int, fills: Fills) -> dict[str, Attribute]:
    return {
        "edges": len(sources),
        "width": x.shape[1],
        "rows": (len(x), rows),
        "fills": [get_args(Fill).index(fill) for fill in fills],
    }


def _edge_sum(
    x: Array,
    sources: Array,
    targets: Array,
    weights: Array | None = None,
    starts: Array | None = None,
    *,
    rows: int,
    fills: Fills,
) -> Array:
    result = ShapeDtypeStruct((rows, x.shape[1]), x.dtype)
    attributes = _attributes(x, sources, rows, fills)
    operands = [x, narrowed(sources, len(x)), narrowed(targets if starts is None else starts, rows)]
    operands += [] if weights is None else [weights]
    if starts is not None:
        return call_kernel("row_sum", operands, [result], **attributes)[0]
    return call_kernel("edge_sum", operands, [result], weights=weights is not None, **attributes)[0]


def _edge_dots(x: Array, y: Array, sources: Array, targets: Array, *, fills: Fills) -> Array:
    operands = [x, y, narrowed(sources, len(x)), narrowed(targets, len(y))]
    result = ShapeDtypeStruct(sources.shape, x.dtype)
    return call_kernel("edge_dots", operands, [result], **_attributes(x, sources, len(y), fills))[0]


def _entry_rows(starts: Array, *, entries: int) -> Array:
    (rows,) = call_kernel(
        "entry_rows",
        [narrowed(starts, entries)],
        [ShapeDtypeStruct((entries,), np.int32)],
        starts=len(starts),
        entries=entries,
    )
    return rows.astype(starts.dtype)


def _too_long(*sizes: int) -> str | None:
    return "the kernel's indices have 32 bits" if max(sizes) > _LARGEST_INDEX else None


def _declines(target: Target, x: Shaped, *others: Shaped, rows: int = 0, **_: object) -> str | None:
    if x.dtype != np.float32:
        return f"the kernel does not take {x.dtype}"
    return _too_long(rows, *(operand.shape[0] for operand in (x, *others)))


def _too_few(terms: int) -> str | None:
    return "so few entries do not repay a kernel's call" if terms < LEAST_TERMS else None


def _loses(target: Target, x: Shaped, *others: Shaped, **_: object) -> str | None:
    """The third operand of either primitive has an index for each edge."""
    return _too_few(target.examples * others[1].shape[0] * x.shape[1])


EDGE_SUM = native_candidate("edge_kernel", _edge_sum, _declines, _loses)
EDGE_DOTS = native_candidate("edge_kernel", _edge_dots, _declines, _loses)
ENTRY_ROWS = native_candidate(
    "counting_kernel",
    _entry_rows,
    lambda target, starts, entries: _too_long(starts.shape[0], entries),
    lambda target, starts, entries: _too_few(target.examples * entries),
)
