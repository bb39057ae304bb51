"""Fused operators: what one declaration gives, and what layer and RMS normalisation get by it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import CPU_LOWERINGS, assert_close, on_cpu, quick_jit, run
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
