"""Fused operators: what one declaration gives, and the kernels of layer and RMS normalisation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import CPU_LOWERINGS, assert_close, choices, form_of, on_cpu, quick_jit, run, uses_of
from operators import values

import jaxact
from jaxact.lowering._core.dispatch import CPU, Candidate
from jaxact.primitives._core import operator
from jaxact.primitives._core.fused import FusedOperator
from jaxact.shapes._core.axes import Abstract


def plain_logsumexp(x, weights):
    return jnp.log((jnp.exp(x) * weights[None]).sum(-1))


def declare_logsumexp(calls):
    """A weighted logsumexp over a matrix's rows. Its candidates note in `calls` that they ran."""

    def decomposition(x, weights):
        total = (jnp.exp(x) * jnp.broadcast_to(weights, x.shape)).sum(-1)
        return [jnp.log(total), total]

    def value(x, weights, *, save):
        calls.append("saving value" if save else "value")
        return decomposition(x, weights)[: 1 + save]

    def gradient(dy, x, weights, total, *, wanted):
        calls.append(f"gradient {wanted}")
        share = jnp.exp(x) * (dy / total)[..., None]
        cotangents = (
            share * jnp.broadcast_to(weights, x.shape),
            share.reshape(-1, x.shape[-1]).sum(0),
        )
        return [cotangents[i] for i in wanted]

    return FusedOperator(
        "logsumexp",
        decomposition=decomposition,
        shape_rule=lambda name, x, weights: [Abstract(x.axes[:-1], x.dtype)] * 2,
        saved=["total"],
        value=[Candidate("noted", value, CPU)],
        gradient=[Candidate("noted", gradient, CPU)],
    )


@pytest.fixture
def fused():
    before, calls = dict(operator.OPERATORS), []
    with on_cpu():
        yield declare_logsumexp(calls), calls
    operator.OPERATORS.clear()
    operator.OPERATORS.update(before)


X, WEIGHTS = np.float32(values((4, 3))), np.float32([0.5, 1, 2])


def summed(fn):
    return lambda *arrays: (fn(*arrays) ** 2).sum()


@pytest.mark.parametrize(
    "transform, candidates",
    [
        (lambda f: f, {"value"}),
        (lambda f: jax.grad(summed(f)), {"saving value", "gradient (0,)"}),
        (lambda f: jax.grad(summed(f), (0, 1)), {"saving value", "gradient (0, 1)"}),
        (lambda f: jax.jacrev(f, 1), {"saving value", "gradient (1,)"}),
        (lambda f: jax.hessian(summed(f), (0, 1)), {"saving value", "gradient (0, 1)"}),
        (
            lambda f: jax.jacrev(jax.jacfwd(jax.jacfwd(summed(f), 1))),
            {"saving value", "gradient (0,)"},
        ),
    ],
)
def test_candidates_serve_the_value_and_the_first_backward_pass(fused, transform, candidates):
    fn, calls = fused
    got, want = (quick_jit(transform(f))(X, WEIGHTS) for f in (fn, plain_logsumexp))
    assert_close(got, want)
    assert set(calls) == candidates


def test_the_decomposition_is_the_portable_lowering(fused):
    fn, calls = fused
    with jaxact.implementation("portable"):
        got, want = (
            quick_jit(jax.value_and_grad(summed(f), (0, 1)))(X, WEIGHTS)
            for f in (fn, plain_logsumexp)
        )
    assert_close(got, want)
    assert calls == []


def test_a_result_that_drops_an_axis_keeps_its_batch_sharded(fused):
    mesh = jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("batch")))
    with jax.set_mesh(mesh):
        compiled = quick_jit(lambda x: fused[0](x, jnp.asarray(WEIGHTS))).lower(x).compile()
    assert compiled(x).sharding.spec == jax.P("batch")
    assert "all-gather" not in compiled.as_text()


def exact(x, scale, bias, dy, eps, centered):
    """The value and the gradients by x, the scale and the bias, in float64."""
    x, scale, bias, dy = (np.asarray(a, np.float64) for a in (x, scale, bias, dy))

    def mean(a):
        return a.mean(-1, keepdims=True)

    deviation = x - centered * mean(x)
    spread = np.sqrt(mean(deviation**2) + eps)
    z, g = deviation / spread, dy * scale
    dx = (g - centered * mean(g) - z * mean(g * z)) / spread
    return z * scale + centered * bias, dx, (dy * z).sum(0), centered * dy.sum(0)


