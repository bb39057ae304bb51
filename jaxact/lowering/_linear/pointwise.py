"""A 1×1 convolution as the matrix product that it is, which is XLA's only fast CPU kernel."""

from jax import Array

from jaxact.lowering._core.dispatch import CPU, Candidate, Target
from jaxact.lowering._linear import portable
from jaxact.lowering._linear.groups import flatten_taps
from jaxact.lowering._linear.products import widening
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._linear import Layer


def _forward(x: Array, kernel: Array, layer: Layer) -> Array:
    return portable.matmul(x, flatten_taps(kernel)[0], layer)


def _declines(target: Target, *_: Shaped, layer: Layer, **__: object) -> str | None:
    return None if layer.geometry.is_pointwise else "the convolution is not pointwise"


FORWARD = Candidate("pointwise", widening(_forward), CPU, _declines)
DATA_GRADIENT = Candidate("pointwise", widening(portable.transposed_matmul), CPU, _declines)
