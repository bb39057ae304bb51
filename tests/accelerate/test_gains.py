"""`accelerate` swaps only for a gain. It adds no copy, and keeps a value of JAX's that is good."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, on_cpu, quick_jit, temporary_bytes
from jax import lax
from jax.sharding import PartitionSpec as P
from plain_jax import assert_same, gradient, normal, struct

import jaxact
from jaxact import accelerate, explain
from jaxact._accelerate.context import Report, reporting_to
from jaxact.lowering._activations import shared_tanh


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    with on_cpu():
        yield


def forms(fn, *args):
    return {record.form for record in explain(fn, *args)}


# Values that stay JAX's.


@pytest.mark.parametrize("fn", [jnp.tanh, jax.nn.sigmoid, partial(jax.nn.logsumexp, axis=0)])
def test_the_value_is_jax_s_where_no_form_is_faster(fn):
    x = 3 * normal(24, 24)
    assert forms(accelerate(fn), x) == {"jax_formula"}
    assert_close(quick_jit(accelerate(fn))(x), quick_jit(fn)(x), 1e-7)


@pytest.mark.parametrize("rows", [4, 20, 3000, 40_000])
def test_such_a_logsumexp_keeps_its_special_rows_and_its_second_derivative(rows):
    fn, x = accelerate(partial(jax.nn.logsumexp, axis=1)), np.full((rows, 2), -np.inf, np.float32)
    x[1], x[2], x[3] = [0, -40], [np.inf, 0], [np.nan, 0]
    np.testing.assert_allclose(quick_jit(fn)(x)[:4], [-np.inf, 0, np.inf, np.nan], atol=1e-17)
    slopes = quick_jit(jax.grad(lambda x: fn(x)[:2].sum()))(x)
    np.testing.assert_allclose(slopes[:2], [[0, 0], [1, np.exp(-40)]], 1e-6)
    curvature = quick_jit(jax.grad(lambda x: jax.grad(lambda x: fn(x)[1])(x)[1, 0]))(x)
    np.testing.assert_allclose(curvature[1], [np.exp(-40), -np.exp(-40)], 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(3, 5), (12, 12), (90, 100)])
@pytest.mark.parametrize("implementation", ["auto", "xla", "portable"])
def test_a_small_logsumexp_s_backward_pass_only_multiplies(shape, axis, implementation):
    fn, x = partial(jax.nn.logsumexp, axis=axis), 3 * normal(*shape)
    dy = normal(shape[1 - axis])
    with jaxact.implementation(implementation):
        _, pullback = jax.vjp(accelerate(fn), x)
    assert "exponential" not in jax.jit(lambda f, dy: f(dy)).lower(pullback, dy).as_text()
    assert_close(pullback(dy)[0], jax.vjp(fn, x)[1](dy)[0], 1e-6)


def derivatives(fn, x):
    """The value, as a derivative's forward pass gives it, and three derivatives."""
    found = []
    for _ in range(3):
        value, slope = jax.jvp(fn, (x,), (jnp.ones_like(x),))
        found = found or [value]
        found.append(slope)
        fn = partial(lambda fn, x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1], fn)
    return found


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="The reference needs more digits.")
@pytest.mark.parametrize("fn, rate", [(jnp.tanh, 1), (jax.nn.sigmoid, 2)])
def test_a_float64_value_and_its_derivatives_share_one_kernel_call(fn, rate):
    rng = np.random.default_rng(0)
    sizes = [rng.uniform(0, 3, 50_000), rng.uniform(3, 353, 5000), 10 ** rng.uniform(-150, 0, 5001)]
    half = np.concatenate(sizes) * rng.choice([-1, 1], 60_001)
    y, slope = np.tanh(np.longdouble(half)), np.cosh(np.longdouble(half)) ** -2
    exact = [y, slope, -2 * y * slope, (4 * y * y - 2 * slope) * slope]
    if rate == 2:
        exact = [
            1 / (1 + np.exp(-2 * np.longdouble(half))),
            *(exact[n] / 2 ** (n + 1) for n in (1, 2, 3)),
        ]
    program = partial(derivatives, accelerate(fn))
    with jax.enable_x64(True):
        compiled = jax.jit(program).lower(rate * half).compile()
        got = jax.device_get(compiled(rate * half))
        special = jax.device_get(jax.jit(program)(np.repeat([0, np.inf, -np.inf, np.nan], 64)))
    assert compiled.as_text().count('custom_call_target="jaxact_tanh_core"') == 1
    for values, wanted, bound in zip(got, exact, (5, 4, 8), strict=False):
        assert np.max(abs(values - wanted) / np.spacing(abs(np.float64(wanted)))) <= bound
    np.testing.assert_allclose(got[3], np.float64(exact[3]), rtol=0, atol=1e-14)
    limits = [0, 1, -1] if rate == 1 else [0.5, 1, 0]
    np.testing.assert_array_equal(special[0][::64], [*limits, np.nan])
    np.testing.assert_array_equal(special[1][::64], [1 / rate**2, 0, 0, np.nan])


