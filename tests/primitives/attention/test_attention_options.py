"""Attention's offsets, soft caps, sinks, dropout and residual."""

from functools import partial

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
from harness import assert_close, on_cpu, quick_jit, run, temporary_bytes
from references.attention import Truth, share_of_bound

import jaxact

LOWERINGS = ["native", "portable", "gpu"]
KEY = jax.random.key(3)
attention = jaxact.dot_product_attention


def random_call_with_options(rng):
    arrays, dy, options = random_call(rng)
    *batch, queries, query_heads, _ = arrays[0].shape
    more = {
        "query_offset": rng.integers(-5, arrays[1].shape[-3] + 5, batch[rng.integers(3) :]),
        "is_causal": True,
        "soft_cap": rng.choice([0.3, 2, 50, 1e20]),
        "dropout_rate": rng.choice([0.1, 0.5, 0.95]),
    }
    options |= {name: value for name, value in more.items() if rng.random() < 0.5}
    if rng.random() < 0.5:
        sinks = rng.standard_normal(query_heads, np.float32) * np.float32(rng.choice([1, 10]))
        arrays = [*[*arrays, None][:4], sinks]
    return arrays, dy, {**options, "dropout_key": KEY, "precision": "highest"}


@pytest.mark.many_cases
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("seed", range(24))
def test_random_combinations_are_within_the_bounds(seed, lowering):
    arrays, dy, options = random_call_with_options(np.random.default_rng([1, seed]))
    dtype = [np.float32, jnp.bfloat16, np.float32, np.float16][seed % 4]
    assert_within_bounds(
        lowering, *jax.tree.map(lambda x: x.astype(dtype), (arrays, dy)), **options
    )


EVERYTHING = {
    "is_causal": True,
    "query_offset": np.int32([3, 60]),
    "soft_cap": 1.5,
    "dropout_rate": 0.25,
    "dropout_key": KEY,
    "precision": "highest",
}


def everything(queries=9):
    rng = np.random.default_rng(0)
    *arrays, dy = heads(rng, (2,), queries, 70, 4, 2, 8)
    return [*arrays, *(rng.standard_normal(n, np.float32) for n in [(4, 1, 70), 4])], dy


def test_the_inline_formula_has_them_all():
    arrays, dy = everything()
    truth = Truth(*arrays, **EVERYTHING)
    with jaxact.implementation("inline"), on_cpu():
        _, *got = quick_jit(with_gradients(**EVERYTHING))(arrays, dy)
        _, residual = attention(*arrays[:4], sinks=arrays[4], return_residual=True, **EVERYTHING)
    assert_close([*got, residual], [truth.value(), *truth.gradients(dy), truth.residual()])


def test_forward_mode_and_second_derivatives_agree_with_the_inline_formula():
    arrays, dy = everything()

    def derivatives(arrays):
        return jax.jvp(lambda x: with_gradients(**EVERYTHING)(x, dy), [arrays], [arrays])[1]

    with jaxact.implementation("inline"), on_cpu():
        want = quick_jit(derivatives)(arrays)
    assert_close(run("native", derivatives, arrays), want, 1e-4)


@pytest.mark.parametrize("lowering", LOWERINGS[:2])
def test_vmap_maps_offsets_sinks_and_dropout_keys(lowering):
    (*arrays, sinks), dy = everything()
    mapped = np.int32([0, 5, 40]), np.outer([1, 2, -3], sinks), jax.random.split(KEY, 3)

    def one(offset, sinks, key):
        options = EVERYTHING | {"query_offset": offset, "dropout_key": key}
        return with_gradients(**options)([*arrays, sinks.astype(np.float32)], dy)

    want = run(lowering, lambda *x: jax.lax.map(lambda each: one(*each), x), *mapped)
    assert_close(run(lowering, jax.vmap(one), *mapped), want)


# Offsets and windows.


@pytest.mark.parametrize("lowering", LOWERINGS[:2])
@pytest.mark.parametrize("chunk", [1, 20])
def test_chunks_after_a_cache_give_what_the_whole_sequence_does(chunk, lowering):
    query, key, value, _ = heads(np.random.default_rng(0), (2,), 300, 300, 4, 2, 8)
    options = {"is_causal": True, "local_window_size": (150, 0)}

    def in_chunks(query, key, value):
        def step(offset):
            own = jax.lax.dynamic_slice_in_dim(query, offset, chunk, 1)
            is_written = (jnp.arange(300) < offset + chunk)[:, None, None]
            cache = (jnp.where(is_written[None], x, np.nan) for x in (key, value))
            return attention(own, *cache, query_offset=offset, **options)

        return jnp.concatenate(jax.lax.map(step, jnp.arange(0, 300, chunk)), 1)

    want = Truth(query, key, value, **options).value()
    assert_close(run(lowering, in_chunks, query, key, value), want)


