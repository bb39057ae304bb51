"""What it takes to declare an activation."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact.lowering._core.dispatch import Candidate


class Parameter(NamedTuple):
    """An argument such as elu's alpha, which may be an array and has a gradient."""

    name: str
    default: float


class Length(Enum):
    SHORT = auto()  # XLA's loop keeps up with memory.
    MEDIUM = auto()  # It keeps up with a kernel whose vectors are no wider than its own.
    LONG = auto()


class Formulas(NamedTuple):
    """Those that take the place of an activation's own. They are never differentiated."""

    value: Callable[..., Array] | None = None
    slope: Callable[..., Array] | None = None


@dataclass(frozen=True)
class Activation:
    """An activation's formulas, each a function of a float32 or float64 array.

    Attributes:
      name: its primitives are `jaxact_<name>` and `jaxact_<name>_grad`.
      value: f(x).
      slope: f'(x).
      curvature: f''(x), or None if f is piecewise linear. Higher derivatives differentiate this
        formula, so at 0 and at ±inf it must be right in its slope as well as its value.
      inline: f(x) in a few of JAX's operations, whose own derivatives are right at the kinks too.
      gpu: formulas for a GPU, if the others are too slow there, or miss their bounds without fused
        multiply-add and with a division that is 2 ULP off.
      gpu_half: short formulas for half precision on a GPU. They still take float32 arrays.
      parameter: what the formulas take after x, if anything.
      options: the names of the formulas' static keyword arguments.
      keeps_zero: whether f(0) = 0, so that a sparse array can stay sparse.
      keeps_integers: whether `value` only selects, and so is exact in any type.
      slope_from_output: whether `slope` gives the same for f(x) as for x. The backward pass then
        keeps the output, which the next layer keeps anyway.
      native: whether it has kernels, which tools/write_activation_kernels.py writes from `value`
        and `slope`.
      length: how many steps the formulas have, which decides where a kernel is faster than XLA.
      limits: the least and the largest value, if f only clamps x to them. Other operators' kernels
        can then apply it.
      aliases: other names under which `jaxact.activation` finds it.
      replaces: the name of the same function in `jax.nn`. `accelerate` swaps whatever computes
        that function's expression.
      jax_is_as_good: whether `inline` is within a few ULP on a CPU, and as fast as any other form.
        `accelerate` then keeps that value, and supplies only the derivatives.
      shared: a form whose value is as good, and whose work also serves the derivatives.
    """

    name: str
    value: Callable[..., Array]
    slope: Callable[..., Array]
    curvature: Callable[..., Array] | None
    inline: Callable[..., Array]
    gpu: Formulas | None = None
    gpu_half: Formulas | None = None
    parameter: Parameter | None = None
    options: tuple[str, ...] = ()
    keeps_zero: bool = False
    keeps_integers: bool = False
    slope_from_output: bool = False
    native: bool = False
    length: Length = Length.LONG
    limits: tuple[float, float] | None = None
    aliases: tuple[str, ...] = ()
    replaces: str | None = None
    jax_is_as_good: bool = False
    shared: Candidate | None = None

    @property
    def is_piecewise_linear(self) -> bool:
        return self.curvature is None

    def derivative(self, order: int, *arguments: Array | float, **options: object) -> Array:
        """The derivative along x, the first of the `arguments`, of any order from 1 up."""
        x, *parameter = arguments
        if order == 1:
            return self.slope(*arguments, **options)
        if self.curvature is None:
            return jnp.zeros_like(x)
        if order == 2:
            return self.curvature(*arguments, **options)

        def lower(x: Array) -> Array:
            return self.derivative(order - 1, x, *parameter, **options)

        return jax.jvp(lower, (x,), (jnp.ones_like(x),))[1]
