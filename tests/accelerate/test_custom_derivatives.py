"""Users' own derivative rules hold under `accelerate`, also where they close over its values."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from harness import assert_close, in_turns, on_cpu
from jax import lax
from plain_jax import assert_same, assert_same_with_gradients, gradient, normal, operators

from jaxact import accelerate


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    with on_cpu():
        yield


def with_slope(slope, fn=lambda x: x):
    ruled = jax.custom_jvp(fn)
    ruled.defjvps(lambda tangent, *_: slope * tangent)
    return ruled


def test_a_rule_on_a_cotangent_holds():
    def fn(c, x):
        return jax.vjp(jnp.tanh, x)[1](with_slope(-1)(c))[0]

    assert jax.grad(accelerate(fn))(1.0, 0.0) == -1


@pytest.mark.parametrize(
    "layer, identity",
    in_turns(
        [jnp.tanh, jax.nn.softplus, jax.nn.softmax, jax.nn.standardize], [lambda x: x, jnp.real]
    ),
)
def test_values_that_differ_only_in_their_rules_are_kept_apart(layer, identity):
    def fn(c, x):
        ruled = [with_slope(slope, identity) for slope in (-1, 3)]
        _, pullback = jax.vjp(layer, x)
        by_cotangent = [pullback(jnp.sin(one(c)))[0] for one in (identity, *ruled)]
        by_point = [jax.vjp(layer, one(x))[1](c)[0] for one in ruled]
        return jnp.stack([*by_cotangent, *by_point])

    assert_same(fn, normal(3, 4), normal(3, 4), outside=partial(gradient, argnums=(0, 1)))


def masked_backward(x):
    mask = x > 0

    @jax.custom_vjp
    def gate(y):
        return y

    gate.defvjp(lambda y: (gate(y), None), lambda _, c: (c * mask,))
    return jnp.tanh(gate(x))


def masked_tangent(x):
    mask = jax.nn.sigmoid(x) > 0.4
    return jnp.tanh(with_slope(mask.astype(x.dtype))(x))


def masked_residual(x):
    @jax.custom_vjp
    def gate(y, count):
        return y * count, count

    gate.defvjp(
        lambda y, count: ((y * count, count), weights * y),
        lambda saved, cotangents: (cotangents[0] * saved * made_later, None),
    )
    weights = jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)
    y, _ = gate(jnp.tanh(x), jnp.int32(2))
    made_later = y > 0
    return y


def masked_in_a_checkpoint(x):
    return jnp.tanh(jax.checkpoint(with_slope((x > 0).astype(x.dtype), jnp.sin))(x))


def masked_custom_gradient(x):
    mask = x > 0
    return jnp.tanh(jax.custom_gradient(lambda y: (y * mask, lambda c: c * ~mask))(x))


CLOSURES = [
    masked_backward,
    masked_tangent,
    masked_residual,
    masked_in_a_checkpoint,
    masked_custom_gradient,
    jax.vmap(jax.vmap(masked_tangent)),
]


@pytest.mark.parametrize("fn", CLOSURES)
def test_a_rule_may_close_over_values_of_the_function(fn):
    x = normal(2, 4)
    assert "jaxact_tanh" in operators(fn, x)
    assert_same_with_gradients(fn, x)
    assert_same(fn, x, outside=lambda fn: gradient(accelerate(fn)))
    assert_close(gradient(accelerate(fn))(x), gradient(fn)(x))


@pytest.mark.parametrize("fn", [masked_backward, masked_tangent])
def test_such_a_rule_has_higher_derivatives(fn):
    assert_same(fn, normal(8), outside=lambda fn: gradient(gradient(fn)))


@pytest.mark.parametrize("inner", [jax.jit, lambda fn: lambda x: lax.map(fn, x[None])])
def test_such_a_rule_in_an_inner_program_sees_each_call_s_values(inner):
    def fn(x):
        gate = with_slope(x > 0)
        return inner(lambda y: jnp.tanh(gate(y)))(x)

    for x in normal(2, 8):
        assert_close(gradient(accelerate(fn))(x), gradient(fn)(x))


def test_a_rule_that_raises_is_no_obstacle_to_the_value():
    def fn(x):
        mask, gate = x > 0, jax.custom_vjp(lambda y: y)
        gate.defvjp(lambda y: (y, None), lambda *_: mask.no_such_method())
        return jnp.tanh(gate(x))

    assert_same(fn, normal(8))
