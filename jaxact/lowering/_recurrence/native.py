"""Runs a program through the kernel in src/recurrence.cc."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._native import machine
from jaxact.lowering._native.call import call_kernel
from jaxact.lowering._recurrence.program import Instruction, Program

_MOST_SOURCES, _MOST_NUMBERS = 3, 5
# Weights are read in whole vectors, of at most so many.
_MOST_LANES = 16
# Each thread reads all the weights in each step. Beyond its own cache, that takes as long as
# multiplying them by a few rows, or by twice as many unless they are packed.
_LEAST_ROWS_EACH = 2
# Beyond the shared cache, it takes far longer.
_MOST_WEIGHTS = 2**22


def why_not(program: Program) -> str | None:
    """Why it cannot run, or would be slower than products whose threads share the weights out."""
    for matrix in () if program.packs else program.matrices:
        if matrix.terms_are_adjacent or matrix.columns % _MOST_LANES:
            return "its weights would have to be packed, which takes more memory than its stacks"
    own = machine.current()
    has_few_rows = program.rows < _LEAST_ROWS_EACH * (1 if program.packs else 2) * own.cores
    if program.weights > (2 * own.l2_floats if has_few_rows else _MOST_WEIGHTS):
        return "the weights are too many for each thread to read them all"
    return None


def run(
    program: Program, operands: Sequence[Array], results: Sequence[ShapeDtypeStruct]
) -> list[Array]:
    def words(one: Instruction) -> list[int]:
        sources = [*one.sources, *[0] * (_MOST_SOURCES - len(one.sources))]
        numbers = [*one.numbers, *[0] * (_MOST_NUMBERS - len(one.numbers))]
        return [one.operation, one.target or 0, *sources, *numbers]

    tables: dict[str, Sequence[Sequence[int]]] = {
        "operands": [(x.dtype == np.bool_, x.size) for x in operands],
        "results": [(y.dtype == np.bool_, math.prod(y.shape)) for y in results],
        "registers": [(width,) for width in program.widths],
        "matrices": program.matrices,
        "before": list(map(words, program.before)),
        "each_step": list(map(words, program.each_step)),
        "after": list(map(words, program.after)),
    }
    return call_kernel(
        "recurrence",
        operands,
        results,
        steps=program.steps,
        reversed=program.is_reversed,
        rows=program.rows,
        packs=program.packs,
        **{f"{name}_count": len(table) for name, table in tables.items()},
        **{name: [int(word) for row in table for word in row] for name, table in tables.items()},
    )
