"""The ways to compute an activation or its gradient, in the order in which they are asked."""

from collections.abc import Callable

from jax import Array

from jaxact.lowering._activations import cpu, native
from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._core.dispatch import Candidate


def for_formula(activation: Activation, formula: Callable[..., Array]) -> list[Candidate]:
    if activation.is_piecewise_linear:  # Best left for XLA to copy into whatever reads it.
        return [Candidate("portable", formula)]
    return [
        *([native.candidate(activation)] if activation.native else []),
        cpu.one_loop(formula),
        Candidate("portable", formula),
    ]
