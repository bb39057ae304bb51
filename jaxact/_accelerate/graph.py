"""Who writes and who reads each variable of a jaxpr."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jaxact import _compat
from jaxact._accelerate.context import Context
from jaxact.primitives._core.reduced import is_reduced
from jaxact.shapes._core.sizes import is_empty, is_static, known_less

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)

BROADCAST = "an operand is broadcast, and would have to be written out in full"
# A copy of so few stays in the L1 cache, and is worth the accuracy of a swap.
FEW_VALUES = 2**12


def read_by(equations: Iterable[JaxprEqn]) -> list[Var]:
    return [atom for equation in equations for atom in equation.invars if isinstance(atom, Var)]


def live(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """The equations, less those that nothing needs."""
    needed, kept = {atom for atom in results if isinstance(atom, Var)}, []
    for equation in reversed(equations):
        if _compat.has_effects(equation) or not needed.isdisjoint(equation.outvars):
            needed.update(read_by([equation]))
            kept.append(equation)
    return kept[::-1]


def in_order(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Each equation waits until what it reads is there."""
    missing = {variable for equation in equations for variable in equation.outvars}
    ordered: list[JaxprEqn] = []
    waiting: list[JaxprEqn] = []

    def emit_if_ready(equation: JaxprEqn) -> bool:
        if is_ready := missing.isdisjoint(read_by([equation])):
            missing.difference_update(equation.outvars)
            ordered.append(equation)
        return is_ready

    for equation in equations:
        if emit_if_ready(equation):
            waiting = [earlier for earlier in waiting if not emit_if_ready(earlier)]
        else:
            waiting.append(equation)
    assert not waiting
    return ordered


class Forward(NamedTuple):
    """A swap that could be made, and whose backward pass the program may hold too."""

    stand_in: JaxprEqn  # Only its first result's derivative is looked for.
    equations: Sequence[JaxprEqn]  # Those that it covers.
    name: str | None = None  # For `explain`, if not that of the first equation.
    intermediates: Sequence[Var] = ()  # Those that only the backward pass may need.


class Graph:
    def __init__(
        self, equations: Sequence[JaxprEqn], results: Sequence[Any], context: Context
    ) -> None:
        self.context = context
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

    def between(self, operands: Sequence[Any], result: Var) -> list[JaxprEqn]:
        """The equations that compute `result` if the operands are given."""
        found: dict[int, JaxprEqn] = {}
        waiting, seen = [result], {atom for atom in operands if isinstance(atom, Var)}
        while waiting:
            if (variable := waiting.pop()) not in seen and variable in self.producers:
                seen.add(variable)
                found[id(self.producers[variable])] = self.producers[variable]
                waiting += read_by([self.producers[variable]])
        return sorted(found.values(), key=self.position)

    def needs(self, variables: Iterable[Var], given: Collection[Var], kept: Iterable[Any]) -> bool:
        """Whether the results, the effects or `kept` need any of them, once some are `given`."""
        wanted = self.results | {atom for atom in kept if isinstance(atom, Var)}
        waiting, seen = list(variables), set(given)
        while waiting:
            if (variable := waiting.pop()) not in seen:
                seen.add(variable)
                readers = self.readers.get(variable, [])
                if variable in wanted or any(map(_compat.has_effects, readers)):
                    return True
                waiting += [y for reader in readers for y in reader.outvars]
        return False

    def is_broadcast(self, atom: Any) -> bool:
        """Whether it repeats a smaller array, and to more than a few values."""
        producer = self.producers.get(atom) if isinstance(atom, Var) else None
        if producer is None or producer.primitive is not primitives.broadcast_in_dim_p:
            return False
        source: Any = producer.invars[0]
        return known_less(source.aval.size, atom.aval.size) and known_less(
            FEW_VALUES, atom.aval.size
        )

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


def is_supported(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    # float64 from a local `enable_x64` block would be narrowed here, outside that block.
    return dtype in _FLOATS and dtype == jax.dtypes.canonicalize_dtype(dtype)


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
