"""The rules in their rounds, which name operators, fuse named ones, and join whole layers.

A rule's function takes a way through the graph and gives a `Swap`. It gives None if that does not
look like its operator, and raises `LeftToJax` if it does but cannot be swapped.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxact._accelerate.context import Family
from jaxact._accelerate.graph import Graph, Way
from jaxact._accelerate.matches import Swap
from jaxact._accelerate.rules import (
    activations,
    attention,
    convolutions,
    dense,
    epilogues,
    half_norms,
    kernel_gradients,
    messages,
    norms,
    pools,
    random_bits,
    separable,
    softmaxes,
    tables,
)


class Rule(NamedTuple):
    name: str | None  # For `explain`. None is for a shortcut, whose loss it need not report.
    family: Family
    find: Callable[[Way, Graph], Swap | None]
    # Its ways start at these primitives or named operators, which give the operator away.
    starts: str
    ends: str = ""  # They end at these. By default, each way is its start alone.
    reach: int = 0  # The most steps between, other than moves.


_CONV, _DOT, _SUM = "conv_general_dilated", "dot_general", "reduce_sum"
_WINDOW, _SCATTER = "reduce_window_sum", "select_and_scatter_add"
_CURVES = "tanh logistic custom_jvp erf erfc expm1 abs ge gt"
_STEP = "add sub mul div neg select_n tanh logistic custom_jvp"
_STEP_OR_CAST = f"{_STEP} convert_element_type"

# Where two end in the same equation, the earlier one is asked first.
NAMING = [
    Rule("softmax", "softmax", softmaxes.softmax, "exp custom_jvp", _STEP_OR_CAST, 4),
    Rule("log_softmax", "softmax", softmaxes.log_softmax, "log", _STEP_OR_CAST, 3),
    Rule("logsumexp", "loss", softmaxes.logsumexp, "log custom_jvp", _STEP_OR_CAST, 1),
    Rule("norm", "norm", norms.norm, "rsqrt sqrt pow", _STEP_OR_CAST, 7),
    Rule("activation", "activation", activations.activation, _CURVES, _STEP, 3),
    Rule(None, "activation", tables.table, "sin cos"),
    Rule(_DOT, "dense", dense.product, _DOT),
    Rule(None, "dense", dense.product, _DOT, "convert_element_type"),
    Rule("edge_sum", "sparse", messages.message_passing, "gather", "scatter-add", 4),
    Rule(None, "conv", kernel_gradients.kernel_gradient, _CONV),
    Rule(None, "conv", convolutions.padded, "pad", _CONV, 1),
    Rule(_CONV, "conv", convolutions.convolution, _CONV),
    Rule(None, "pool", pools.sum_gradient, "pad", _WINDOW, 1),
    Rule("reduce_window", "pool", pools.pool, f"reduce_window reduce_window_max {_WINDOW}"),
    Rule(_SCATTER, "pool", pools.maximum_gradient, _SCATTER),
    Rule(None, "norm", half_norms.sums, "square integer_pow mul", _SUM, 1),
    Rule(None, "norm", half_norms.affine, "sub", "add mul", 2),
    Rule(None, "random", random_bits.random_bits, "random_bits random_split random_fold_in"),
]
FUSING = [
    Rule("dot_product_attention", "attention", attention.attention, _DOT, _DOT, 20),
    Rule("cross_entropy", "loss", softmaxes.picked_logit, "logsumexp", "add sub", 1),
    Rule("cross_entropy", "loss", softmaxes.picked_log_probability, "log_softmax", "gather", 1),
    Rule("cross_entropy", "loss", softmaxes.weighted_log_probabilities, "log_softmax", _SUM, 3),
    Rule(None, "conv", epilogues.after_product, _CONV, _STEP, 10),
    Rule(None, "dense", epilogues.after_product, _DOT, _STEP, 10),
    Rule(None, "norm", epilogues.after_norm, "norm affine", _STEP, 6),
    Rule(None, "pool", pools.average, _WINDOW, "div mul", 1),
]
JOINING = [
    Rule(None, "conv", separable.block, _CONV),
    Rule(None, "conv", separable.gated, _CONV),
]
