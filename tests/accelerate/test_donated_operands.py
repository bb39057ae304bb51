"""Calls that donate an array, inside a wrapped function that runs eagerly."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from harness import assert_close, on_cpu
from jax import lax
from plain_jax import normal, operators

from jaxact import accelerate


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    with on_cpu():
        yield


DONORS = {
    "jit": jax.jit(lambda a: a * 0.5, donate_argnums=0),
    "jit with a swap": jax.jit(jnp.tanh, donate_argnums=0),
    "of an alias": lambda a: DONORS["jit"](lax.stop_gradient(a)),
    "in a checkpoint": jax.checkpoint(lambda a: DONORS["jit"](a)),
    "device_put": lambda a: jax.device_put(a, donate=True),
}


def product_first(donor, x, w):
    y, w = x @ w, donor(w)
    return jax.nn.relu(y), w


def product_and_later_bias(donor, x, w):
    y = x @ w
    return jax.nn.relu(y + donor(w)[0])


def scores_first(donor, x, w):
    scores = x @ w.T
    return jax.nn.softmax(scores) @ donor(w)


def forward_pass_first(donor, x, w):
    y, pullback = jax.vjp(jax.nn.sigmoid, w)
    return donor(w), pullback(x)


@pytest.mark.parametrize("donor", DONORS)
@pytest.mark.parametrize(
    "fn", [product_first, product_and_later_bias, scores_first, forward_pass_first]
)
def test_an_operand_is_read_before_it_is_donated(fn, donor):
    fn, args = partial(fn, DONORS[donor]), (normal(8, 8), normal(8, 8))
    assert operators(fn, *args)
    assert_close(accelerate(fn)(*map(jnp.array, args)), fn(*map(jnp.array, args)), 2e-5)


def test_a_donation_after_the_last_read_still_frees_the_buffer():
    w = jnp.ones((8, 8))
    accelerate(lambda x, w: (jax.nn.relu(x @ w), DONORS["jit"](w)))(normal(8, 8), w)
    assert w.is_deleted()
