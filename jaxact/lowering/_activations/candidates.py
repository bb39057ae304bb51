"""The ways to compute an activation or its gradient, in the order in which they are asked."""

from collections.abc import Callable
from functools import partial

from jax import Array

from jaxact.lowering._activations import cpu, gpu, native, portable
from jaxact.lowering._activations.declaration import Activation, Length
from jaxact.lowering._core.dispatch import Candidate


def for_formula(activation: Activation, formula: Callable[..., Array]) -> list[Candidate]:
    """`formula` takes a declaration and then the operands."""
    plain = partial(formula, activation)
    own = [] if activation.shared is None else [activation.shared]
    if activation.jax_is_as_good and formula is portable.value:
        own.append(cpu.jax_formula(activation.inline))
    kernels = [native.candidate(activation)] if activation.native else []
    # A short formula is best left for XLA to copy into whatever reads it.
    loops = [] if activation.length is Length.SHORT else [cpu.one_loop(plain)]
    return [
        *own,
        *kernels,
        *loops,
        *gpu.candidates(activation, formula),
        Candidate("portable", plain),
    ]
