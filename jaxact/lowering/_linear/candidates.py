"""The ways to compute dense and convolution, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._linear import (
    convolution,
    cublas,
    cudnn,
    native,
    native_depthwise,
    phases,
    pointwise,
    portable,
    shifted_slices,
)
from jaxact.lowering._linear.products import widening

DENSE = [
    native_depthwise.FORWARD,
    native.FORWARD,
    cublas.FORWARD,
    Candidate("portable", widening(portable.matmul)),
]
DENSE_DATA_GRADIENT = [
    native_depthwise.DATA_GRADIENT,
    native.DATA_GRADIENT,
    cublas.DATA_GRADIENT,
    Candidate("portable", widening(portable.transposed_matmul)),
]
DENSE_KERNEL_GRADIENT = [
    native_depthwise.KERNEL_GRADIENT,
    native.KERNEL_GRADIENT,
    cublas.KERNEL_GRADIENT,
    Candidate("portable", widening(portable.kernel_gradient)),
]

CONV = [
    native_depthwise.FORWARD,
    native.FORWARD,
    shifted_slices.CPU_FORWARD,
    pointwise.FORWARD,
    shifted_slices.GPU_FORWARD,
    cudnn.FORWARD,
    convolution.FORWARD,
    Candidate("portable", widening(portable.forward)),
]
CONV_DATA_GRADIENT = [
    native_depthwise.DATA_GRADIENT,
    native.DATA_GRADIENT,
    shifted_slices.CPU_DATA_GRADIENT,
    pointwise.DATA_GRADIENT,
    phases.CPU_DATA_GRADIENT,
    shifted_slices.GPU_DATA_GRADIENT,
    phases.GPU_DATA_GRADIENT,
    cudnn.DATA_GRADIENT,
    Candidate("portable", widening(portable.data_gradient)),
]
CONV_KERNEL_GRADIENT = [
    native_depthwise.KERNEL_GRADIENT,
    native.KERNEL_GRADIENT,
    shifted_slices.CPU_KERNEL_GRADIENT,
    shifted_slices.GPU_KERNEL_GRADIENT,
    cudnn.KERNEL_GRADIENT,
    Candidate("portable", widening(portable.kernel_gradient)),
]

BIAS_GRADIENT = [
    native.BIAS_GRADIENT,
    Candidate("portable", portable.bias_gradient),
]
