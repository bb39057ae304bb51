"""How a candidate calls a kernel, and what no kernel takes."""

import os
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxact.lowering._core.dispatch import CPU, Candidate, Declines, Formula, Target
from jaxact.lowering._native import library
from jaxact.shapes._core.operands import Shaped

Attribute: TypeAlias = bool | int | float | Sequence[int]


def native_candidate(name: str, run: Formula, declines: Declines) -> Candidate:
    """A candidate whose `run` calls a kernel. It also declines wherever none can run."""

    def any_reason(target: Target, *operands: Shaped, **params: object) -> str | None:
        if target.exported:
            return "an exported program must run without jaxact"
        if target.partitioned:
            return "the program is sharded automatically; kernels run inside shard_map"
        return library.status().problem or declines(target, *operands, **params)

    return Candidate(name, run, CPU, any_reason, native=True)


def call_kernel(
    kernel: str,
    operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    **attributes: Attribute,
) -> list[Array]:
    """Calls the C++ kernel of that name, which must read exactly these attributes."""
    loaded = library.status().library
    assert loaded is not None, "Without a library, every native candidate declines."
    encoded = {
        name: np.float64(value) if isinstance(value, float) else np.array(value, np.int64, ndmin=1)
        for name, value in attributes.items()
    }
    scratch_bytes = loaded.scratch_bytes(kernel, encoded, threads=os.cpu_count() or 1)
    from_xla = scratch_bytes > loaded.handler_scratch_bytes
    scratch = [ShapeDtypeStruct((scratch_bytes,), np.uint8)] if from_xla else []
    handler = jax.ffi.ffi_call(f"jaxact_{kernel}", [*results, *scratch], vmap_method="sequential")
    outputs = handler(*operands, kernel=kernel, digest=library.source_digest(), **encoded)
    return list(outputs[: len(results)])


def in_kernel_type(*operands: Array) -> list[Array]:
    """The operands in one type that kernels read: bfloat16 if all have it, else float32."""
    if all(map(is_bfloat16, operands)):
        return list(operands)
    return [x.astype(np.float32) for x in operands]


def is_bfloat16(x: Array) -> bool:
    return x.dtype == jnp.bfloat16


def unsupported_type(*dtypes: DTypeLike) -> str | None:
    others = {str(t) for t in dtypes if t not in (np.float32, np.float16, jnp.bfloat16)}
    return f"kernels do not take {', '.join(sorted(others))}" if others else None
