"""The kernels skip what a low bias rules out, and that changes no result."""

import numpy as np
import pytest
from attention_calls import assert_within_bounds, heads, value_and_gradients
from harness import assert_close

LOWEST = np.finfo(np.float32).min
KEYS = 330


def visible(kind, queries):
    t, s = np.ogrid[KEYS - queries : KEYS, :KEYS]
    return {
        "causal": s <= t,
        "window": (s <= t) & (s > t - 70),
        "first keys and a window": (s < 4) | (abs(s - t) < 20),
        "padding on the right": s < 100,
        "padding on the left": (s <= t) & (s >= 200),
        "nothing": s < 0,
    }[kind]


def assert_like_portable(arrays, dy, **options):
    """That form skips nothing."""
    got, want = (
        value_and_gradients(form, arrays, dy, **options) for form in ("native", "portable")
    )
    assert_close(got, want, 1e-4)
    return got


@pytest.mark.many_cases
@pytest.mark.parametrize("queries", [1, 12, 300])
@pytest.mark.parametrize(
    "kind, low",
    [
        ("causal", LOWEST),
        ("window", -1e4),
        ("window", LOWEST),
        ("first keys and a window", -1e30),
        ("padding on the right", -np.inf),
        ("padding on the left", LOWEST),
        ("nothing", LOWEST),
    ],
)
def test_a_low_bias_gives_what_the_whole_formula_does(kind, low, queries):
    *arrays, dy = heads(np.random.default_rng(0), (2,), queries, KEYS, 2, 1, 8)
    assert_like_portable([*arrays, np.float32(np.where(visible(kind, queries), 0, low))], dy)


@pytest.mark.parametrize("queries", [1, 300])
def test_a_mask_may_leave_only_keys_with_a_low_bias(queries):
    *arrays, dy = heads(np.random.default_rng(0), (), queries, KEYS, 2, 1, 8)
    is_low = np.arange(KEYS) % 200 < 130
    y, *_ = assert_like_portable([*arrays, np.float32(is_low) * LOWEST], dy, mask=is_low)
    assert_close(y, np.broadcast_to(arrays[2][is_low].mean(0), y.shape))


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("low", [-70, -200, -1e4])
def test_a_large_score_makes_up_for_a_low_bias(low, queries):
    query, key, value, dy = heads(np.random.default_rng(0), (), queries, KEYS, 1, 1, 4)
    query[:, 0, 0], key[250, 0, 0] = 1, -low
    bias = np.float32(np.where(np.arange(KEYS) < 64, 0, low))
    assert_within_bounds("native", [query, key, value, bias], dy, scale=1.0)


def test_a_bias_that_falls_with_distance_keeps_every_weight():
    *arrays, dy = heads(np.random.default_rng(0), (), KEYS, KEYS, 2, 1, 8)
    distance = abs(np.subtract.outer(*[np.arange(KEYS)] * 2))
    bias = np.float32(np.multiply.outer([-0.5, -2], distance))
    assert_within_bounds("native", [*arrays, bias], dy)


@pytest.mark.parametrize("operand", [1, 3])
def test_a_nan_under_a_finite_bias_is_not_hidden(operand):
    *arrays, dy = heads(np.random.default_rng(0), (), 70, KEYS, 1, 1, 4)
    arrays.append(np.float32(np.where(np.arange(KEYS) < 64, 0, LOWEST)))
    arrays[operand][300] = np.nan
    assert np.isnan(value_and_gradients("native", arrays, dy)[0]).all()
