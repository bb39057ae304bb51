"""Small inputs on which the usual formulas fail, on every lowering and with the usual compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    CPU_LOWERINGS,
    LOWERINGS,
    assert_close,
    distinct_lowerings,
    lowered_as,
    quick_jit,
    run,
    temporary_bytes,
)
from operators import values
from references import normalization, windows

import jaxact

NAN, INF = np.nan, np.inf


def column(*entries, dtype=np.float32):
    return np.array(entries, dtype)[:, None]


def on_every_lowering(fn, *args, among=LOWERINGS, jit=jax.jit):
    return [run(name, fn, *args, jit=jit) for name in distinct_lowerings(fn, *args, among=among)]


def assert_gives(fn, x, *want, rtol=1e-6, jit=jax.jit):
    """Checks each of `fn`'s first results, entry by entry, on every lowering."""
    for results in on_every_lowering(fn, x, jit=jit):
        for got, wanted in zip(jax.tree.leaves(results), want, strict=False):
            np.testing.assert_allclose(np.float64(got).ravel(), wanted, rtol=rtol)


def every_normalization(x):
    """The same column, normalised by each operator that subtracts its mean."""
    return (
        jaxact.batch_norm(x)[0],
        jaxact.batch_norm(x, where=jnp.ones_like(x, bool))[0],
        jaxact.layer_norm(x, axis=0),
        jaxact.group_norm(x[None], 1),
    )


def test_a_large_mean_does_not_cancel_the_variance_and_a_constant_has_none():
    def program(x):
        return *every_normalization(x), jaxact.batch_norm(x)[1].var

    assert_gives(program, column(*[123456.7] * 7), *[0] * 5)
    steps = np.arange(-3, 4)
    assert_gives(program, column(*10000 + steps), *[steps / np.sqrt(4 + 1e-5)] * 4, 4)


def test_squares_do_not_overflow():
    def program(x):
        return *every_normalization(x), jaxact.rms_norm(x, axis=0), jaxact.batch_norm(x)[1].var

    for size in 3e19, 3e38:
        assert_gives(program, column(-size, size), *[[-1, 1]] * 5, INF)


def test_normalization_gradients_hold_at_any_scale_and_offset():
    base, dy = column(-3, 0.5, 1, 2.25, 7), column(1, -2, 0.5, 3, -1)
    y = normalization.layer_norm(np.float64(base), axis=0, eps=0)
    want = (dy - dy.mean() - y * (dy * y).mean()) / base.std(dtype=float)

    def gradients(x):
        batch, layer = (
            (lambda x: jaxact.batch_norm(x, eps=0)[0]),
            lambda x: jaxact.layer_norm(x, axis=0, eps=0),
        )
        return [jax.vjp(fn, x)[1](dy) for fn in (batch, layer)]

    for scale, offset in (1, 2**20), (2.0**100, 0), (2.0**-100, 0):
        assert_gives(gradients, base * scale + offset, *[want.ravel() / scale] * 2, rtol=1e-5)


def test_masked_batch_norm_over_two_devices():
    mesh = jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    def statistics(x, where):
        return jaxact.batch_norm(x, where=where, axis_name="i")[1]

    got = statistics(column(0, 2, 10, NAN), column(1, 1, 1, 0, dtype=bool))
    np.testing.assert_allclose(np.ravel(got), [4, 56 / 3, 3], rtol=1e-6)


def test_a_masked_entry_reaches_no_statistic_or_gradient():
    where, dy = column(1, 1, 0, 1, dtype=bool), column(1, -2, 0, 3)

    def program(x):
        def loss(x, scale):
            y, stats = jaxact.batch_norm(x, scale, where=where)
            return (jnp.where(where, y, 0) * dy).sum() + stats.var.sum() + stats.mean.sum()

        return jax.value_and_grad(loss, (0, 1))(x, jnp.ones(1))

    for name in distinct_lowerings(program, dy):
        want, *got = (run(name, program, column(1, 2, value, 4)) for value in (0, NAN, INF, 3e38))
        assert_close(got, [want] * 3)


def test_running_statistics_drop_an_infinite_variance_at_momentum_0():
    stats = jaxact.batch_norm(column(1, 3))[1]
    np.testing.assert_array_equal(
        jaxact.update_running_stats([5], [INF], stats, momentum=0), [[2], [1]]
    )