def with_gradients(eps, centered):
    def norm(x, scale, bias):
        return (
            jaxact.layer_norm(x, scale, bias, eps=eps)
            if centered
            else jaxact.rms_norm(x, scale, eps=eps)
        )

    def program(x, scale, bias, dy):
        y, pullback = jax.vjp(norm, x, scale, bias)
        return y, *pullback(dy)

    return program


@pytest.mark.parametrize("centered", [True, False], ids=["layer_norm", "rms_norm"])
@pytest.mark.parametrize("length", [3, 4, 7, 8, 13, 16, 31, 32, 47, 64, 65, 129, 257, 768, 4099])
def test_rows_of_any_length_size_and_offset(length, centered):
    rng = np.random.default_rng(length)
    sizes = np.array([1, 1, 1, 2.0**100, 2.0**-100, 2.0**124])[:, None]
    x = (rng.normal(size=(6, length)) + np.c_[[0, 3, 1e5, 0, 1e3, 0]]) * sizes
    x[1, 0] = 1e4  # The kernel measures from the first entry.
    args = [np.float32(a) for a in (x, *rng.normal(size=(2, length)), rng.normal(size=x.shape))]
    program = with_gradients(0, centered)
    assert {form_of(one)[1] for one in choices(uses_of(program, *args), "native")} == {"row_kernel"}
    (y, dx, *dparameters), want = run("native", program, *args), exact(*args, 0, centered)
    for row in range(len(x)):
        assert_close(y[row], want[0][row], 2**-22)
    # The last row's gradient is subnormal.
    assert_close((dx * sizes)[:-1], (want[1] * sizes)[:-1], 2**-21)
    assert_close(dparameters, want[2:], 2**-21)


@pytest.mark.parametrize("centered", [True, False], ids=["layer_norm", "rms_norm"])
def test_the_parameters_gradients_do_not_drift_over_many_rows(centered):
    x, dy = (
        np.tile(np.float32([1, 2, 4, 8, 9]), (200_000, 1)),
        np.full((200_000, 5), 0.7, np.float32),
    )
    args = x, np.ones(5, "f"), np.zeros(5, "f"), dy
    assert_close(
        run("native", with_gradients(1e-5, centered), *args)[2:],
        exact(*args, 1e-5, centered)[2:],
        2**-21,
    )


@pytest.mark.parametrize("lowering", CPU_LOWERINGS)
def test_eps_has_a_gradient(lowering):
    def total(eps):
        return (jaxact.layer_norm(np.float32([-1, 1]), eps=eps) * np.float32([0, 1])).sum()

    np.testing.assert_allclose(run(lowering, jax.grad(total), 3.0), -1 / 16, rtol=1e-6)


def test_the_backward_pass_keeps_x_and_four_numbers_a_row():
    x, scale = jnp.ones((6, 32), jnp.bfloat16), jnp.ones(32)
    pullback = jax.eval_shape(lambda *a: jax.vjp(jaxact.layer_norm, *a)[1], x, scale)
    kept = [(a.shape, a.dtype) for a in jax.tree.leaves(pullback) if a.shape[:1] == (6,)]
    assert sorted(kept) == [((6, 1), np.float32)] * 4 + [((6, 32), jnp.bfloat16)]


def test_per_example_gradients_do_not_call_the_kernel_once_for_each():
    x, scale = np.ones((256, 8), np.float32), np.ones(8, np.float32)
    for argument in 0, 1:
        fn = jax.vmap(jax.grad(summed(jaxact.rms_norm), argument), (0, None))
        with on_cpu():
            text = jax.jit(fn).lower(x, scale).as_text()
        assert text.count("@jaxact_row_norm_grad(") == 1 and "stablehlo.while" not in text


@pytest.mark.parametrize("norm", [jaxact.layer_norm, jaxact.rms_norm])
def test_a_norm_is_linear_in_its_scale_and_not_in_x(norm):
    (got,) = jax.linear_transpose(lambda scale: norm(X, scale), WEIGHTS)(X)
    assert_close(got, (norm(X) * X).sum(0))
    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(norm, X)(X)


@pytest.mark.parametrize("norm", [jaxact.layer_norm, jaxact.rms_norm])
def test_the_gradient_of_a_weak_type_is_weak(norm):
    assert jax.grad(lambda x: norm(x).sum())(jnp.full(8, 2.0)).weak_type
