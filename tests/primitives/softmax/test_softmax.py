"""Softmax and log-softmax: error bounds, hard rows, arguments and higher derivatives."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from harness import quick_jit, run
from references.softmax import Truth, results, sample

import jaxact
from jaxact import log_softmax, softmax

# Without the kernels, a CPU gets the portable formulas.
LOWERINGS = ["native", "portable", "gpu", "gpu:few_passes"]
OPERATORS = {"softmax": softmax, "log_softmax": log_softmax}
INF, NAN, BF16 = np.inf, np.nan, jnp.bfloat16
close = partial(np.testing.assert_allclose, rtol=1e-6)


def both(x, direction, **options):
    return {name: results(partial(fn, **options), x, direction) for name, fn in OPERATORS.items()}


@functools.lru_cache(1)
def case(length, dtype, temperature):
    x, direction = sample(length, dtype, repeats=max(1, 2000 // length))
    return x, direction, Truth(x, direction, temperature)


def assert_within_bounds(truth, actual, dtype):
    for name, arrays in actual.items():
        assert all(array.dtype == dtype for array in arrays)
        share = truth.errors(name, arrays) / truth.bounds()
        assert share.max() <= 1, f"{name}: {share.max(1)} of the bounds"


@pytest.mark.parametrize(
    ("length", "dtype", "temperature", "lowering"),
    [
        *[(7, np.float32, 0.7, lowering) for lowering in LOWERINGS],
        # The native kernels change their method above 32 entries, and end on a partial vector.
        *[(length, np.float32, 1, "native") for length in (32, 33)],
        (7, BF16, 3, "native"),
        (1001, np.float32, 0.3, "native"),
        *[(10**6, np.float32, 1, lowering) for lowering in LOWERINGS[:-1]],
        *[(10**6, BF16, 1, lowering) for lowering in ("native", "gpu")],
        (10**6, np.float16, 1, "native"),
        (2**14, np.float32, 1, "gpu"),
        (1001, np.float16, 0.3, "gpu"),
        (1001, np.float64, 0.3, "gpu"),
        (10**6, np.float64, 1, "native"),
    ],
)
@pytest.mark.many_cases
def test_error_bounds(length, dtype, temperature, lowering):
    x, direction, truth = case(length, dtype, temperature)
    with jax.enable_x64(dtype is np.float64):
        actual = run(lowering, partial(both, temperature=temperature), x, direction, jit=jax.jit)
    assert_within_bounds(truth, actual, dtype)


@pytest.mark.parametrize("axis", [0, np.int64(-3), (0, 2), [-1, 1]], ids=str)
def test_error_bounds_along_any_axes(axis):
    rows = np.ravel(axis) % 3
    order = np.argsort([*(i for i in range(3) if i not in rows), *rows])
    shape = (6, 300, 100) if len(rows) == 2 else (2, 3, 30_000)
    x, direction, truth = case(30_000, np.float32, 1)
    inputs = (a.reshape(shape).transpose(order) for a in (x, direction))
    actual = run("native", partial(both, axis=axis), *inputs, jit=jax.jit)
    actual = jax.tree.map(lambda a: a.transpose(np.argsort(order)).reshape(x.shape), actual)
    assert_within_bounds(truth, actual, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_error_bounds_down_a_large_slab(dtype):
    x, direction = sample(1001, dtype, repeats=25)
    actual = run("native", partial(both, axis=0, temperature=0.7), x.T, direction.T, jit=jax.jit)
    assert x.size > 2**17
    assert_within_bounds(Truth(x, direction, 0.7), jax.tree.map(np.transpose, actual), dtype)


@pytest.mark.parametrize("shape", [(7000, 21), (700, 207), (130, 1030)])
def test_special_rows_down_a_large_slab(shape):
    x, direction = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    x[:, 0], x[5, 1], x[-30, 17], x[[3, -20], 19], x[1:, -1] = (
        -np.inf,
        -np.inf,
        np.nan,
        np.inf,
        -90,
    )
    actual, expected = (
        run(name, partial(both, axis=0), x, direction) for name in ("native", "portable")
    )
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_error_bounds_with_a_traced_temperature():
    x, direction, truth = case(100, np.float32, 0.375)
    temperature = np.full((len(x), 1), 0.375, np.float32)
    actual = jax.jit(lambda x, t, T: both(x, t, temperature=T))(x, direction, temperature)
    assert_within_bounds(truth, jax.device_get(actual), np.float32)


def test_the_reference_agrees_with_mpmath():
    x, direction = np.float32([[21, 1, -2]]), np.float32([[1, 2, -3]])

    def log_p(i, step, along):
        logits = [mpmath.mpf(float(a)) + step * float(b) for a, b in zip(x[0], along, strict=True)]
        return logits[i] - mpmath.log(sum(map(mpmath.exp, logits)))

    with mpmath.workdps(50):
        value = [log_p(i, 0, direction[0]) for i in range(3)]
        columns = [
            [mpmath.diff(partial(log_p, i, along=e), 0) for i in range(3)] for e in np.eye(3)
        ]
        jacobian, t = np.array(columns).T, direction[0].tolist()
        exact = [np.array([a], np.float64) for a in (value, jacobian @ t, t @ jacobian)]
    assert Truth(x, direction).errors("log_softmax", exact).max() < 1e-6


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_small_inputs_that_the_peers_get_wrong(lowering):
    def calls(huge, confident, zeros):
        return (
            softmax(0.3 * huge),
            log_softmax(confident)[0],
            jax.grad(lambda x: softmax(x)[0])(confident),
            jax.grad(lambda x: log_softmax(x)[0])(confident),
            jax.jacfwd(log_softmax)(confident)[0],
            softmax(zeros),
            log_softmax(zeros),
        )

    inputs = np.float32([7e10, 1, 2]), np.float32([21, 1]), np.zeros(70_000, np.float16)
    fused, top, *slopes, p, log_p = run(lowering, calls, *inputs, jit=jax.jit)
    close(fused, [1, 0, 0])
    close(top, -2.061154e-9)
    close(slopes, [[2.061154e-9, -2.061154e-9]] * 3)
    np.testing.assert_array_equal(p, np.float16(1 / 70_000))
    np.testing.assert_array_equal(log_p, np.float16(-np.log(70_000)))


@pytest.mark.many_cases
@pytest.mark.parametrize("lowering", LOWERINGS)
def test_finite_whatever_the_caller_fuses_in(lowering):
    def calls(x, y, temperature):
        return [
            results(partial(fn, **options), logits, logits / 1e10)
            for fn in (softmax, log_softmax)
            for logits, options in [
                (x * 1.7 + y, {"temperature": 0.01}),
                (x[0] * y[0], {}),
                (x * 0.3, {"temperature": temperature}),
            ]
        ]

    x, y = np.random.default_rng(0).normal(0, 1e10, (2, 64, 40)).astype(np.float32)
    outputs = run(lowering, calls, x, y, np.float32(0.7), jit=jax.jit)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(outputs))
    for (p, *_), (log_p, *_) in zip(outputs[:3], outputs[3:], strict=True):
        close(p.sum(-1), 1)
        close(log_p.max(-1), 0)


BIG = float(np.finfo(np.float32).max)
# A row, its mask, its probabilities, and their gradient for the cotangent [1, 2, 3].
HARD_ROWS = [
    ([0, NAN, 0], [1, 0, 1], [0.5, 0, 0.5], [-0.5, 0, 0.5]),
    ([INF, 5, -INF], [0, 1, 0], [0, 1, 0], [0, 0, 0]),
    ([-INF, 1, 1], [1, 1, 1], [0, 0.5, 0.5], [0, -0.25, 0.25]),
    ([1, NAN, INF], [0, 0, 0], [0, 0, 0], [0, 0, 0]),
    ([-INF, -INF, -INF], [1, 1, 1], [0, 0, 0], [0, 0, 0]),
    ([INF, BIG, INF], [1, 1, 1], [0.5, 0, 0.5], [-0.5, 0, 0.5]),
    ([-BIG, -INF, -BIG], [1, 1, 1], [0.5, 0, 0.5], [-0.5, 0, 0.5]),
    ([BIG, -BIG, 0], [1, 1, 0], [1, 0, 0], [0, 0, 0]),
    ([1, NAN, 2], [1, 1, 0], [NAN, NAN, 0], [NAN, NAN, 0]),
    ([INF, NAN, -INF], [1, 1, 1], [NAN, NAN, 0], [NAN, NAN, 0]),
]


@pytest.mark.parametrize(
    ("lowering", "width", "traced"),
    [*((name, 3, False) for name in LOWERINGS), ("native", 50, False), ("native", 3, True)],
)
def test_masked_empty_and_infinite_rows(lowering, width, traced):
    x, mask, p, dx = np.pad(np.float32(HARD_ROWS), [(0, 0), (0, 0), (0, width - 3)]).swapaxes(0, 1)
    absent = p == 0
    # Not even a NaN in the tangent or cotangent of an absent entry may spread.
    direction = np.where(absent, NAN, np.arange(1, width + 1)).astype(np.float32)

    def calls(x, direction, mask, one):
        return both(x, direction, where=mask, temperature=one if traced else 1)

    actual = run(lowering, calls, x, direction, mask != 0, np.float32(1))
    close(actual["softmax"], [p, dx, dx])
    t = np.where(absent, 0, direction)
    with np.errstate(divide="ignore"):
        expected = np.log(p), t - (p * t).sum(1, keepdims=True), t - p * t.sum(1, keepdims=True)
    for got, want, fill in zip(actual["log_softmax"], expected, (-INF, 0, 0), strict=True):
        close(got, np.where(absent, fill, want))


@pytest.mark.parametrize("fn", [softmax, log_softmax])
def test_no_nan_is_made_on_the_way(fn):
    x, mask = np.float32([[1, 2], [INF, INF], [-INF, -INF]]), np.array([[False], [True], [True]])
    # Without jit, every intermediate result is checked.
    with jax.debug_nans(True), jax.disable_jit():
        y, pullback = jax.vjp(lambda x, t: fn(x, where=mask, temperature=t), x, jnp.float32(2))
        dx, dt = pullback(np.ones_like(x))
    close(y if fn is softmax else np.exp(y), [[0, 0], [0.5, 0.5], [0, 0]])
    assert not dx.any() and dt == 0


def test_temperature_has_a_gradient():
    x, temperature = np.float32([[21, 1, -INF], [1, 2, 4]]), np.float32([[1], [2]])
    slope = quick_jit(jax.grad(lambda t: log_softmax(x, temperature=t)[:, 0].sum()))(temperature)
    p = np.exp(x[1] / 2) / np.exp(x[1] / 2).sum()
    close(slope[:, 0], [-20 * 2.061154e-9, (p @ x[1] - 1) / 4])


@pytest.mark.parametrize(
    ("x", "temperature", "expected"),
    [
        ([3e38, 1e38], 1e-3, [1, 0]),
        ([2, 2, 1], 1e-30, [0.5, 0.5, 0]),
        ([2, 2, 1], 1e-60, [0.5, 0.5, 0]),
        ([1e30, 0], np.float32(1e30), [1 / (1 + np.exp(-1)), 1 / (1 + np.e)]),
        ([[0, 0], [0, 0]], [[1], [2]], [[0.5, 0.5]] * 2),
    ],
)
def test_extreme_temperatures(x, temperature, expected):
    close(softmax(x, temperature=temperature), expected)


def test_all_axes_no_axes_and_empty_arrays():
    close(softmax(np.zeros((2, 2)), None), np.full((2, 2), 0.25))
    close(softmax([3.0, -INF], ()), [1, 0])
    close(log_softmax(3.0, None), 0)
    for shape in (0, 3), (3, 0):
        x = np.zeros(shape, np.float32)
        outputs = quick_jit(partial(both, temperature=np.ones((1, 1))))(x, x)
        assert {array.shape for array in jax.tree.leaves(outputs)} == {shape}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("lowering", LOWERINGS)
def test_higher_derivatives(name, lowering):
    """Along a line, in mixed modes; on an ordinary row, a confident one and a tied one."""
    x = np.float32([[0.5, -1, 0.25, -INF], [21, 1, -2, -INF], [0, 0, 0, -INF]])
    line = np.float32([1, -2, 0.5, 3])

    def first_entry(step, row):
        return OPERATORS[name](row + step * line, temperature=2 / 3)[0]

    def exact(step, row):
        logits = [(float(a) + step * float(b)) * 1.5 for a, b in zip(row[:3], line, strict=False)]
        p = 1 / sum(mpmath.exp(logit - logits[0]) for logit in logits)
        return p if name == "softmax" else mpmath.log(p)

    second = jax.grad(jax.grad(first_entry))
    orders = [second, jax.jacfwd(jax.jacfwd(first_entry)), jax.jacfwd(second)]
    actual = run(lowering, jax.vmap(lambda row: [fn(0.0, row) for fn in orders]), x)
    with mpmath.workdps(60):
        expected = [[mpmath.diff(partial(exact, row=row), 0, n) for row in x] for n in (2, 2, 3)]
    np.testing.assert_allclose(actual, np.array(expected, np.float64), rtol=2e-5)


@pytest.mark.parametrize("fn", [softmax, log_softmax])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_the_backward_pass_keeps_one_array(fn, dtype):
    kept = jax.eval_shape(lambda x: jax.vjp(fn, x)[1], np.zeros((3, 5), dtype))
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(kept)] == [((3, 5), dtype)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 2}, jaxact.ShapeError, "out of range"),
        ({"axis": (1, -1)}, jaxact.ShapeError, "repeats"),
        ({"where": np.ones(2, bool)}, jaxact.ShapeError, "does not broadcast"),
        ({"where": np.ones(3)}, TypeError, "must be boolean"),
        ({"temperature": -1}, ValueError, "not negative"),
        ({"temperature": NAN}, ValueError, "must be a number"),
        ({"temperature": [[1.0], [-1.0]]}, ValueError, "must not be negative"),
        ({"temperature": np.ones(3)}, jaxact.ShapeError, "constant along axis"),
    ],
)
def test_bad_calls(options, error, message):
    with pytest.raises(error, match=f"^log_softmax: .*{message}"):
        log_softmax(np.ones((2, 3)), **options)
