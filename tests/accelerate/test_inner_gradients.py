"""Gradients that are taken inside the function that `accelerate` wraps."""

import cProfile
import functools
import pstats
import runpy
from collections import Counter
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import ROOT, assert_close, in_turns, quick_jit, uses_of
from hypothesis import given, settings, strategies as st
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, Mesh, PartitionSpec as P
from operators import values

import jaxact
from jaxact import accelerate

WINDOWED = ("conv_general_dilated", "reduce_window", "select_and_scatter")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def operators(fn, *args):
    return Counter(use.operator.name for use in uses_of(fn, *args))


def assert_same(fn, *args, tolerance=1e-5):
    assert_close(*quick_jit(lambda *args: (accelerate(fn)(*args), fn(*args)))(*args), tolerance)


def assert_no_window_is_left(fn, *args):
    program = str(jax.make_jaxpr(accelerate(fn))(*args))
    assert not [name for name in WINDOWED if name in program]


def conv(x, kernel, stride=1, **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=numbers, **options
    )


def network(weights, x):
    kernel, depthwise, scale = weights
    x = jax.nn.silu(conv(x, kernel) + scale)
    norm = nn.BatchNorm(use_running_average=False)
    variables = {
        "params": {"scale": scale, "bias": 2 * scale},
        "batch_stats": {"mean": scale, "var": scale},
    }
    y, _ = norm.apply(variables, conv(x, depthwise, feature_group_count=4), mutable=True)
    x = x + jax.nn.softplus(y)
    x = nn.avg_pool(nn.max_pool(jax.nn.relu6(x), (3, 3), (2, 2), "SAME"), (2, 2), (2, 2))
    x = jnp.tanh(x) + nn.LayerNorm().apply({"params": variables["params"]}, x)
    return jax.nn.log_softmax(jax.nn.gelu(x))[..., 0].sum()


WEIGHTS, IMAGES = (normal(3, 3, 2, 4), normal(3, 3, 1, 4), normal(4)), normal(4, 8, 8, 2)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_a_gradient_gets_the_operators_of_the_wrapped_loss(wrap):
    gradient = jax.grad(wrap(network))
    outside = operators(jax.grad(accelerate(network)), WEIGHTS, IMAGES)
    assert operators(accelerate(gradient), WEIGHTS, IMAGES) == outside
    assert not jaxact.explain(accelerate(gradient), WEIGHTS, IMAGES).left
    assert_same(gradient, WEIGHTS, IMAGES)


@pytest.mark.thorough
@pytest.mark.parametrize("library", ["linen", "equinox"])
def test_a_gpt_s_training_step_is_swapped_whole(library, monkeypatch):
    bench = ROOT / "bench"
    monkeypatch.syspath_prepend(bench)
    gpt = runpy.run_path(str(bench / "gpt.py"))
    sizes = gpt["Sizes"](layers=2, width=16, heads=2, length=12, vocabulary=20)
    params, apply = gpt["LIBRARIES"][library](sizes)
    text = np.random.default_rng(0).integers(20, size=(2, 13))
    loss = functools.partial(gpt["loss"], apply)

    found = operators(accelerate(jax.grad(loss)), params, text)
    wanted = {"layer_norm": 5, "dot_product_attention": 2, "gelu": 2, "cross_entropy": 1}
    assert {name: found[f"{name}_grad"] for name in wanted} == wanted
    got, want = (quick_jit(fn)(params, text) for fn in (accelerate(jax.grad(loss)), jax.grad(loss)))
    assert_close(*(ravel_pytree(tree)[0] for tree in (got, want)), 1e-5)


def test_a_residual_norm_after_a_reshape():
    def loss(x):
        x = x.reshape(4, 16, 8)
        return jnp.sin(x + jax.nn.standardize(x)).sum()

    assert "layer_norm_grad" in operators(accelerate(jax.grad(loss)), IMAGES)
    assert_same(jax.grad(loss), IMAGES)


