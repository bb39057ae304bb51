"""Checks on the operands of a call: their number, shapes and types."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.sizes import Shape


class Shaped(Protocol):
    """An array, or anything else with a shape and a type."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


class Arity(NamedTuple):
    """The names of a primitive's operands."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    def check(self, name: str, operands: Sequence[Shaped]) -> None:
        if not 0 <= len(operands) - len(self.required) <= len(self.optional):
            names = ", ".join([*self.required, *(f"optionally {x}" for x in self.optional)])
            raise ShapeError(
                f"{name}: expected {len(self.required)} operands ({names}), got {len(operands)}."
            )


@functools.cache
def arity_of(rule: Callable[..., object]) -> Arity | None:
    """The operands of a shape rule: its positional parameters after the primitive's name.

    None if it takes `*operands`, which it must then count itself.
    """
    parameters = inspect.signature(rule).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    operands = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    return Arity(
        required=tuple(p.name for p in operands if p.default is p.empty),
        optional=tuple(p.name for p in operands if p.default is not p.empty),
    )


def expect(
    name: str, argument: str, operand: Shaped, shape: Shape, dtype: DTypeLike | None = None
) -> None:
    """Checks an operand's shape and, if one is given, its type."""
    if tuple(operand.shape) != tuple(shape):
        raise ShapeError(f"{name}: {argument} must have shape {shape}, got {operand.shape}.")
    if dtype is not None:
        expect_type(name, argument, operand, dtype)


def expect_type(name: str, argument: str, operand: Shaped, dtype: DTypeLike) -> None:
    if operand.dtype != dtype:
        raise ShapeError(
            f"{name}: {argument} must have type {np.dtype(dtype)}, got {operand.dtype}."
        )


def expect_kind(name: str, kind: type, **operands: Shaped) -> None:
    """Checks that the operands' types are of a kind such as `np.inexact`."""
    for argument, operand in operands.items():
        if not jnp.issubdtype(operand.dtype, kind):
            raise ShapeError(
                f"{name}: {argument} must have some {kind.__name__} type, got {operand.dtype}."
            )


def check_broadcasts(name: str, argument: str, shape: Shape, target: Shape) -> None:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(size not in (1, full) for size, full in pairs):
        raise ShapeError(
            f"{name}: {argument} has shape {shape}, which does not broadcast to {target}."
        )
