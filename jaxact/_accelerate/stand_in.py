"""The primitive that marks the place of a swap.

JAX's own interpreter evaluates the marked jaxpr. That keeps name scopes and source locations, and
runs each swap in its equation's own context, such as the mesh of a `shard_map`. No stand-in
outlives the evaluation.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, Var

from jaxact.lowering._core.setting import chosen_at, current_setting, use_setting


class StandIn(Primitive):
    """Binding it calls `run`, under the implementation that was in force at `place`."""

    multiple_results = True

    def __init__(self, place: JaxprEqn, run: Callable[..., Sequence[Any]]) -> None:
        super().__init__("swapped")
        self._place, self._run, self._chosen = place, run, chosen_at(place)

    def bind(self, *operands: Any) -> Sequence[Any]:
        setting = current_setting()
        with use_setting(setting._replace(implementation=self._chosen or setting.implementation)):
            return self._run(*operands)

    def equation(self, operands: Sequence[Any], results: Sequence[Var]) -> JaxprEqn:
        return self._place.replace(
            primitive=self, invars=list(operands), outvars=list(results), params={}
        )
