"""MXNet 1.9.1's operators, with its argument order, names, defaults and conventions.

Data is channels-first unless `layout` says otherwise, and results are always dense. Arguments that
only named or tuned an MXNet operator (`name`, `workspace`, `cudnn_tune`, `cudnn_off`) are accepted
and ignored. Attributes may be strings, as in MXNet's symbol files. Where MXNet had a bug, and for
NaN and infinite input, the answer is jaxact's.
"""

from jaxact import _public
from jaxact.mx._activations import Activation, LeakyReLU, backward_Activation
from jaxact.mx._linear import Convolution, Deconvolution, FullyConnected
from jaxact.mx._normalization import LRN, BatchNorm
from jaxact.mx._pooling import Pooling
from jaxact.mx._softmax import log_softmax, softmax, softmin

__all__ = [
    "LRN",
    "Activation",
    "BatchNorm",
    "Convolution",
    "Deconvolution",
    "FullyConnected",
    "LeakyReLU",
    "Pooling",
    "backward_Activation",
    "log_softmax",
    "softmax",
    "softmin",
]

_public.publish(__name__)
