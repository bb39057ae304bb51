"""How precisely a matrix product is computed."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import lax

from jaxact.shapes._core.arguments import one_of

Precision: TypeAlias = (
    lax.Precision | tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset
)
PrecisionLike: TypeAlias = Precision | str | Sequence[str | lax.Precision] | None

_LEVELS = (
    "default",
    "high",
    "highest",
    "fastest",
    "bfloat16",
    "bfloat16_3x",
    "tensorfloat32",
    "float32",
)


def read_precision(name: str, precision: PrecisionLike) -> Precision:
    """Resolved at the call, because `jax.default_matmul_precision` does not reach a lowering."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    if isinstance(precision, list | tuple) and len(precision) == 2:
        return tuple(read_precision(name, side) for side in precision)  # type: ignore[return-value]
    if isinstance(precision, lax.Precision | lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision
    presets = lax.DotAlgorithmPreset.__members__
    choice = one_of(name, "precision", precision, (*_LEVELS, *presets))
    return lax.Precision(choice) if choice in _LEVELS else presets[choice]


def is_float64(precision: Precision) -> bool:
    """Whether it names an algorithm that accumulates in float64."""
    return getattr(precision, "accumulation_type", None) == np.float64
