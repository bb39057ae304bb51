"""The ways to compute dense and convolution, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._linear import (
    convolution,
    costs,
    cublas,
    cudnn,
    inline,
    native,
    native_dense,
    native_depthwise,
    native_planes,
    native_separable,
    native_winograd,
    phases,
    pointwise,
    portable,
    shifted_slices,
)
from jaxact.lowering._linear.layouts import Takes, in_any_layout
from jaxact.lowering._linear.products import widening
from jaxact.shapes._linear import Role

DENSE = [
    native_planes.FORWARD,
    native_dense.FORWARD,
    cublas.FORWARD,
    Candidate("portable", widening(portable.matmul)),
]
DENSE_DATA_GRADIENT = [
    native_planes.DATA_GRADIENT,
    native_dense.DATA_GRADIENT,
    cublas.DATA_GRADIENT,
    Candidate("portable", widening(portable.transposed_matmul)),
]
DENSE_KERNEL_GRADIENT = [
    native_planes.KERNEL_GRADIENT,
    native_dense.KERNEL_GRADIENT,
    cublas.KERNEL_GRADIENT,
    Candidate("portable", widening(portable.kernel_gradient)),
]
# After this comes dense itself, on widened weights.
NARROW_DENSE = [native_dense.NARROW]

# The forms that take some channels-first arrays as they come.
_TAKES: dict[str, Takes] = {
    "plane_kernel": native_planes.takes,
    "winograd_kernel": native_winograd.takes,
    "matrix_kernel": costs.unmoved_for_matrix_kernel,
}


def _in_any_layout(role: Role, *candidates: Candidate) -> list[Candidate]:
    return [in_any_layout(role, one, _TAKES.get(one.name)) for one in candidates]


CONV = _in_any_layout(
    "forward",
    native_planes.FORWARD,
    native_depthwise.FORWARD,
    native.PAIRED_FORWARD,
    native_winograd.FORWARD,
    native.FORWARD,
    shifted_slices.FORWARD,
    pointwise.FORWARD,
    cudnn.FORWARD,
    inline.FORWARD,
    convolution.FORWARD,
    Candidate("portable", widening(portable.forward)),
)
CONV_DATA_GRADIENT = _in_any_layout(
    "data",
    native_planes.DATA_GRADIENT,
    native_depthwise.DATA_GRADIENT,
    native.PAIRED_DATA_GRADIENT,
    native_winograd.DATA_GRADIENT,
    native.DATA_GRADIENT,
    shifted_slices.DATA_GRADIENT,
    pointwise.DATA_GRADIENT,
    phases.DATA_GRADIENT,
    cudnn.DATA_GRADIENT,
    inline.DATA_GRADIENT,
    Candidate("portable", widening(portable.data_gradient)),
)
CONV_KERNEL_GRADIENT = _in_any_layout(
    "kernel",
    native_planes.KERNEL_GRADIENT,
    native_depthwise.KERNEL_GRADIENT,
    native.PAIRED_KERNEL_GRADIENT,
    native_winograd.KERNEL_GRADIENT,
    native.KERNEL_GRADIENT,
    shifted_slices.KERNEL_GRADIENT,
    cudnn.KERNEL_GRADIENT,
    inline.KERNEL_GRADIENT,
    Candidate("portable", widening(portable.kernel_gradient)),
)

# After this come its convolutions, in turn.
SEPARABLE = [native_separable.FORWARD]

BIAS_GRADIENT = [
    native.BIAS_GRADIENT,
    Candidate("portable", portable.bias_gradient),
]
