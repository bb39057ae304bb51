"""Dense for cuBLAS: one `dot_general`, in which half precision stays half."""

from jaxact.lowering._core.dispatch import GPU, Candidate
from jaxact.lowering._linear import portable
from jaxact.lowering._linear.products import keeping_half

FORWARD = Candidate("cublas", keeping_half(portable.matmul), GPU)
DATA_GRADIENT = Candidate("cublas", keeping_half(portable.transposed_matmul), GPU)
KERNEL_GRADIENT = Candidate("cublas", keeping_half(portable.kernel_gradient), GPU)
