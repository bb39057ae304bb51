"""The tuned ways to compute LRN. It is a fused operator, so its decomposition comes after them."""

from jaxact.lowering._lrn import closed_form, native

VALUE = [native.VALUE]
GRADIENT = [native.GRADIENT, closed_form.GRADIENT]
