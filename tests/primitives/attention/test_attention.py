"""Attention: its bounds, what it rules out, and its memory."""

import re
from functools import partial
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_calls import (
    assert_within_bounds,
    heads,
    random_call,
    value_and_gradients,
    with_gradients,
)
from harness import assert_close, choices, form_of, in_turns, on_cpu, quick_jit, run, uses_of
from jax import lax
from jax.sharding import AxisType, PartitionSpec as P
from references.attention import Truth, allowed_pairs

import jaxact
from jaxact import _compat
from jaxact.lowering._attention import cudnn
from jaxact.lowering._native import library, machine

LOWERINGS = ["native", "portable"]
attention = jaxact.dot_product_attention


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.many_cases
def test_random_calls_are_within_the_bounds(seed, lowering):
    arrays, dy, options = random_call(np.random.default_rng(seed))
    dtype = [np.float32, jnp.bfloat16, np.float32, np.float16][seed % 4]
    assert_within_bounds(lowering, [x.astype(dtype) for x in arrays], dy.astype(dtype), **options)


@pytest.mark.parametrize("lowering", [*LOWERINGS, "gpu"])
@pytest.mark.parametrize("lead", [1, 8, 20, 60])
def test_nothing_cancels_in_a_confident_row(lead, lowering):
    rng = np.random.default_rng(lead)
    *arrays, dy = heads(rng, (), 70, 150, 2, 1, 8)
    bias = np.float32(lead + 5) * (np.arange(150) == rng.integers(150, size=(2, 70, 1)))
    assert_within_bounds(lowering, [*arrays, bias], dy, precision="highest")


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("queries, keys", [(1, 20_000), (8, 20_000), (20_000, 8)])
def test_long_sums_of_like_terms_are_within_the_bounds(queries, keys, lowering):
    query, key, value, dy = heads(np.random.default_rng(0), (), queries, keys, 1, 1, 4)
    assert_within_bounds(lowering, [query / 100, key, abs(value) + 1], abs(dy) + 1)


@pytest.mark.parametrize("shape", [(2, 4, 200, 200), (4, 200, 200), (2, 1, 200, 200), (200, 200)])
def test_heads_and_examples_that_share_a_bias_add_up_its_gradient(shape):
    rng = np.random.default_rng(0)
    *arrays, dy = heads(rng, (2,), 200, 200, 4, 2, 32)
    assert_within_bounds("native", [*arrays, rng.standard_normal(shape, np.float32)], dy)


@pytest.mark.parametrize("bias", [None, (2, 700, 130), (1, 1, 130)])
def test_the_gradients_do_not_depend_on_the_number_of_threads(bias, monkeypatch):
    rng = np.random.default_rng(0)
    query, key, value, dy = heads(rng, (3,), 700, 130, 2, 2, 24)
    arrays = [4 * query, key, value, bias and rng.standard_normal(bias, np.float32)]
    results = []
    for threads in 1, 2, 64:
        monkeypatch.setattr(machine, "cores", lambda threads=threads: threads)
        jax.clear_caches()
        results.append(value_and_gradients("native", arrays, dy, is_causal=True))
    for other in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[0])