@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_transformer_s_kernels_run_under_explicit_sharding(place):
    def loss(scale, x):
        x = nn.LayerNorm().apply({"params": {"scale": scale, "bias": scale}}, x)
        x = jax.nn.dot_product_attention(x, x, x, is_causal=True)
        return -(jax.nn.softmax(x) ** 2).sum()

    fast = accelerate(jax.grad(loss)) if place == "inside" else jax.grad(accelerate(loss))
    scale, x = normal(32), normal(2, 64, 4, 32)
    want = quick_jit(jax.grad(loss))(scale, x)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2])):
        args = jax.device_put((scale, x), (P(), P("i")))
        records = jaxact.explain(fast, *args, platform="cpu")
        assert [record.implementation for record in records] == ["native"] * 6
        assert_close(quick_jit(fast)(*args), want, 1e-5)


def scanned(weights, x):
    return lax.scan(lambda total, x: (total + network(weights, x[None]), None), 0.0, x)[0]


def per_device(gradient):
    mesh = Mesh(jax.devices("cpu")[:2], "i", axis_types=AxisType.Auto)
    return jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("i")), out_specs=P())


def two_steps(weights, x):
    first = jax.grad(network)(weights, x)
    return jax.grad(network)(jax.tree.map(lambda w, g: w - g / 1024, weights, first), x)


@pytest.mark.parametrize(
    "gradient",
    [
        pytest.param(jax.grad(scanned), id="scan"),
        pytest.param(jax.grad(jax.checkpoint(network)), id="checkpoint"),
        pytest.param(lambda w, x: jax.vmap(partial(jax.grad(network), w))(x[:, None]), id="vmap"),
        pytest.param(lambda w, x: per_device(jax.grad(network))(w, x), id="shard_map"),
        pytest.param(two_steps, id="two steps"),
    ],
)
@pytest.mark.many_cases
def test_no_convolution_or_pool_is_left_in(gradient):
    assert_no_window_is_left(gradient, WEIGHTS, IMAGES)
    assert operators(accelerate(gradient), WEIGHTS, IMAGES)["conv_kernel_grad"] >= 2
    assert_same(gradient, WEIGHTS, IMAGES, tolerance=1e-4)


@settings(max_examples=40)
@given(st.data())
def test_gradient_convolutions_without_their_forward_pass(data):
    def each_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))
    spatial, first = "HW"[:rank], data.draw(st.booleans())
    layout = f"NC{spatial}" if first else f"N{spatial}C"
    inputs, outputs = (groups * data.draw(st.integers(2, 3)) for _ in range(2))
    size, steps = each_axis(7, 9), each_axis(1, 3)
    stride, spread = (steps, None) if data.draw(st.booleans()) else ((1,) * rank, steps)
    layer = partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding=list(zip(each_axis(-1, 4), each_axis(-1, 4), strict=True)),
        lhs_dilation=spread,
        rhs_dilation=each_axis(1, 2),
        dimension_numbers=(layout, f"{spatial}IO", layout),
        feature_group_count=groups,
    )
    x = normal(2, inputs, *size) if first else normal(2, *size, inputs)
    kernel = normal(*each_axis(1, 3), inputs // groups, outputs)
    dy = normal(*jax.eval_shape(layer, x, kernel).shape)

    def gradients(x, kernel, dy):
        by_data = jax.linear_transpose(lambda x: layer(x, kernel), x)(dy)
        return by_data, jax.linear_transpose(lambda kernel: layer(x, kernel), kernel)(dy)

    if data.draw(st.booleans()):
        gradients, x, dy = (
            jax.vmap(gradients, (0, None, 0)),
            np.stack([x, -2 * x]),
            np.stack([dy] * 2),
        )
    assert_no_window_is_left(gradients, x, kernel, dy)
    assert operators(accelerate(gradients), x, kernel, dy)["conv_kernel_grad"] == 1 or first
    assert_same(gradients, x, kernel, dy)


@pytest.mark.parametrize("padding", ["VALID", "SAME", [(0, 0), (2, 1), (0, 1), (0, 0)]], ids=str)
@pytest.mark.parametrize(("start", "combine"), [(-np.inf, lax.max), (0.0, lax.add)])
def test_pooling_gradients_without_their_forward_pass(padding, start, combine):
    def pool(x):
        return lax.reduce_window(x, start, combine, (1, 3, 2, 1), (1, 2, 3, 1), padding)

    x = np.round(normal(2, 8, 9, 3))  # With ties.
    y, pullback = jax.vjp(pool, x)
    assert_no_window_is_left(pullback, y)
    assert any(name.endswith("pool_grad") for name in operators(accelerate(pullback), y))
    assert_same(pullback, normal(*y.shape))


def test_a_first_gradient_has_jaxact_s_accuracy():
    np.testing.assert_allclose(accelerate(jax.grad(jnp.tanh))(10.0), 8.244614e-9, 1e-6)
    loss = partial(optax.softmax_cross_entropy_with_integer_labels, labels=jnp.int32(0))
    gradient = accelerate(jax.grad(loss))(jnp.array([21.0, 1.0]))
    np.testing.assert_allclose(gradient, [-2.061154e-9, 2.061154e-9], 1e-6)


@pytest.mark.parametrize(
    "fn, derivative",
    in_turns(
        [jnp.tanh, jax.nn.softplus, jax.nn.gelu],
        [lambda f: jax.grad(jax.grad(f)), jax.jacfwd, jax.hessian],
    ),
)
def test_explain_says_where_jax_s_rule_stays(fn, derivative):
    x = jnp.float32(1.5)
    explanation = jaxact.explain(accelerate(derivative(fn)), x)
    assert any("jax.grad(accelerate(f))" in left.reason for left in explanation.left)
    assert "keeps JAX's rule" in str(explanation)
    assert not jaxact.explain(derivative(accelerate(fn)), x).left
    assert_same(derivative(fn), x)


def recurrent(w, x):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), x[0], x)[0].sum()


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_a_gradient_that_loses_a_swap_warns_once(wrap):
    fast = accelerate(wrap(jax.grad(recurrent)))
    with pytest.warns(UserWarning, match=r"cannot swap tanh.*test_inner_gradients.py") as caught:
        for length in 3, 3, 5:
            jax.eval_shape(fast, normal(4, 4), normal(length, 4))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_no_warning_where_nothing_is_lost():
    def with_frozen_features(w, x):
        return jnp.tanh(jnp.tanh(lax.stop_gradient(x)) @ w).sum()

    def twice(w, x):
        return sum((jax.nn.softmax(x @ w) * x**n).sum() for n in (1, 2))

    outside = jax.grad(accelerate(recurrent))
    for fn in outside, *(accelerate(jax.grad(f)) for f in (with_frozen_features, twice)):
        assert operators(fn, normal(4, 4), normal(3, 4))


