"""The ways to compute dense and convolution, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._linear import (
    convolution,
    cublas,
    cudnn,
    inline,
    native,
    native_dense,
    native_depthwise,
    native_planes,
    native_winograd,
    phases,
    pointwise,
    portable,
    shifted_slices,
)
from jaxact.lowering._linear.products import widening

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

CONV = [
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
]
CONV_DATA_GRADIENT = [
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
]
CONV_KERNEL_GRADIENT = [
    native_planes.KERNEL_GRADIENT,
    native_depthwise.KERNEL_GRADIENT,
    native.PAIRED_KERNEL_GRADIENT,
    native_winograd.KERNEL_GRADIENT,
    native.KERNEL_GRADIENT,
    shifted_slices.KERNEL_GRADIENT,
    cudnn.KERNEL_GRADIENT,
    inline.KERNEL_GRADIENT,
    Candidate("portable", widening(portable.kernel_gradient)),
]

# Channels-first depthwise convolution. After these comes the channels-last one, on moved data.
PLANAR = [native_planes.FORWARD]
PLANAR_DATA_GRADIENT = [native_planes.DATA_GRADIENT]
PLANAR_KERNEL_GRADIENT = [native_planes.KERNEL_GRADIENT]

BIAS_GRADIENT = [
    native.BIAS_GRADIENT,
    Candidate("portable", portable.bias_gradient),
]
