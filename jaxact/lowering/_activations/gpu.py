"""An activation by the formulas that its declaration has for a GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jax import Array

from jaxact.lowering._activations.declaration import Activation, Formulas
from jaxact.lowering._core.dispatch import GPU, Candidate, Declines, Target, accepts_all
from jaxact.shapes._core.operands import Shaped


def candidates(activation: Activation, formula: Callable[..., Array]) -> list[Candidate]:
    """`formula` takes a declaration and then the operands."""

    def using(name: str, formulas: Formulas, declines: Declines) -> Candidate:
        value, slope = formulas.value or activation.value, formulas.slope or activation.slope
        run = partial(formula, replace(activation, value=value, slope=slope))
        return Candidate(name, run, GPU, declines)

    half, full = activation.gpu_half, activation.gpu
    return [
        *([] if half is None else [using("short_formula", half, _declines_wide)]),
        *([] if full is None else [using("gpu_formula", full, accepts_all)]),
    ]


def _declines_wide(target: Target, x: Shaped, *_: Shaped, **__: object) -> str | None:
    return None if x.dtype.itemsize <= 2 else f"it has too few digits for {x.dtype}"
