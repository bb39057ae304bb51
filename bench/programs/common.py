"""How a program is declared, and what several of them share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

Function: TypeAlias = Callable[..., Any]
Wrap: TypeAlias = Callable[[Function], Function]


class Job(NamedTuple):
    """A function to `jit`, given `accelerate` or the identity, and its arguments."""

    function: Callable[[Wrap], Function]
    args: Sequence[Any]


class Program(NamedTuple):
    build: Callable[[], Job]
    is_held_out: bool  # No rule or threshold may be tuned on it.
    is_float64: bool
    is_chaotic: bool  # Roundings change its course, so that results cannot be compared.


PROGRAMS: dict[str, Program] = {}


def program(
    name: str, *, held_out: bool = False, float64: bool = False, chaotic: bool = False
) -> Callable[[Callable[[], Job]], Callable[[], Job]]:
    def register(build: Callable[[], Job]) -> Callable[[], Job]:
        PROGRAMS[name] = Program(build, held_out, float64, chaotic)
        return build

    return register


def whole(fn: Function, *args: Any) -> Job:
    """`accelerate` goes around all of it."""
    return Job(lambda wrap: wrap(fn), args)


def normal(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape))


def integers(limit: int, *shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(shape).integers(limit, size=shape), np.int32)


def random_like(shapes: Any, spread: float = 0.05) -> Any:
    """Weights for a model that was only traced, which saves compiling its initialisers."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, spread, x.shape), x.dtype), shapes)


def adam_step(loss: Function) -> Function:
    """`(params, state, *data) -> (loss, params, state)`."""

    def step(params: Any, state: Any, *data: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(params, *data)
        updates, state = optax.adam(1e-3).update(gradient, state)
        return value, optax.apply_updates(params, updates), state

    return step


def training(loss: Function, params: Any, *data: Any) -> Job:
    """A step of Adam, with `accelerate` around the step."""
    return whole(adam_step(loss), params, optax.adam(1e-3).init(params), *data)


def training_by_recipe(loss: Callable[[Wrap], Function], params: Any, *data: Any) -> Job:
    """A step of Adam, with `accelerate` where the manual puts it."""
    return Job(lambda wrap: adam_step(loss(wrap)), (params, optax.adam(1e-3).init(params), *data))


def perceptron_weights(*widths: int) -> list[tuple[Array, Array]]:
    pairs = zip(widths, widths[1:], strict=False)
    return [(normal(m, n) / m**0.5, 0.1 * normal(n)) for m, n in pairs]


def perceptron(weights: Any, x: Array, activation: Function = jnp.tanh) -> Array:
    for matrix, bias in weights[:-1]:
        x = activation(x @ matrix + bias)
    return x @ weights[-1][0] + weights[-1][1]
