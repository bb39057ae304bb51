"""The ways to compute each primitive of pooling, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._pooling import (
    gathers,
    inline,
    lazy_rescue,
    mirrored,
    native,
    one_pass,
    portable,
    tiny,
    unrolled,
)

SUM = [
    *native.SUM,
    tiny.SUM,
    lazy_rescue.SUM,
    one_pass.SUM,
    Candidate("portable", portable.sum_pool),
]
SUM_GRADIENT = [
    *native.SUM_GRADIENT,
    tiny.SUM_GRADIENT,
    unrolled.row_by_row(portable.sum_pool_gradient),
    mirrored.SUM_GRADIENT,
    inline.SUM_GRADIENT,
    unrolled.whole_window(portable.sum_pool_gradient),
    Candidate("portable", portable.sum_pool_gradient),
]

MAX = [
    *native.MAX,
    Candidate("portable", portable.max_pool),
]
ARGMAX = [
    *native.ARGMAX,
    unrolled.row_by_row(portable.argmax),
    unrolled.whole_window(portable.argmax),
    Candidate("portable", portable.argmax),
]
MAX_TANGENT = [
    unrolled.row_by_row(portable.max_pool_tangent),
    unrolled.whole_window(portable.max_pool_tangent),
    Candidate("portable", portable.max_pool_tangent),
]
MAX_GRADIENT = [
    *native.MAX_GRADIENT,
    unrolled.row_by_row(portable.max_pool_gradient),
    unrolled.whole_window(portable.max_pool_gradient),
    Candidate("portable", portable.max_pool_gradient),
]

LP = [
    unrolled.small_window(portable.lp_pool),
    Candidate("portable", portable.lp_pool),
]
LP_TANGENT = [
    unrolled.small_window(portable.lp_pool_tangent),
    Candidate("portable", portable.lp_pool_tangent),
]
LP_GRADIENT = [
    unrolled.small_window(portable.lp_pool_gradient),
    Candidate("portable", portable.lp_pool_gradient),
]

BINS = [Candidate("portable", gathers.adaptive_bins)]
BINS_GRADIENT = [Candidate("portable", gathers.adaptive_bins_gradient)]

UNPOOL = [Candidate("portable", gathers.unpool)]
UNPOOL_GRADIENT = [Candidate("portable", gathers.unpool_gradient)]