MOST = np.iinfo(np.int32).max


@pytest.mark.parametrize(
    "window, offset",
    [
        (np.int32(2), 0),
        (np.int32([4, 1]), 3),
        ((np.uint8(200), np.int8(-1)), np.uint8(2)),
        (np.int32([MOST, MOST]), 5),
        (np.int32([MOST, 0]), MOST),
        (np.uint32([2**32 - 1, 2**32 - 1]), -4),
        (np.int32([1, MOST]), 4 - MOST),
    ],
)
@pytest.mark.many_cases
def test_a_window_and_an_offset_may_be_traced(window, offset):
    *arrays, _ = heads(np.random.default_rng(0), (), 6, 9, 1, 1, 4)

    def fn(window, offset):
        return attention(*arrays, local_window_size=window, query_offset=offset)

    want = Truth(*arrays, local_window_size=np.int64(window), query_offset=offset).value()
    assert_close(run("native", fn, window, offset), want)


def test_traced_arguments_of_the_wrong_kind_are_named():
    x = np.zeros((2, 3, 1, 4), np.float32)
    for error, message, options in [
        (TypeError, "local_window_size must be integers", {"local_window_size": 1.0}),
        (jaxact.ShapeError, "is a scalar", {"local_window_size": np.ones((2, 2), int)}),
        (TypeError, "soft_cap must be a number that is known", {"soft_cap": 1.0}),
        (TypeError, "dropout_rate must be a number that is known", {"dropout_rate": 0.1}),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(partial(attention, x, x, x), **options)
    with pytest.raises(TypeError, match="must be one key"):
        attention(x, x, x, dropout_rate=0.1, dropout_key=jax.random.split(KEY))


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("queries", [1, 30])
def test_a_cache_may_be_narrower_than_the_query(queries, lowering):
    query, key, value, dy = heads(np.random.default_rng(0), (2,), queries, 70, 2, 1, 20)
    arrays = [query, key.astype(jnp.bfloat16), value.astype(np.float16)]
    assert_within_bounds(lowering, arrays, dy, precision="highest")


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("key_heads", [1, 8])
def test_decoding_does_not_copy_the_cache(key_heads, dtype):
    def step(query, key, value, offset, scale):
        return attention(query, key, value, is_causal=True, query_offset=offset, scale=scale)

    cache = jax.ShapeDtypeStruct((1, 2**15, key_heads, 64), dtype)
    with on_cpu():
        used = temporary_bytes(step, np.zeros((1, 1, 8, 64), np.float32), cache, cache, 7, 0.5)
    assert used < cache.size


# Soft caps and sinks.


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_saturated_cap_keeps_the_digits_of_its_slope(lowering):
    query, key, value, dy = heads(np.random.default_rng(0), (), 20, 30, 1, 1, 1)
    arrays = [abs(query) / 10 + 4, abs(key) / 10 + 4, value]
    assert_within_bounds(lowering, arrays, dy, soft_cap=1.0, precision="highest")


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("sink", [-np.inf, -30, 30])
def test_nothing_cancels_beside_a_sink(sink, lowering):
    *arrays, dy = heads(np.random.default_rng(0), (), 20, 1, 2, 1, 4)
    bias, sinks = np.zeros((20, 1), np.float32), np.float32([sink, sink])
    assert_within_bounds(lowering, [*arrays, bias, sinks], dy, precision="highest")


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_what_is_ruled_out_reaches_nothing_with_them_all(lowering):
    arrays, dy = everything()
    program = with_gradients(**EVERYTHING, query_seq_lengths=[9, 4])
    clean = run(lowering, program, arrays, dy)
    query, key, value, *_ = arrays
    query[1, 4:] = dy[1, 4:] = key[0, 12:] = value[0, 12:] = np.nan
    assert_close(run(lowering, program, arrays, dy), clean)


# Dropout.


def kept_weights(lowering, key, rate, shape=(2, 3, 100, 256)):
    """Of uniform attention to one-hot values."""
    batch, query_heads, queries, keys = shape
    query, zeros = (np.zeros((batch, n, query_heads, 1), np.float32) for n in (queries, keys))
    value = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (*zeros.shape[:-1], keys))
    fn = partial(attention, dropout_rate=rate, dropout_key=key)
    return run(lowering, fn, query, zeros, value) * keys


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_draws_each_weight_independently(rate):
    weights = kept_weights("native", KEY, rate)
    np.testing.assert_allclose(weights[weights != 0], 1 / (1 - rate), 1e-6)

    def standard(weights):
        return ((weights == 0) - rate) / np.sqrt(rate * (1 - rate))

    draws, other = standard(weights), standard(kept_weights("native", jax.random.key(4), rate))
    neighbours = [
        np.roll(draws, step, axis) for axis in range(4) for step in (1, 2, 16)[: axis or 1]
    ]
    for factor in (1, other, *neighbours):
        assert abs((draws * factor).mean()) < 4 / np.sqrt(draws.size)
    for axes in (3,), (0, 1, 2):  # Rows and columns vary as binomials do.
        assert 0.75 < draws.sum(axes).var() / np.prod(np.take(draws.shape, axes)) < 1.3


