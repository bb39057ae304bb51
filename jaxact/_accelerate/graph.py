"""Who writes and who reads each variable of a jaxpr."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxact import _compat
from jaxact.primitives._core.reduced import is_reduced
from jaxact.shapes._core.sizes import is_empty, is_static


def read_by(equations: Iterable[JaxprEqn]) -> list[Var]:
    return [atom for equation in equations for atom in equation.invars if isinstance(atom, Var)]


class Graph:
    def __init__(self, equations: Sequence[JaxprEqn], results: Sequence[Any]) -> None:
        self.results = {atom for atom in results if isinstance(atom, Var)}
        self.producers = {v: equation for equation in equations for v in equation.outvars}
        self._positions = {id(equation): i for i, equation in enumerate(equations)}
        self.readers: dict[Var, list[JaxprEqn]] = {}
        for equation in equations:
            for variable in read_by([equation]):
                self.readers.setdefault(variable, []).append(equation)

    def position(self, equation: JaxprEqn) -> int:
        return self._positions[id(equation)]

    def sole_reader(self, variable: Var) -> JaxprEqn | None:
        """The equation that reads a variable, if nothing else needs it."""
        readers = self.readers.get(variable, [])
        return readers[0] if len(readers) == 1 and variable not in self.results else None

    def constant(self, atom: Any) -> Any:
        """The value of a literal, also after the casts that `shard_map` adds; or else None."""
        if isinstance(atom, Literal):
            return atom.val
        cast = self.producers.get(atom)
        casts = ("convert_element_type", *_compat.CASTS_TO_VARYING)
        if cast is None or cast.primitive.name not in casts or atom.aval.shape:
            return None
        value = self.constant(cast.invars[0])
        return None if value is None else np.asarray(value).astype(atom.aval.dtype)


def is_plain(*atoms: Any) -> bool:
    """Whether equations on these may be merged. In half precision, each one's result is rounded."""
    return all(
        aval.dtype == np.float32
        and is_static(*aval.shape)
        and not is_empty(aval.shape)
        and not aval.sharding.mesh.explicit_axes
        and not is_reduced(aval)
        for aval in (atom.aval for atom in atoms)
    )
