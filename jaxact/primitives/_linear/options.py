"""Reads the arguments that say in which types and how precisely a product is computed."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxact.shapes._core.arguments import read_type
from jaxact.shapes._core.dtypes import float_type, is_float8
from jaxact.shapes._core.precision import Precision, PrecisionLike, is_float64, read_precision


class Types(NamedTuple):
    operands: np.dtype  # What all of them are promoted to.
    result: np.dtype


def read_types(name: str, operands: Sequence[Array | None], preferred: DTypeLike | None) -> Types:
    given = [x for x in operands if x is not None]
    if preferred is not None and len({x.dtype for x in given}) > 1:
        # float8 has no common type with any other float, but float32 holds it exactly.
        common = jnp.result_type(*(np.float32 if is_float8(x.dtype) else x for x in given))
    else:
        common = jnp.result_type(*given)
    inexact = float_type(name, common, complex_ok=True)
    result = inexact if preferred is None else read_type(name, "preferred_element_type", preferred)
    if jnp.issubdtype(result, jnp.integer) and common != inexact:
        return Types(result, result)
    if not jnp.issubdtype(result, jnp.inexact) or (inexact.kind == "c" and result.kind != "c"):
        raise TypeError(
            f"{name}: preferred_element_type {result} cannot hold a product of {common} operands."
        )
    return Types(result if result.kind == "c" and inexact.kind != "c" else inexact, result)


def read_conv_precision(name: str, precision: PrecisionLike) -> Precision:
    """Only matrix products have named algorithms. For a convolution, one means the highest."""
    resolved = read_precision(name, precision)
    is_algorithm = isinstance(resolved, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return lax.Precision.HIGHEST if is_algorithm and not is_float64(resolved) else resolved
