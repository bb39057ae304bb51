"""Logsumexp and cross-entropy: their bounds, their corners, and their memory."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import assert_close, in_turns, on_cpu, quick_jit, run
from references import losses, softmax
from references.attention import share_of_bound

import jaxact
from jaxact.lowering._native import library

# The last is what gives tangents and higher derivatives.
LOWERINGS = ["native", "portable", "portable:decomposition"]
LENGTHS = [2, 17, 100, 5003, 70_001]
inf, nan = np.inf, np.nan


def value_and_gradient(lowering, fn, x):
    def both(x):
        y, pullback = jax.vjp(fn, x)
        return y, *pullback(jnp.ones_like(y))

    return run(lowering, both, x)


def assert_within_bounds(got, truth, pairs):
    bounds = softmax.VALUE_BOUND, softmax.DERIVATIVE_BOUND
    for result, (true, scale), (constant, factor) in zip(got, pairs, bounds, strict=True):
        assert share_of_bound(result, true, (scale.T * (constant + factor * truth.spread)).T) <= 1


@pytest.mark.many_cases
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize(
    "length, dtype",
    [*((n, np.float32) for n in LENGTHS), *in_turns(LENGTHS, [jnp.bfloat16, np.float16])],
)
def test_logsumexp_is_within_its_bounds(length, dtype, lowering):
    x, _ = softmax.sample(length, dtype, repeats=3)
    truth = losses.Truth(x)
    got = value_and_gradient(lowering, partial(jaxact.logsumexp, axis=-1), x)
    assert_within_bounds(got, truth, truth.logsumexp())


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("as_probabilities", [False, True])
@pytest.mark.parametrize(
    "length, smoothing", [*((n, 0) for n in LENGTHS), *in_turns(LENGTHS, [0.1, 1e-6])]
)
@pytest.mark.many_cases
def test_cross_entropy_is_within_its_bounds(length, as_probabilities, smoothing, lowering):
    x, _ = softmax.sample(length, jnp.bfloat16 if length == 100 else np.float32, repeats=4)
    classes = np.where(np.arange(len(x)) % 2, x.argmax(-1), 0)
    given = (np.arange(length) == classes[:, None]).astype(np.float32)
    if as_probabilities:
        given[::4] = np.random.default_rng(0).dirichlet(np.ones(length), 6)
    labels = given if as_probabilities else classes
    fn = partial(jaxact.cross_entropy, labels=labels, label_smoothing=smoothing)
    truth = losses.Truth(x)
    pairs = truth.cross_entropy((1 - smoothing) * given.astype(np.float64) + smoothing / length)
    got = value_and_gradient(lowering, fn, x)
    assert (got[0].dtype, got[1].dtype) == (np.float32, x.dtype)
    assert_within_bounds(got, truth, pairs)


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_a_gradient_too_large_for_the_cache_is_the_same(as_probabilities):
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((2100, 4099), np.float32), rng.integers(4099, size=2100)
    if as_probabilities:
        labels = rng.random(x.shape, np.float32)

    def gradient(rows):
        fn = partial(jaxact.cross_entropy, labels=labels[rows])
        return value_and_gradient("native", fn, x[rows])[1]

    np.testing.assert_allclose(gradient(np.s_[:])[-40:], gradient(np.s_[-40:]), 1e-6, 1e-6)


@pytest.fixture(params=[20, 90], ids=["short", "long"])
def padded(request):
    """Widens rows to a length at which the kernels take several together, or one at a time."""

    def pad(rows, fill=-inf):
        return np.pad(np.float32(rows), [(0, 0), (0, request.param)], constant_values=fill)

    return pad


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_the_corners_of_logsumexp(padded, lowering):
    x = padded([[0, -40], [-inf, -inf], [inf, 1], [inf, inf], [nan, 1], [3e38, 3e38]])
    y, dx = value_and_gradient(lowering, partial(jaxact.logsumexp, axis=1), x)
    np.testing.assert_allclose(y, [4.248354e-18, -inf, inf, inf, nan, 3e38], 1e-6)
    slopes = [[1, 4.248354e-18], [0, 0], [1, 0], [0.5, 0.5], [nan, nan], [0.5, 0.5]]
    np.testing.assert_allclose(dx, padded(slopes, 0), 1e-6)


def test_logsumexp_of_nothing():
    assert jaxact.logsumexp(np.zeros((2, 0)), 1).tolist() == [-inf, -inf]
    masked = jax.value_and_grad(partial(jaxact.logsumexp, where=[False, False]))
    y, dx = masked(jnp.array([nan, 1]))
    assert (y, dx.tolist()) == (-inf, [0, 0])


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_the_corners_of_class_labels(padded, lowering):
    small = 2.0611537e-9
    rows = [
        ([21, 1], 0, small, [-small, small]),
        ([nan, 1], -100, 0, [0, 0]),
        ([0, 0], -1, nan, [0.5, 0.5]),
        ([0, 0], 92, nan, [0.5, 0.5]),
        ([0, -inf], 1, inf, [1, -1]),
        ([inf, 0], 0, 0, [0, 0]),
        ([nan, 0], 1, nan, [nan, nan]),
    ]
    x, labels, loss, slopes = zip(*rows, strict=True)
    fn = partial(jaxact.cross_entropy, labels=labels, ignore_index=-100)
    y, dx = value_and_gradient(lowering, fn, padded(x))
    np.testing.assert_allclose(y, loss, 1e-6)
    np.testing.assert_allclose(dx, padded(slopes, 0), 1e-6)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_probability_of_zero_adds_nothing(padded, lowering):
    x, labels = padded([[0, 0, -inf]] * 8), padded([[0.25, 0.75, 0]] * 8, 0)
    y, dx = value_and_gradient(lowering, partial(jaxact.cross_entropy, labels=labels), x)
    assert_close((y, dx), (np.full(8, np.log(2)), padded([[0.25, -0.25, 0]] * 8, 0)))
    _, dlabels = value_and_gradient(lowering, partial(jaxact.cross_entropy, x), labels)
    assert_close(dlabels, padded([[np.log(2), np.log(2), 0]] * 8, 0))


@pytest.mark.many_cases
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("as_probabilities", [False, True])
def test_masked_classes_are_as_good_as_absent(padded, as_probabilities, smoothing, lowering):
    x, _ = softmax.sample(20, np.float32)
    labels = np.eye(20, dtype=np.float32)[:6] if as_probabilities else np.arange(6)
    loss = partial(jaxact.cross_entropy, label_smoothing=smoothing)
    y, dx = value_and_gradient(lowering, partial(loss, labels=labels), x)
    where = (np.arange(padded(x).shape[1]) < 20) & (np.arange(6) > 0)[:, None]
    masked = partial(loss, labels=padded(labels, nan) if as_probabilities else labels, where=where)
    got = value_and_gradient(lowering, masked, padded(x, nan))
    assert_close(got, (y * where[:, 0], padded(dx, 0) * where))


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_masked_label_has_an_infinite_loss(lowering):
    fn = partial(jaxact.cross_entropy, labels=np.zeros(8, int), where=np.arange(20) > 0)
    y, dx = value_and_gradient(lowering, fn, np.zeros((8, 20), np.float32))
    assert_close((y, dx), (np.full(8, inf), np.tile((np.arange(20) > 0) / 19, (8, 1))))


@pytest.mark.parametrize(
    "labels, ignore_index, want",
    [
        (np.int64([2**32 + 1, 1]), None, [nan, 1]),
        (np.uint8([255, 156]), -100, [1, 1]),
        (np.uint8([255, 156]), 255, [0, 1]),
        (np.uint32([2**32 - 1, 2]), -1, [nan, 1]),
        (np.int8([-2, -1]), -2, [0, nan]),
    ],
)
def test_no_label_wraps_around(labels, ignore_index, want):
    loss = jaxact.cross_entropy(np.zeros((2, 300), np.float32), labels, ignore_index=ignore_index)
    np.testing.assert_allclose(loss, np.log(300) * np.array(want), 1e-6)


def test_it_agrees_with_optax():
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((3, 30, 4), np.float32), rng.integers(30, size=(3, 4))

    @quick_jit
    def both(x, labels):
        soft = jax.nn.softmax(x[::-1], 1)
        by_class = optax.softmax_cross_entropy_with_integer_labels(x, labels, axis=1)
        ours = [jaxact.cross_entropy(x, given, axis=1) for given in (labels, soft)]
        return ours, [by_class, optax.softmax_cross_entropy(x, soft, 1)]

    assert_close(*both(x, labels))


@pytest.mark.parametrize("axis", [(1, 2), (2, 0), [-1], (0, 1, 2)])
def test_several_class_axes_are_as_in_optax(axis):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 5, 4), np.float32)
    labels = rng.integers(np.prod(np.take(x.shape, axis)), size=np.delete(x.shape, axis))

    @quick_jit
    def both(x, labels):
        axes, soft = tuple(axis), jax.nn.softmax(x[::-1], axis)
        by_class = optax.softmax_cross_entropy_with_integer_labels(x, labels, axes)
        ours = [jaxact.cross_entropy(x, given, axis=axis) for given in (labels, soft)]
        return ours, [by_class, optax.softmax_cross_entropy(x, soft, axes)]

    assert_close(*both(x, labels))


@pytest.mark.many_cases
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("as_probabilities", [False, True])
@pytest.mark.parametrize("length, smoothing", [(17, 0), (5003, 0.1), (100, 1e-6)])
def test_class_weights_are_within_the_bounds(length, smoothing, as_probabilities, lowering):
    x, _ = softmax.sample(length, np.float32, repeats=4)
    classes = np.where(np.arange(len(x)) % 2, x.argmax(-1), 0)
    given = (np.arange(length) == classes[:, None]).astype(np.float32)
    weights = np.random.default_rng(0).choice(np.float32([0, 0.01, 1, 30]), length)
    options = {"label_smoothing": smoothing, "class_weights": weights}
    fn = partial(jaxact.cross_entropy, labels=given if as_probabilities else classes, **options)
    truth = losses.Truth(x)
    targets = (1 - smoothing) * given.astype(np.float64) + smoothing / length
    got = value_and_gradient(lowering, fn, x)
    assert_within_bounds(got, truth, truth.cross_entropy(weights * targets))


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_the_corners_of_class_weights(smoothing, lowering):
    x, labels = np.float32([[0, 0, -inf]] * 4), [0, 2, -100, 3]
    options = {"class_weights": [2, 2, 0], "ignore_index": -100, "label_smoothing": smoothing}
    y, dx = value_and_gradient(lowering, partial(jaxact.cross_entropy, labels=labels, **options), x)
    spread = 4 * smoothing / 3
    assert_close(y, np.log(2) * np.array([2 * (1 - smoothing) + spread, spread, 0, nan]))
    assert_close(dx[:3], np.outer([1 - smoothing, 0, 0], [-1, 1, 0]))


@pytest.mark.parametrize("lowering", LOWERINGS[:2])
@pytest.mark.parametrize("as_probabilities", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_smoothing_and_weights_may_be_traced_and_have_gradients(
    is_weighted, as_probabilities, lowering
):
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((6, 30), np.float32), rng.integers(30, size=6)
    weights, one_hot = rng.random(30, np.float32), np.eye(30, dtype=np.float32)[labels]

    def ours(x, smoothing, weights):
        options = {"label_smoothing": smoothing, "class_weights": weights if is_weighted else None}
        return jaxact.cross_entropy(x, one_hot if as_probabilities else labels, **options).sum()

    def theirs(x, smoothing, weights):
        targets = optax.smooth_labels(one_hot, smoothing) * (weights[None] if is_weighted else 1)
        return optax.softmax_cross_entropy(x, targets).sum()

    def results(fn, smoothings):
        def at(smoothing):
            return [jax.value_and_grad(fn, wanted)(x, smoothing, weights) for wanted in (0, (1, 2))]

        return jax.vmap(at)(smoothings)

    smoothings = np.float32([0, 0.3, 1])  # The slope by these is a difference of two losses.
    assert_close(*(run(lowering, partial(results, fn), smoothings) for fn in (ours, theirs)), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_backward_pass_keeps_one_number_for_each_row(dtype, smoothing):
    x, labels = jnp.zeros((64, 1000), dtype), np.zeros(64, np.int32)
    fn = partial(jaxact.cross_entropy, labels=labels, label_smoothing=smoothing)
    kept = [a for a in jax.tree.leaves(jax.vjp(fn, x)[1]) if jnp.issubdtype(a.dtype, jnp.floating)]
    assert sorted((a.shape, a.dtype) for a in kept) == [((64,), np.float32), (x.shape, dtype)]
    if library.status().problem is None:
        with on_cpu():
            step = jax.jit(jax.value_and_grad(lambda x: fn(x).mean())).lower(np.asarray(x))
        assert step.compile().memory_analysis().temp_size_in_bytes < x.size


@pytest.mark.parametrize("shape", [(64, 4), (33, 37)])
@pytest.mark.parametrize("name", ["logsumexp", "log_softmax"])
def test_logits_that_xla_rounds_differently_for_each_reduction(name, shape):
    """Without LLVM's optimisations, only some loops fuse this multiply-add."""
    unoptimised = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    a, b, c, d = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    got = run(
        "cpu",
        lambda a, b, c, d: getattr(jaxact, name)((a * b + c) * d[0], -1),
        a,
        b,
        c,
        d,
        jit=unoptimised,
    )
    assert_close(got, quick_jit(partial(getattr(jax.nn, name), axis=-1))((a * b + c) * d[0]))
