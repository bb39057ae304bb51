"""Fast neural-network operators for JAX, with stated error bounds on values and derivatives."""

import typing as _typing

from jaxact import _public, mx as mx, shapes as shapes, testing as testing
from jaxact._accelerate.api import (
    accelerate as accelerate,
    conv_general_dilated as conv_general_dilated,
)
from jaxact._checkpoint import checkpoint_policy as checkpoint_policy
from jaxact._explain import explain as explain
from jaxact._sparse import SparseFallbackWarning as SparseFallbackWarning
from jaxact.lowering._core.setting import implementation as implementation
from jaxact.lowering._native.library import load_native as load_native
from jaxact.primitives._activations.elu import celu as celu, elu as elu, selu as selu
from jaxact.primitives._activations.gelu import gelu as gelu
from jaxact.primitives._activations.glu import glu as glu
from jaxact.primitives._activations.hard import (
    hard_sigmoid as hard_sigmoid,
    hard_silu as hard_silu,
    hard_swish as hard_swish,
    hard_tanh as hard_tanh,
)
from jaxact.primitives._activations.registry import activation as activation
from jaxact.primitives._activations.relu import (
    leaky_relu as leaky_relu,
    relu as relu,
    relu6 as relu6,
)
from jaxact.primitives._activations.sigmoid import sigmoid as sigmoid
from jaxact.primitives._activations.silu import mish as mish, silu as silu, swish as swish
from jaxact.primitives._activations.softrelu import (
    log_sigmoid as log_sigmoid,
    log_softrelu as log_softrelu,
    softplus as softplus,
    softrelu as softrelu,
    softrelu_inverse as softrelu_inverse,
)
from jaxact.primitives._activations.softsign import soft_sign as soft_sign, softsign as softsign
from jaxact.primitives._activations.tanh import tanh as tanh
from jaxact.primitives._attention.functions import dot_product_attention as dot_product_attention
from jaxact.primitives._linear.functions import (
    conv as conv,
    conv_transpose as conv_transpose,
    dense as dense,
)
from jaxact.primitives._lrn.functions import lrn as lrn
from jaxact.primitives._normalization.functions import (
    batch_norm as batch_norm,
    batch_norm_inference as batch_norm_inference,
    group_norm as group_norm,
    layer_norm as layer_norm,
    rms_norm as rms_norm,
    update_running_stats as update_running_stats,
)
from jaxact.primitives._normalization.programs import BatchStats as BatchStats
from jaxact.primitives._pooling.functions import (
    adaptive_avg_pool as adaptive_avg_pool,
    adaptive_max_pool as adaptive_max_pool,
    avg_pool as avg_pool,
    lp_pool as lp_pool,
    max_pool as max_pool,
    max_pool_with_indices as max_pool_with_indices,
    max_unpool as max_unpool,
    sum_pool as sum_pool,
)
from jaxact.primitives._softmax.functions import log_softmax as log_softmax, softmax as softmax
from jaxact.primitives._softmax.loss_functions import (
    cross_entropy as cross_entropy,
    logsumexp as logsumexp,
)
from jaxact.shapes import ShapeError as ShapeError

__version__ = "0.2.0"

if not _typing.TYPE_CHECKING:  # A type checker reads each `name as name` above as an export.
    __all__ = sorted([*_public.publish(__name__), "mx", "shapes", "testing"])
