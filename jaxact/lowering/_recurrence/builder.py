"""Writes a program, value by value. A value is copied to a register only when one is needed."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxact.lowering._recurrence.program import (
    Instruction,
    Matrix,
    Opcode,
    Program,
    Strides,
    with_shared_registers,
)


class InOperand(NamedTuple):
    operand: int
    strides: Strides


class Columns(NamedTuple):
    """A row's value: some columns of a register or of an operand."""

    home: int | InOperand
    width: int
    start: int = 0
    stride: int = 1  # 0 repeats one column.

    def cut(self, start: int, width: int) -> "Columns":
        return self._replace(start=self.start + start * self.stride, width=width)

    def spread(self, width: int) -> "Columns":
        """Itself if it has that width, or else its one column so many times."""
        return self if width == self.width else self._replace(width=width, stride=0)


class Builder:
    def __init__(self) -> None:
        self._widths: list[int] = []
        self._matrices: list[Matrix] = []
        self._before: list[Instruction] = []
        self._each_step: list[Instruction] = []
        self._after: list[Instruction] = []
        self._copies: dict[Columns, int] = {}
        self._carries: list[int] = []

    def carry(self, first: Columns) -> Columns:
        """A register that starts with an operand's value, and that `update` sets for each step."""
        carry = self._new(first.width)
        self._before.append(_move(first, carry))
        self._carries.append(carry)
        return self._whole(carry)

    def entrywise(
        self, operation: Opcode, *operands: Columns, numbers: tuple[int, ...] = ()
    ) -> Columns:
        width = max(x.width for x in operands)
        return self._emit(operation, width, [x.spread(width) for x in operands], numbers)

    def product(self, data: Columns, matrix: Matrix) -> Columns:
        if matrix not in self._matrices:
            self._matrices.append(matrix)
        return self._emit(Opcode.PRODUCT, matrix.columns, [data], (self._matrices.index(matrix),))

    def joined(self, parts: Sequence[Columns]) -> Columns:
        target, start = self._new(sum(part.width for part in parts)), 0
        for part in parts:
            source = part if isinstance(part.home, int) else self._whole(self._register(part))
            self._each_step.append(_move(source, target, start))
            start += part.width
        return self._whole(target)

    def store(self, value: Columns, result: int, strides: Strides, *, is_last: bool) -> None:
        """In each step, or for a carry after the last one."""
        store = Instruction(Opcode.STORE, None, (self._register(value),), (result, 0, *strides))
        (self._after if is_last else self._each_step).append(store)

    def update(self, values: Sequence[Columns]) -> None:
        """Ends the step, and gives each carry its next value."""
        changed = {
            carry: self.joined([value]) if value.home in self._carries else value
            for carry, value in zip(self._carries, values, strict=True)
            if value != self._whole(carry)
        }
        self._each_step += [_move(value, carry) for carry, value in changed.items()]

    def program(self, steps: int, is_reversed: bool, rows: int) -> Program:
        code = self._before, self._each_step, self._after
        return with_shared_registers(
            Program(steps, is_reversed, rows, self._widths, self._matrices, *code)
        )

    def _new(self, width: int) -> int:
        self._widths.append(width)
        return len(self._widths) - 1

    def _whole(self, register: int) -> Columns:
        return Columns(register, self._widths[register])

    def _register(self, value: Columns) -> int:
        """One that holds just this value."""
        if isinstance(value.home, int) and value == self._whole(value.home):
            return value.home
        if value not in self._copies:
            self._copies[value] = self._new(value.width)
            is_fixed = isinstance(value.home, InOperand) and value.home.strides.step == 0
            part = self._before if is_fixed else self._each_step
            part.append(_move(value, self._copies[value]))
        return self._copies[value]

    def _emit(
        self,
        operation: Opcode,
        width: int,
        operands: Sequence[Columns],
        numbers: tuple[int, ...],
    ) -> Columns:
        sources, target = tuple(map(self._register, operands)), self._new(width)
        self._each_step.append(Instruction(operation, target, sources, numbers))
        return self._whole(target)


def _move(value: Columns, target: int, start: int = 0) -> Instruction:
    """Only a register's columns can go to a later `start`."""
    if isinstance(value.home, int):
        numbers = start, value.start, value.width, value.stride
        return Instruction(Opcode.COPY, target, (value.home,), numbers)
    operand, (step, row, column) = value.home
    place = operand, value.start * column, step, row, value.stride * column
    return Instruction(Opcode.LOAD, target, (), place)
