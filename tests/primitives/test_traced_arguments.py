"""Numbers that may be traced: they act as concrete ones do, and have right derivatives."""

from functools import partial

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import LOWERINGS, assert_close, in_turns, quick_jit, run

import jaxact

ROW = np.float32([1, 3, 2, 3])
NORMS = [
    lambda x, eps: jaxact.layer_norm(x, eps=eps),
    lambda x, eps: jaxact.layer_norm(x[:, None], axis=0, eps=eps)[:, 0],
    lambda x, eps: jaxact.batch_norm(x[:, None], eps=eps)[0][:, 0],
    lambda x, eps: jaxact.group_norm(x[None], 1, eps=eps)[0],
]
PARAMETRIC = [jaxact.leaky_relu, jaxact.elu, jaxact.celu]


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_traced_eps_of_0_normalises_tiny_data(lowering):
    def program(x, eps):
        return [norm(x, eps) for norm in NORMS], jaxact.rms_norm(x, eps=eps)

    got = run(lowering, program, np.float32([1e-19, 3e-19]), np.float32(0))
    assert_close(got, ([np.array([-1.0, 1])] * 4, np.array([1, 3]) / np.sqrt(5)))


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_temperature_of_0_is_greedy(lowering):
    def program(x, traced):
        y, pullback = jax.vjp(lambda x, t: jaxact.softmax(x, temperature=t), x, traced)
        return (
            jaxact.softmax(x, temperature=0.0),
            y,
            jaxact.mx.softmax(x, temperature=0),
            jaxact.log_softmax(x, temperature=0),
            *pullback(x),
        )

    x = np.float32([[1, 3, 2], [3, 3, 2], [0, 2e-38, -np.inf]])
    p = np.array([[0, 1, 0], [0.5, 0.5, 0], [0, 1, 0]])
    with np.errstate(divide="ignore"):
        assert_close(run(lowering, program, x, np.float32(0)), (p, p, p, np.log(p), 0 * p, 0.0))


@pytest.mark.parametrize(
    "fn, dtype", [(jaxact.softmax, jnp.bfloat16), (jaxact.log_softmax, np.float32)]
)
def test_a_new_temperature_is_not_compiled_again(fn, dtype, caplog):
    x = jnp.asarray(ROW, dtype)

    def step(temperature):
        return fn(x, temperature=temperature), jax.vjp(partial(fn, temperature=temperature), x)[1](
            x
        )

    step(0.5)
    with jax.log_compiles():
        y, _ = step(0.25)
    assert not caplog.records
    np.testing.assert_array_equal(y, fn(4 * x))


@pytest.mark.parametrize("fn", PARAMETRIC)
def test_a_nan_reaches_the_parameter_s_gradient(fn):
    assert np.isnan(jax.grad(lambda p: fn(jnp.array([np.nan, -1.0]), p).sum())(0.25))


@pytest.mark.parametrize("alpha", [0, 0.0, np.float32(0), [1, 0], np.zeros(2), jnp.zeros])
def test_celu_refuses_any_known_alpha_of_0(alpha):
    with pytest.raises(ValueError, match="celu: alpha must not be 0"):
        jaxact.celu([1.0, -1.0], alpha(()) if callable(alpha) else alpha)


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.sampled_from(
        [
            *NORMS,
            lambda x, eps: jaxact.rms_norm(x, eps=eps),
            lambda x, t: jaxact.softmax(x, temperature=t),
            lambda x, slope: jaxact.leaky_relu(-x, slope),
            lambda x, alpha: jaxact.elu(-x, alpha),
        ]
    ),
    st.sampled_from([0.0, 2.0**-120, 2.0**-66, 2.0**-17, 1.0, 2.0**70]),
    st.integers(-100, 50),
)
def test_traced_and_concrete_numbers_agree(fn, number, exponent):
    x = ROW * np.float32(2.0**exponent)
    concrete, traced = quick_jit(lambda x, traced: (fn(x, number), fn(x, traced)))(x, number)
    assert np.isfinite(concrete).all()
    np.testing.assert_allclose(traced, concrete, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_slopes_by_a_parameter_at_its_extremes(lowering):
    def program(slope, temperature):
        def probabilities(t):
            return jaxact.softmax(ROW[:3], temperature=t)

        mixed = jax.grad(jax.grad(jaxact.leaky_relu, 0), 1)(-2.0, slope)
        return mixed, jax.jacrev(probabilities)(temperature), jax.jacfwd(probabilities)(temperature)

    got = run(lowering, program, np.float32(0), np.float32(1e-20))
    assert_close(got, (1.0, np.zeros(3), np.zeros(3)), 0)


@pytest.mark.thorough
@hypothesis.settings(max_examples=100)
@hypothesis.given(
    st.sampled_from(
        [
            *PARAMETRIC,
            lambda x, t: jaxact.softmax(jnp.stack([x, 0.0]), temperature=t)[0],
            lambda x, eps: jaxact.layer_norm(jnp.stack([x, 1.0, 4.0]), eps=eps)[0],
        ]
    ),
    st.sampled_from([-30.0, -2.0, -0.25, 0.5]),
    st.sampled_from([0.0, 1e-20, 0.5, 3.0]),
)
def test_mixed_derivatives_do_not_depend_on_the_order(fn, x, parameter):
    hypothesis.assume(fn is not jaxact.celu or parameter != 0)
    orders = [
        outer(inner(fn, first), 1 - first)
        for first in (0, 1)
        for outer, inner in ((jax.grad, jax.grad), (jax.jacfwd, jax.grad))
    ]
    first, *others = quick_jit(lambda *point: [order(*point) for order in orders])(x, parameter)
    assert np.isfinite(first)
    assert_close(others, [first] * 3, 1e-5)


@pytest.mark.parametrize("lowering, dtype", in_turns(LOWERINGS, [np.float32, jnp.bfloat16]))
def test_celu_has_its_limits_for_a_traced_alpha(lowering, dtype):
    x = np.array([-np.inf, -1, -1e-30, 0, 2], dtype)

    def derivatives(x, alpha):
        return jax.vmap(jax.value_and_grad(jaxact.celu, (0, 1)), (0, None))(x, alpha)

    for zero in 0.0, -0.0:
        y, (slope, by_alpha) = run(lowering, derivatives, x, np.array(zero, dtype))
        assert_close((y, slope, by_alpha), (np.maximum(x, 0), x >= 0, -1.0 * (x < 0)), 0)
    y, (slope, by_alpha) = run(lowering, derivatives, x[1:], np.array(np.inf, dtype))
    assert_close((y, slope, by_alpha), (x[1:], np.ones(4), np.zeros(4)), 0)


def test_celu_has_that_limit_however_it_is_reached():
    x, alpha = np.float32([-1, -1]), np.float32([0, 1])
    for celu in jaxact.celu, jaxact.accelerate(jax.nn.celu):
        assert_close(jax.jit(celu)(x, alpha), np.array([0, np.expm1(-1)]))
    with jaxact.implementation("inline"):
        assert jax.jit(jaxact.celu)(-1.0, 0.0) == 0
    assert jax.jit(jax.hessian(jaxact.celu))(-1.0, 0.0) == 0