def test_dropout_takes_old_keys_and_the_extreme_rates():
    kept = partial(kept_weights, "native", shape=(1, 1, 8, 32))
    np.testing.assert_array_equal(kept(jax.random.PRNGKey(3), 0.5), kept(KEY, 0.5))
    assert kept(None, 0).all() and kept(KEY, 1e-9).all() and not kept(KEY, 1).any()


@pytest.mark.parametrize("lowering", LOWERINGS[:2])
def test_a_dropped_weight_hides_its_value(lowering):
    query, key, value, dy = heads(np.random.default_rng(0), (), 5, 6, 1, 1, 4)
    arrays = [query, key, value * np.nan]
    got = value_and_gradients(lowering, arrays, dy, dropout_rate=1, dropout_key=KEY)
    assert not any(x.any() for x in got)


# The residual.


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("queries", [1, 9])
def test_the_residual_is_each_row_s_logsumexp(queries, lowering):
    (*arrays, sinks), _ = everything(queries)
    options = EVERYTHING | {"dropout_rate": 0, "sinks": sinks}
    y, residual = run(lowering, partial(attention, return_residual=True, **options), *arrays)
    truth = Truth(*arrays, **options)
    assert share_of_bound(y, truth.value(), truth.value_bound()) <= 1
    assert share_of_bound(residual, truth.residual(), truth.residual_bound()) <= 1


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_residual_is_as_in_jax_nn(dtype):
    *arrays, _ = (x.astype(dtype) for x in heads(np.random.default_rng(0), (), 5, 7, 4, 2, 8))

    def results(fn):
        both, pullback = jax.vjp(partial(fn, is_causal=True, return_residual=True), *arrays)
        return both, pullback(jax.tree.map(jnp.ones_like, both))

    with on_cpu():
        ours, theirs = (
            quick_jit(partial(results, fn))() for fn in (attention, jax.nn.dot_product_attention)
        )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(ours, theirs, 8 * float(jnp.finfo(dtype).eps))


def test_a_row_without_keys_has_a_residual_of_minus_infinity():
    x = np.ones((2, 1, 4), np.float32)
    _, residual = attention(x, x, x, is_causal=True, query_offset=-1, return_residual=True)
    assert residual.ravel().tolist() == [-np.inf, 2]


@pytest.mark.many_cases
@pytest.mark.parametrize("implementation", ["auto", "portable"])
@pytest.mark.parametrize("name", ["query_offset", "soft_cap", "sinks", "dropout_rate"])
def test_none_of_them_needs_much_memory(name, implementation):
    x = jax.ShapeDtypeStruct((1, 4096, 8, 64), np.float32)
    value = (EVERYTHING | {"query_offset": 1, "sinks": np.ones(8, np.float32)})[name]

    def memory(**options):
        def loss(*arrays):
            with jaxact.implementation(implementation):
                return jnp.square(attention(*arrays, is_causal=True, **options)).sum()

        with on_cpu():
            return temporary_bytes(jax.grad(loss, (0, 1, 2)), x, x, x)

    assert memory(**{name: value}, dropout_key=KEY) < 2 * memory()
