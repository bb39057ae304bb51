"""The shape, type and gradient-arity rules, as plain functions that need no arrays.

Dimensions are Python ints or JAX's symbolic dimensions, and never pass through int32.
"""

from jaxact import _public
from jaxact.shapes._activations import grad_num_inputs
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._linear import conv_shape, dense_shape
from jaxact.shapes._pooling import pool_shape

__all__ = ["ShapeError", "conv_shape", "dense_shape", "grad_num_inputs", "pool_shape"]

_public.publish(__name__)