@pytest.mark.parametrize("seed", [0, 3, 5, 6])
@pytest.mark.many_cases
def test_blocks_of_queries_give_the_same_as_the_whole(seed):
    rng = np.random.default_rng(seed)
    queries, keys = rng.integers(100, 200), rng.integers(6000, 7000)
    *arrays, dy = heads(rng, (2,), queries, keys, 4, 2, 3)
    arrays.append(rng.standard_normal((queries if seed % 2 else 1, keys), np.float32))
    options = [
        {"local_window_size": (30, 3000)},
        {"mask": rng.random((2, 1, queries, 1)) < 0.8},
        {"is_causal": True, "query_seq_lengths": [queries, 70]},
        {},
    ][seed // 2]
    assert_within_bounds("portable", arrays, dy, **options)


RULES = {
    "mask": {"mask": np.arange(100) % 3 != 1},
    "rows": {"mask": np.arange(80)[:, None] % 3 != 1},
    "causal": {"is_causal": True},
    "window": {"local_window_size": (-70, 80)},
    "lengths": {"query_seq_lengths": [0, 50], "key_value_seq_lengths": [100, 37]},
}


@pytest.mark.parametrize("lowering", [*LOWERINGS, "gpu"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.many_cases
def test_what_is_ruled_out_reaches_nothing(rule, lowering):
    query, key, value, dy = heads(np.random.default_rng(0), (2,), 80, 100, 2, 2, 8)
    allowed = allowed_pairs((2, 2, 80, 100), **RULES[rule])
    bias = np.zeros(allowed.shape, np.float32)
    program = with_gradients(**RULES[rule])
    clean = run(lowering, program, [query, key, value, bias], dy)
    idle, unseen = (~allowed.any(axis).transpose(0, 2, 1) for axis in (-1, -2))
    for poison in np.nan, np.inf:
        query[idle] = dy[idle] = key[unseen] = value[unseen] = bias[~allowed] = poison
        got = run(lowering, program, [query, key, value, bias], dy)
        assert_close(got, clean)
        _, y, dquery, dkey, dvalue, dbias = got
        for zeros in (y[idle], dquery[idle], dkey[unseen], dvalue[unseen], dbias[~allowed]):
            assert not zeros.any()


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("queries", [2, 40])
def test_a_nan_reaches_just_the_queries_that_see_it(queries, lowering):
    query, key, value, dy = heads(np.random.default_rng(0), (), queries, 40, 2, 2, 8)
    value[1, 0, 3] = key[1, 1, 5] = np.nan
    *values, dquery, _, _ = value_and_gradients(lowering, [query, key, value], dy, is_causal=True)
    reached = np.zeros(query.shape, bool)
    reached[1:, 0, 3] = reached[1:, 1] = True
    for y in values:
        np.testing.assert_array_equal(np.isnan(y), reached)
    assert np.isnan(dquery[1:]).all() and not dquery[0].any()


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("queries", [1, 9])
def test_extreme_biases_follow_softmax(queries, lowering):
    query, key, value, _ = heads(np.random.default_rng(0), (), queries, 200, 3, 3, 4)
    bias = np.zeros((3, 1, 200), np.float32)
    bias[0], bias[1], bias[2, 0, [3, 170]] = np.finfo(np.float32).min, -np.inf, np.inf
    want = [value[:, 0].mean(0), np.zeros(4), value[[3, 170], 2].mean(0)]
    assert_close(
        run(lowering, attention, query, key, value, bias), np.broadcast_to(want, query.shape)
    )


def test_it_agrees_with_jax_nn():
    rng = np.random.default_rng(0)
    *arrays, _ = heads(rng, (2,), 9, 12, 4, 2, 8)
    arrays += [rng.standard_normal((1, 4, 9, 12), np.float32), np.arange(12) != 2]
    options = {
        "is_causal": True,
        "local_window_size": (4, 2),
        "query_seq_lengths": np.int32([9, 5]),
        "key_value_seq_lengths": np.int32([12, 4]),
    }

    def calls(fn, *arrays):
        return fn(*arrays, **options), fn(*(x[0] for x in arrays[:3]), *arrays[3:])

    both = attention, jax.nn.dot_product_attention
    with on_cpu():
        assert_close(*(quick_jit(partial(calls, fn))(*arrays) for fn in both))


def test_a_traced_scale_has_a_gradient():
    *arrays, dy = heads(np.random.default_rng(0), (), 5, 6, 2, 1, 4)
    with on_cpu():
        ours, theirs = (
            quick_jit(jax.grad(lambda scale, fn=fn: jnp.vdot(fn(*arrays, scale=scale), dy)))(0.7)
            for fn in (attention, jax.nn.dot_product_attention)
        )
    assert_close(ours, theirs)


def test_lengths_of_any_integer_type_saturate():
    *arrays, _ = heads(np.random.default_rng(0), (2,), 3, 300, 1, 1, 4)
    for given, same in [(np.int64([2**32 + 1, 7]), [300, 7]), (np.uint8([255, 0]), [255, 0])]:
        got, want = (attention(*arrays, key_value_seq_lengths=n) for n in (given, same))
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_no_keys_give_zeros(lowering):
    *arrays, dy = heads(np.random.default_rng(0), (2,), 3, 0, 2, 1, 4)
    assert not any(x.any() for x in value_and_gradients(lowering, arrays, dy, is_causal=True))


@pytest.mark.parametrize("implementation", ["auto", "portable"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_long_sequence_never_holds_its_scores(implementation, masked):
    length = 16_384
    x = jax.ShapeDtypeStruct((1, length, 4, 64), np.float32)
    vectors = [jax.ShapeDtypeStruct((4, 1, length), t) for t in (np.float32, bool) if masked]

    def loss(*arrays):
        with jaxact.implementation(implementation):
            return jnp.square(attention(*arrays, is_causal=True)).sum()

    with on_cpu():
        compiled = quick_jit(jax.grad(loss, range(3 + masked))).lower(x, x, x, *vectors).compile()
    has_kernels = implementation == "auto" and library.status().problem is None
    assert compiled.memory_analysis().temp_size_in_bytes < (200 if has_kernels else 400) * 2**20


def test_a_mask_is_not_repeated_under_vmap():
    x, mask = np.zeros((3, 2, 8, 1, 4), np.float32), np.ones((8, 8), bool)
    (use,) = uses_of(jax.vmap(jax.vmap(lambda x: attention(x, x, x, mask=mask))), x)
    assert max(aval.size for aval in use.operands if aval.dtype == bool) == mask.size


@pytest.fixture
def fused_calls(monkeypatch):
    """Without a GPU, JAX's own attention stands in for cuDNN's, whose conventions it shares."""
    is_gpu, calls = jax.default_backend() == "gpu", []
    kernel = cudnn.fused_kernel if is_gpu else jax.nn.dot_product_attention

    def recorded(*arrays, **options):
        calls.append(options)
        return kernel(*arrays, **options)

    monkeypatch.setattr(cudnn, "fused_kernel", recorded)
    # The harness reaches the GPU's forms through `jax.export`.
    monkeypatch.setattr(_compat, "is_export", lambda _: False)
    jax.clear_caches()
    yield calls
    jax.clear_caches()


@pytest.mark.many_cases
@pytest.mark.parametrize("rule", [*RULES, "sliding"])
def test_cudnn_keeps_the_conventions(rule, fused_calls):
    rules = RULES.get(rule, {"is_causal": True, "local_window_size": 9})
    keys = 80 if rule == "sliding" else 100
    arrays = heads(np.random.default_rng(0), (2,), 80, keys, 4, 2, 16)
    query, key, value, dy = (x.astype(np.float16) for x in arrays)
    truth = Truth(query, key, value, **rules)
    poisoned = value.copy()
    poisoned[~allowed_pairs((2, 2, 80, keys), **rules).any(-2).transpose(0, 2, 1)] = np.nan
    program = with_gradients(**rules)
    for values in (value, poisoned):
        _, *got = run("gpu:cudnn", program, [query, key, values], dy)
        assert_close(got, [truth.value(), *truth.gradients(dy)], 2.0**-9)
    assert fused_calls


def test_cudnn_gets_no_row_that_is_masked_whole(monkeypatch):
    def kernel(query, *_, mask, **__):
        return jnp.full_like(query, mask.any(-1).all())

    monkeypatch.setattr(cudnn, "fused_kernel", kernel)
    monkeypatch.setattr(_compat, "is_export", lambda _: False)
    x, sees_any = np.ones((1, 7, 1, 8), np.float16), np.arange(7) != 2
    y = run("gpu:cudnn", partial(attention, mask=sees_any[:, None]), x, x, x)
    np.testing.assert_array_equal(y[0, :, 0, 0], sees_any)


@pytest.fixture
def cudnn_is_installed(monkeypatch):
    """JAX then lowers its real call for CUDA, on any machine."""
    module = "jax._src.cudnn.fused_attention_stablehlo"
    if jax.default_backend() != "gpu":
        versions = SimpleNamespace(cudnn_get_version=lambda: 91000)
        monkeypatch.setattr(f"{module}.cuda_versions", versions)
    jax.clear_caches()
    yield
    jax.clear_caches()


def cudnn_calls(fn, *args):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return ["backward" if "Backward" in c else "forward" for c in re.findall(r"__cudnn\$\w+", text)]


@pytest.mark.parametrize(
    "fn, dtype",
    in_turns(
        [
            attention,
            partial(attention, is_causal=True),
            partial(attention, key_value_seq_lengths=np.int32([0, 700])),
            jaxact.accelerate(nn.dot_product_attention, only="attention"),
        ],
        [np.float16, jnp.bfloat16],
    ),
)
def test_cudnn_s_real_call_is_lowered(fn, dtype, cudnn_is_installed):
    x = jax.ShapeDtypeStruct((2, 1024, 4, 64), dtype)
    assert cudnn_calls(fn, x, x, x) == ["forward"]
    step = jax.value_and_grad(lambda *heads: fn(*heads).sum(), (0, 1, 2))
    assert sorted(cudnn_calls(step, x, x, x)) == ["backward", "forward", "forward"]


def test_cudnn_s_real_call_is_lowered_in_a_loop_and_on_a_mesh(cudnn_is_installed):
    def layers(x):
        return lax.scan(lambda x, _: (attention(x, x, x), None), x, length=2)[0]

    x = jax.ShapeDtypeStruct((4, 1024, 4, 64), jnp.bfloat16)
    assert cudnn_calls(layers, x) == ["forward"]
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu"))
    on_each = jax.shard_map(layers, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert cudnn_calls(on_each, x) == ["forward"]


@pytest.mark.parametrize(
    "capability, width, reason",
    [("7.5", 64, "Ampere"), ("8.0", 256, "Hopper"), ("12.0", 256, "Hopper"), ("8.6", 128, None)],
)
def test_cudnn_s_limits_on_each_card(capability, width, reason, cudnn_is_installed, monkeypatch):
    x = jax.ShapeDtypeStruct((2, 1024, 4, width), jnp.bfloat16)
    uses = uses_of(attention, x, x, x)
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    first, *_ = choices(uses, "gpu")
    assert first.choice.candidate.name == ("large_blocks" if reason else "cudnn")
    assert not reason or reason in first.choice.passed_over[-1].reason


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_gpu_rounds_the_weights_to_half_precision(dtype):
    *arrays, _ = (x.astype(dtype) for x in heads(np.random.default_rng(0), (2,), 9, 70, 4, 2, 12))
    query, key, value = arrays
    error = abs(run("gpu", attention, *arrays) - Truth(*arrays).value())
    assert np.all(error <= float(jnp.finfo(dtype).eps) * Truth(query, key, abs(value)).value())


def test_without_cudnn_a_gpu_takes_the_products():
    x = jax.ShapeDtypeStruct((8, 1024, 8, 12), jnp.bfloat16)  # cuDNN takes no such width.
    first, *_ = choices(uses_of(attention, x, x, x), "gpu")
    assert form_of(first) == ("dot_product_attention", "large_blocks")
    assert "does not offer cuDNN" in first.choice.passed_over[-1].reason
