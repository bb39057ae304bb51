"""Reads the arguments that say in which types and how precisely a product is computed."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxact.shapes._core.arguments import read_type
from jaxact.shapes._core.dtypes import float_type, is_float8
from jaxact.shapes._core.precision import Precision, PrecisionLike, is_float64, read_precision
from jaxact.shapes._linear import NarrowOperands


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


def is_narrow(kernel: np.dtype, wide: np.dtype) -> bool:
    """Whether a kernel of this type is a smaller way to store floats of the other."""
    is_number = jnp.issubdtype(kernel, jnp.integer) or jnp.issubdtype(kernel, jnp.floating)
    is_smaller = kernel.itemsize < min(wide.itemsize, 4)
    return is_number and is_smaller and jnp.issubdtype(wide, jnp.floating)


def read_dense_types(name: str, operands: NarrowOperands, preferred: DTypeLike | None) -> Types:
    """Scaled weights take x's type. So do float8 and int4 ones, which JAX promotes to no other."""
    x, kernel = (a if isinstance(a, Array) else a.data for a in (operands.x, operands.kernel))
    if operands.is_scaled:
        own = float_type(name, x.dtype, complex_ok=True)
        for operand in operands.arrays():
            float_type(name, operand.dtype, complex_ok=own.kind == "c")
        return read_types(name, [jnp.zeros((), own)], preferred)
    is_byte = (
        kernel.itemsize == 1 and is_narrow(kernel.dtype, x.dtype) and not jax.typeof(x).weak_type
    )
    return read_types(name, [x, None if is_byte else kernel, operands.bias], preferred)


def read_conv_precision(name: str, precision: PrecisionLike) -> Precision:
    """Only matrix products have named algorithms. For a convolution, one means the highest."""
    resolved = read_precision(name, precision)
    is_algorithm = isinstance(resolved, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return lax.Precision.HIGHEST if is_algorithm and not is_float64(resolved) else resolved