@pytest.mark.thorough
def test_the_work_grows_in_step_with_the_layers():
    def calls(layers):
        def loss(w, x):
            for _ in range(layers):
                x += jnp.tanh(jax.nn.standardize(x) @ w)
            return x.sum()

        profile = cProfile.Profile()
        profile.runcall(jax.eval_shape, accelerate(jax.grad(loss)), normal(4, 4), normal(3, 4))
        return pstats.Stats(profile).total_calls

    calls(2)  # Fills the caches.
    assert calls(80) < 2.2 * calls(40)


def test_weights_that_are_read_elsewhere_keep_their_gradient():
    def loss(q, v):
        weights = jax.nn.softmax(q @ q.T)
        return jnp.sin(weights @ v).sum() + (weights**2).sum()

    q, v = (values(shape).astype(np.float32) / 4 for shape in [(5, 3), (5, 2)])
    gradient = jax.grad(loss, (0, 1))
    assert set(operators(accelerate(gradient), q, v)) == {"softmax", "softmax_grad"}
    assert_same(gradient, q, v)


def test_a_user_s_own_rule_is_kept():
    @jax.custom_vjp
    def straight_through(x):
        return jnp.tanh(x)

    straight_through.defvjp(lambda x: (jnp.tanh(x), None), lambda _, dy: (dy,))
    assert accelerate(jax.grad(straight_through))(jnp.float32(3)) == 1


def test_the_step_can_be_differentiated_again_and_passes_jax_s_checks():
    def sharpness(wrap, weights):
        return optax.tree.norm(wrap(jax.grad(smooth))(weights), squared=True)

    def smooth(weights):
        return jax.nn.log_softmax(jnp.tanh(conv(IMAGES, weights, 2)))[..., 0].mean()

    with jax.enable_checks(True):
        got = quick_jit(jax.grad(partial(sharpness, accelerate)))(WEIGHTS[0])
    assert_close(got, quick_jit(jax.grad(partial(sharpness, lambda f: f)))(WEIGHTS[0]), 1e-5)
