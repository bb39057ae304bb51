"""The ways to compute an activation or its gradient, in the order in which they are asked."""

from collections.abc import Callable
from functools import partial

from jax import Array

from jaxact.lowering._activations import cpu, gpu, native
from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._core.dispatch import Candidate


def for_formula(activation: Activation, formula: Callable[..., Array]) -> list[Candidate]:
    """`formula` takes a declaration and then the operands."""
    plain = partial(formula, activation)
    kernels = [native.candidate(activation)] if activation.native else []
    # A piecewise linear formula is best left for XLA to copy into whatever reads it.
    loops = [] if activation.is_piecewise_linear else [cpu.one_loop(plain)]
    return [*kernels, *loops, *gpu.candidates(activation, formula), Candidate("portable", plain)]