def test_the_float64_kernel_finds_each_example_of_a_vmap():
    with jax.enable_x64(True):
        x = np.float64(normal(3, 300))
        got = quick_jit(jax.vmap(shared_tanh.TANH.run))(x)
    np.testing.assert_allclose(got, np.tanh(x), 1e-14)


def in_a_scan(fn):
    return lambda x: lax.map(jax.checkpoint(jax.vmap(fn)), x)


def on_shards(fn):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    return jax.shard_map(fn, mesh=mesh, in_specs=P("d"), out_specs=P("d"))


@pytest.mark.parametrize("around", [in_a_scan, on_shards])
def test_those_forms_under_transformations(around):
    def fn(x):
        return jax.nn.logsumexp(jnp.tanh(x) + jax.nn.sigmoid(x), -1)

    with jax.enable_x64(True):
        x = np.float64(normal(2, 3, 10, 10))
        assert forms(gradient(around(accelerate(fn))), x) >= {"shared_kernel"}
        assert_same(fn, x, outside=lambda fn: gradient(gradient(around(fn))), tolerance=1e-13)


# Memory.


@pytest.mark.parametrize(
    "fn", [jnp.tanh, jax.nn.relu, jax.nn.gelu, lambda x: jax.nn.softmax(x) * jnp.arange(128.0)]
)
def test_a_sum_of_two_small_arrays_is_not_written_out(fn):
    def pairs(a, b):
        return fn(a[:, None] + b).sum(-1)

    got, want = (temporary_bytes(f, *[struct(256, 128)] * 2) for f in (accelerate(pairs), pairs))
    assert got <= want + 2**20


def test_its_derivative_is_jaxact_s_all_the_same():
    def total(a, b):
        return jax.nn.sigmoid(a[:, None] + b).sum()

    a, b = np.full(1100, 20, np.float32), np.zeros(1000, np.float32)
    (left,) = explain(accelerate(total), a, b).left
    assert "Only its derivatives" in left.reason
    for slope in jax.grad(accelerate(total)), accelerate(jax.grad(total)):
        np.testing.assert_allclose(quick_jit(slope)(a, b), 2.061154e-6, 1e-4)


def test_a_float64_log_softmax_needs_no_more_memory():
    with jax.enable_x64(True):
        x, fn = struct(1024, 1024, dtype=np.float64), jax.nn.log_softmax
        assert temporary_bytes(accelerate(fn), x) <= temporary_bytes(fn, x) + 2**20


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.many_cases
@pytest.mark.parametrize("batch, group", [(1, 1), (1, 2), (3, 1)])
@pytest.mark.parametrize("heads", [1, 4])
def test_a_decoding_step_does_not_copy_its_cache(layout, batch, group, heads):
    def step(keys, values, query, new, t):
        update = partial(lax.dynamic_update_slice_in_dim, start_index=t, axis=layout.index("s"))
        keys, values = update(keys, new), update(values, -new)
        k, v = (jnp.repeat(x, group, layout.index("h")) for x in (keys, values))
        scores = jnp.where(
            jnp.arange(1024) <= t, jnp.einsum(f"bthd,{layout}->bhts", query, k), -1e9
        )
        return keys, values, jnp.einsum(f"bhts,{layout}->bthd", jax.nn.softmax(scores), v)

    cache, new = (
        struct(*({"b": batch, "s": s, "h": heads, "d": 64}[c] for c in layout)) for s in (1024, 1)
    )
    args = cache, cache, struct(batch, 1, heads * group, 64), new, struct(dtype=np.int32)
    assert forms(accelerate(step), *args) == {"decoding_kernel"}
    assert temporary_bytes(accelerate(step), *args, donate_argnums=(0, 1)) < cache.size


