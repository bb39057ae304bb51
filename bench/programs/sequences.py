"""Hidden Markov models and recurrent networks."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from programs.common import (
    Job,
    Wrap,
    integers,
    normal,
    program,
    training,
    training_by_recipe,
    whole,
)


def _log_likelihood(logits: Array, emissions: Array) -> Array:
    transitions = jax.nn.log_softmax(logits)

    def step(alpha: Array, emission: Array) -> tuple[Array, None]:
        return jax.nn.logsumexp(alpha[:, None] + transitions, 0) + emission, None

    return jax.nn.logsumexp(lax.scan(step, emissions[0], emissions[1:])[0])


@program("HMM's forward pass")
def _hmm() -> Job:
    return whole(_log_likelihood, normal(32, 32), normal(2000, 32))


@program("HMM's training", held_out=True)
def _hmm_training() -> Job:
    def loss(logits: Array, emissions: Array) -> Array:
        return -jax.vmap(_log_likelihood, (None, 0))(logits, emissions).mean()

    return training_by_recipe(lambda wrap: wrap(loss), normal(12, 12), normal(16, 300, 12))


@program("LSTM's training (Flax)")
def _lstm() -> Job:
    import flax.linen as nn

    model = nn.Sequential([nn.Embed(96, 64), nn.RNN(nn.OptimizedLSTMCell(256)), nn.Dense(96)])
    text = integers(96, 32, 65)

    def loss(params: Any, text: Array) -> Array:
        logits = model.apply(params, text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    return training(loss, jax.jit(model.init)(jax.random.key(0), text), text)


@program("GRU's training, by the recipe (Haiku)", held_out=True)
def _gru() -> Job:
    import haiku as hk

    def forward(x: Array) -> Array:
        core = hk.GRU(96)
        return hk.Linear(1)(hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0])

    def loss(wrap: Wrap, params: Any, x: Array) -> Array:
        return jnp.mean((hk.transform(wrap(forward)).apply(params, None, x) - x[..., :1]) ** 2)

    x = normal(100, 24, 8)
    params = jax.jit(hk.transform(forward).init)(jax.random.key(0), x)
    return training_by_recipe(lambda wrap: partial(loss, wrap), params, x)
