"""A recurrent loop as a program for src/recurrence.cc.

The rows of such a loop never meet, so a program says what happens to one row. A *register* holds
some columns of it as floats, with 1 and 0 for true and false.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Opcode(enum.IntEnum):
    """src/instructions.h has the same numbers. The comments give an instruction's `numbers`."""

    LOAD = 0  # The operand, an offset and its strides.
    STORE = enum.auto()  # The same of a result.
    COPY = enum.auto()  # The first columns of the target and the source, the width, and the stride.
    PRODUCT = enum.auto()  # The matrix.
    VALUE = enum.auto()  # The activation.
    SLOPE = enum.auto()  # The same. The sources are a cotangent and the activation's operand.
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    LESS = enum.auto()
    AT_MOST = enum.auto()
    EQUAL = enum.auto()
    SELECT = enum.auto()  # The sources are a condition, and the values for false and for true.


class Instruction(NamedTuple):
    operation: Opcode
    target: int | None
    sources: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()


class Strides(NamedTuple):
    """Those of an array, with 0 for an axis that it lacks."""

    step: int
    row: int
    column: int


class Matrix(NamedTuple):
    operand: int
    terms: int
    columns: int
    terms_are_adjacent: bool


class Program(NamedTuple):
    steps: int
    is_reversed: bool
    rows: int
    widths: Sequence[int]  # Of the registers.
    matrices: Sequence[Matrix]
    before: Sequence[Instruction]
    each_step: Sequence[Instruction]
    after: Sequence[Instruction]
    packs: bool = True  # Otherwise the weights are read where they lie.

    @property
    def weights(self) -> int:
        return sum(matrix.terms * matrix.columns for matrix in self.matrices)


def with_shared_registers(program: Program) -> Program:
    """The same, but a step reuses a register once its value is dead, while that is in the cache."""
    kept = [one.target for one in program.before if one.target is not None]
    names = {register: i for i, register in enumerate(kept)}
    widths = [program.widths[register] for register in kept]
    last_use = {register: i for i, one in enumerate(program.each_step) for register in one.sources}
    free: dict[int, list[int]] = {}

    def release(registers: Sequence[int]) -> None:
        for register in registers:
            free.setdefault(program.widths[register], []).append(names[register])

    for i, one in enumerate(program.each_step):
        dead = [r for r in dict.fromkeys(one.sources) if last_use[r] == i and r not in kept]
        may_overwrite = one.operation not in (Opcode.COPY, Opcode.PRODUCT)
        release(dead if may_overwrite else [])
        if one.target is not None and one.target not in names:
            width = program.widths[one.target]
            if not free.get(width):
                free[width] = [len(widths)]
                widths.append(width)
            names[one.target] = free[width].pop()
        release([] if may_overwrite else dead)

    def renamed(part: Sequence[Instruction]) -> list[Instruction]:
        return [
            one._replace(
                target=None if one.target is None else names[one.target],
                sources=tuple(names[register] for register in one.sources),
            )
            for one in part
        ]

    return program._replace(
        widths=widths,
        before=renamed(program.before),
        each_step=renamed(program.each_step),
        after=renamed(program.after),
    )
