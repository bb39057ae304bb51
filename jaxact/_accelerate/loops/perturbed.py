"""Keeps the zeros among a loop's tangents symbolic, so that what reads them needs no derivative."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


class Perturbed:
    """Learns which of a function's results have tangents. `jax.jvp` gives the others zeros."""

    def __init__(self) -> None:
        self.indices: list[int] = []

    def noted(self, results: Sequence[Array]) -> list[Array]:
        def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
            self.indices = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            return list(primals), list(tangents)

        identity = jax.custom_jvp(lambda *arrays: list(arrays))
        identity.defjvp(rule, symbolic_zeros=True)
        return identity(*results)

    def with_symbolic_zeros(self, results: Sequence[Array], tangents: Sequence[Array]) -> list[Any]:
        return [
            tangents[i] if i in self.indices else SymbolicZero(jax.typeof(y).to_tangent_aval())
            for i, y in enumerate(results)
        ]
