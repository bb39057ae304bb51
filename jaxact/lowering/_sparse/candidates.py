"""The ways to compute a sparse product, in the order in which they are asked."""

from jaxact.lowering._core.dispatch import Candidate
from jaxact.lowering._sparse import native, portable

EDGE_SUM = [native.EDGE_SUM, Candidate("portable", portable.edge_sum)]
EDGE_DOTS = [native.EDGE_DOTS, Candidate("portable", portable.edge_dots)]
ENTRY_ROWS = [native.ENTRY_ROWS, Candidate("portable", portable.entry_rows)]