def test_half_precision_pools_accumulate_in_float32():
    def pools(x):
        size = x.shape[:-1]
        overlapping = jaxact.avg_pool(x, size, stride=1, padding=[(0, 1)] * len(size))
        return (
            jaxact.avg_pool(x, size),
            jaxact.adaptive_avg_pool(x, [1] * len(size)),
            overlapping.max(),
        )

    assert_gives(pools, np.ones((32, 32, 1), jnp.bfloat16), 1, 1, 1, rtol=0)
    assert_gives(pools, column(40000, 40000, dtype=np.float16), *[40000] * 3, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weight_gradients_accumulate_in_float32(dtype):
    def gradients(x):
        def loss(kernel, bias, scale):
            convolved = jaxact.conv(x, kernel[None, :1], bias, groups=2)
            inferred = jaxact.batch_norm_inference(x, 0, 1, scale, eps=0)
            y = (
                jaxact.dense(x, kernel, bias)
                + convolved
                + inferred
                + jaxact.layer_norm(x, None, bias)
            )
            return y.sum(dtype=np.float32)

        return jax.grad(loss, (0, 1, 2))(x[:2], x[0], x[0])

    assert_gives(
        gradients,
        np.ones((4096, 2), dtype),
        [8192, 8192, 4096, 4096],
        3 * 4096,
        4096,
        rtol=0,
        jit=quick_jit,
    )


@pytest.mark.parametrize(
    "x, options, gradient",
    [
        ([2, NAN, 1], {"window": (3,)}, [0, 1, 0]),
        ([-INF] * 3, {"window": (3,)}, [1, 0, 0]),
        ([1, 5, 3, 2], {"window": (2,), "stride": 1, "dilation": 2}, [0, 1, 1, 0]),
        ([NAN, NAN, 7, 7, 7], {"window": (2,), "stride": 1}, [1, 1, 1, 1, 0]),
        ([-INF, -INF], {"window": (2,), "stride": 1, "padding": 2}, [2, 1]),
    ],
)
def test_a_maximum_s_derivative_goes_to_the_first_largest_entry_in_both_modes(x, options, gradient):
    def program(x):
        def total(x):
            return jaxact.max_pool(x, **options).sum()

        pooled = jaxact.max_pool(x, **options), *jaxact.max_pool_with_indices(x, **options)
        return jax.grad(total)(x), jax.jacfwd(total)(x), *pooled

    y, indices = (a.ravel() for a in windows.max_pool_with_indices(x=column(*x), **options))
    assert_gives(program, column(*x), gradient, gradient, y, y, indices, jit=quick_jit)


def test_padding_never_wins_among_integers():
    x = column(-128, -128, 127, dtype=np.int8)
    pooled = [-128, -128, 127, 127], [0, 0, 2, 2]
    assert_gives(lambda x: jaxact.max_pool_with_indices(x, (2,), stride=1, padding=1), x, *pooled)
    large = column(2**24, 2**24 + 1, dtype=np.int32)
    assert_gives(lambda x: jaxact.max_pool(x, (2,)), large, 2**24 + 1, rtol=0)


def test_ceil_mode_divides_by_what_is_there():
    assert_gives(lambda x: jaxact.avg_pool(x, (3,), ceil_mode=True), column(2, 4, 6, 8, 10), [4, 9])


def test_ceil_mode_takes_a_window_that_is_larger_than_the_input():
    assert_gives(lambda x: jaxact.max_pool(x, (3,), stride=2, ceil_mode=True), column(4, 9), 9)
    image = np.arange(49, dtype=np.float32).reshape(7, 7, 1)
    pool = jax.value_and_grad(lambda x: jaxact.avg_pool(x, (1280, 1280), ceil_mode=True).sum())
    assert_gives(pool, image, 24, [1 / 49] * 49)


@pytest.mark.parametrize("pool, fill", [(jaxact.sum_pool, 0), (jaxact.max_pool, -INF)])
def test_a_dilated_window_may_miss_a_single_padded_entry(pool, fill):
    def program(x):
        padded = jnp.pad(x, [(1, 1), (0, 0)], constant_values=fill)
        return pool(padded, (2,), dilation=2, stride=1), pool(x, (2,), dilation=2, padding=1)

    assert_gives(program, column(5), fill, fill)


def test_a_norm_over_one_entry_is_its_bias_and_has_gradient_0():
    def program(x):
        scale, bias, options = jnp.full(1, 1.7), jnp.full(1, 0.25), {"eps": 1e-12}
        first = np.arange(len(x))[:, None] == 0
        norms = [
            lambda x: jaxact.layer_norm(x, scale, bias, **options),
            lambda x: jaxact.group_norm(x, 1, scale, bias, **options),
            lambda x: jaxact.batch_norm(x.T, 1.7, 0.25, **options)[0].T,
            lambda x: jaxact.batch_norm(x, scale, bias, where=first, **options)[0][:1],
        ]
        pairs = [jax.vjp(norm, x) for norm in norms]
        return [y for y, _ in pairs], [back(x[: len(y)] / 3) for y, back in pairs]

    assert_gives(program, column(0.3, -1.1, 2.9), *[0.25] * 4, *[0] * 4, rtol=0)
    assert np.isnan(jaxact.layer_norm(column(NAN, INF))).all()


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_lrn_s_gradient_keeps_no_copy_for_each_tap(lowering):
    x = jax.ShapeDtypeStruct((1000, 1000), np.float32)
    gradient = lowered_as(lowering, jax.grad(lambda x: jaxact.lrn(x, 500).sum()))
    assert temporary_bytes(gradient, x) < 12 * 4 * x.size


@pytest.mark.parametrize(
    "p, rows",
    [
        (1, [([-3, 4], 7, [-1, 1])]),
        (
            2,
            [
                ([3e20, 4e20], 5e20, [0.6, 0.8]),
                ([3e-30, -4e-30], 5e-30, [0.6, -0.8]),
                ([0, 0], 0, [0, 0]),
            ],
        ),
        (0.5, [([0, 9], 9, [0, 1])]),
        (300, [([-2, 1], 2, [-1, 0])]),
        (1e30, [([-2, 1], 2, [-1, 0])]),
    ],
)
def test_lp_pool(p, rows):
    program = jax.value_and_grad(lambda x: jaxact.lp_pool(x, (2,), p=p).sum())
    for x, norm, gradient in rows:
        assert_gives(program, column(*x), norm, gradient)


def test_lrn_s_squares_do_not_overflow():
    assert_gives(lambda x: jaxact.lrn(x, 1, alpha=1, beta=0.5), column(3e19, -3e38), [1, -1])


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_transposed_convolution_never_multiplies_by_inserted_zeros(groups):
    x, kernel = values((3, 3, 4)), values((3, 2, 4 // groups, 4))
    kernel[1, 1, 0, 0] = INF
    want = windows.conv_transpose(x=x, kernel=kernel, stride=2, groups=groups)
    assert np.isinf(want).sum() == 9 and not np.isnan(want).any()

    def program(x, kernel):
        return jaxact.conv_transpose(x, kernel, stride=2, groups=groups)

    for got in on_every_lowering(program, np.float32(x), np.float32(kernel), among=CPU_LOWERINGS):
        assert_close(got, want)


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_mean_is_finite_where_its_sum_is_not(lowering, dtype):
    def means(x):
        pools = jaxact.avg_pool(x, (3,), stride=1), jaxact.adaptive_avg_pool(x, (1,))
        return jnp.concatenate([*pools, jaxact.adaptive_avg_pool(x, (3,))])

    row = np.array([3e38, 2e-38, np.inf, -3e38], dtype)
    got = run(lowering, means, np.tile(row, (5, 1))).astype(np.float64)
    np.testing.assert_allclose(got, np.tile(row.astype(np.float64), (7, 1)), rtol=3e-7)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_stride_far_past_the_end_costs_nothing(lowering):
    def total(x):
        pooled = jaxact.max_pool(x, (2, 2), stride=10**6)
        return (pooled + jaxact.conv(x, jnp.ones((1, 1, 1, 2)), stride=2**40, groups=2)).sum()

    want = np.zeros((3, 3, 2))
    want[0, 0] = want[1, 1] = 1
    got = run(lowering, jax.grad(total), np.arange(18, dtype=np.float32).reshape(3, 3, 2))
    np.testing.assert_array_equal(got, want)