@pytest.mark.parametrize(
    "shape, kernel, dtype, is_swapped",
    [
        ((1, 1, 64, 64), (1, 1, 3, 3), np.float32, False),
        ((1, 1, 64, 64), (1, 1, 9, 9), np.float32, True),
        ((1, 1, 16, 16, 16), (1, 1, 3, 3, 3), np.float32, False),
        ((1, 8, 16, 16), (8, 8, 3, 3), np.float64, False),
        ((1, 8, 16, 16), (8, 1, 3, 3), np.float64, True),
    ],
)
def test_stencils_and_float64_convolutions_stay_unless_they_win(shape, kernel, dtype, is_swapped):
    def fn(x, k):
        strides, groups = (1,) * (x.ndim - 2), shape[1] // kernel[1]
        return lax.conv_general_dilated(x, k, strides, "SAME", feature_group_count=groups)

    with jax.enable_x64(dtype == np.float64):
        explanation = explain(
            accelerate(fn), struct(*shape, dtype=dtype), struct(*kernel, dtype=dtype)
        )
    assert bool(explanation) == is_swapped != bool(explanation.left)


# Calls outside `jit`.


def test_a_jitted_function_is_traced_once_and_keeps_its_options():
    traces = []

    @partial(jax.jit, static_argnames="power", donate_argnums=0)
    def fn(x, power):
        traces.append(power)
        return jnp.tanh(x) ** power

    fast, partly = accelerate(fn), accelerate(partial(fn, power=2))
    fast(jnp.ones(3), 2), partly(jnp.ones(3))
    x, y = jnp.ones(3), jnp.ones(3)
    with jax.no_tracing(True):
        results = fast(x, 2), partly(y)
    assert traces == [2, 2] and x.is_deleted()
    assert_close(results, (np.full(3, np.tanh(1) ** 2),) * 2)
    assert [record.operator for record in explain(fast, jnp.ones(3), 3)] == ["jaxact_tanh"]


@pytest.mark.parametrize("inner", [jnp.tanh, jnp.sin])
def test_no_closure_is_stale(inner):
    factors = [1.0]

    def fn(x):
        return inner(x) * factors[-1]

    jitted = jax.jit(fn)
    fast, fast_jitted, x = accelerate(fn), accelerate(jitted), jnp.ones(3)
    for forget in lambda: None, jitted.clear_cache, jax.clear_caches:
        factors.append(2 * factors[-1])
        forget()
        assert_close([fast(x), fast_jitted(x), jitted(x)], [fn(x)] * 3)


# Tables of sines and cosines.


def rotated(x, frequencies):
    angles = jnp.arange(x.shape[1])[:, None] * frequencies
    cos, sin = (2 * f(angles)[:, None].astype(x.dtype) for f in (jnp.cos, jnp.sin))
    return x * cos + jnp.roll(x, 16, -1) * sin


def test_a_broadcast_sine_is_computed_once_with_the_same_bits():
    args = normal(2, 48, 6, 32), normal(32)
    text = jax.jit(accelerate(rotated)).lower(*args).compile().as_text()
    loops = [loop for loop in text.split("\n\n") if "sine(" in loop]
    assert loops and not any("[2,48,6,32]" in loop for loop in loops)

    def broadcast(x):
        return jnp.broadcast_to(jnp.sin(x), (200, 32))

    x = jnp.asarray(args[1]).at[:4].set(jnp.array([-0.0, np.inf, np.nan, 1e30]))
    np.testing.assert_array_equal(jax.jit(accelerate(broadcast))(x), jax.jit(broadcast)(x))


def test_a_table_has_its_derivatives():
    def loss(x, frequencies):
        return (rotated(x, frequencies) ** 3).mean()

    args, both = (normal(2, 48, 6, 32), normal(32) / 48), partial(jax.grad, argnums=(0, 1))
    want = quick_jit(both(loss))(*args)
    assert_close(quick_jit(both(accelerate(loss)))(*args), want, 1e-5)
    assert_close(quick_jit(accelerate(both(loss)))(*args), want, 1e-5)


def test_other_sines_are_left_as_they_are():
    def is_fenced(fn, *args):
        return "reduce_precision" in str(jax.make_jaxpr(fn)(*args))

    large = normal(2, 48, 6, 32), normal(32)
    assert is_fenced(accelerate(rotated), *large)
    assert not is_fenced(accelerate(rotated, skip="activation"), *large)
    assert not is_fenced(accelerate(rotated), normal(1, 200, 1, 32), normal(32))
    with reporting_to(Report("cuda")):
        assert not is_fenced(accelerate(rotated), *large)
