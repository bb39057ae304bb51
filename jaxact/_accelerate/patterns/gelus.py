"""The patterns of both gelus."""

from dataclasses import replace

import jax
from jax import Array

from jaxact._accelerate.patterns.language import Match, Pattern, Read, Swap
from jaxact.primitives._activations.registry import FOLLOWING


def _pattern(approximate: bool) -> Pattern:
    gelu = replace(FOLLOWING["gelu"], options=(("approximate", approximate),))

    def swap(match: Match) -> Swap:
        x = match.operands["x"]

        def run(read: Read) -> list[Array]:
            return [gelu(x.value(read).astype(match.widest_type("x")))]

        is_alone = x.atoms == match.result and x.source_type == match.dtype
        return Swap(run, [x.atoms], activation=gelu if is_alone else None)

    return Pattern("gelu", "activation", lambda x: jax.nn.gelu(x, approximate), swap)


PATTERNS = [_pattern(approximate=True), _pattern(approximate=False)]
