"""Random calls of attention, and the check of one against float64."""

import jax
import numpy as np
from harness import run
from references.attention import Truth, share_of_bound

import jaxact


def heads(rng, batch, queries, keys, query_heads, key_heads, width, value_width=None):
    """A query, a key, a value and a cotangent."""
    value_width = value_width or width
    sizes = [
        (queries, query_heads, width),
        (keys, key_heads, width),
        (keys, key_heads, value_width),
        (queries, query_heads, value_width),
    ]
    return [rng.standard_normal((*batch, *size), np.float32) for size in sizes]


def with_gradients(**options):
    """The value comes twice, since without gradients another kernel may give it."""

    def fn(query, key, value, bias=None, sinks=None):
        return jaxact.dot_product_attention(query, key, value, bias, sinks=sinks, **options)

    def results(arrays, dy):
        y, pullback = jax.vjp(fn, *arrays)
        return fn(*arrays), y, *jax.tree.leaves(pullback(dy))

    return results


def value_and_gradients(lowering, arrays, dy, **options):
    return run(lowering, with_gradients(**options), arrays, dy)


def assert_within_bounds(lowering, arrays, dy, **options):
    truth = Truth(*arrays, **options)
    true = [*[truth.value()] * 2, *truth.gradients(dy)]
    bounds = [*[truth.value_bound()] * 2, *truth.gradient_bounds(dy)]
    got = value_and_gradients(lowering, arrays, dy, **options)
    shares = [share_of_bound(*each) for each in zip(got, true, bounds, strict=True)]
    assert np.max(shares) <= 1, shares


def random_call(rng):
    batch = [(), (2,), (2, 3)][rng.integers(3)]
    queries = rng.choice([1, 2, 7, 64, 65, 150, 300])
    keys = rng.choice([1, 5, 63, 64, 130, 290])
    key_heads, group = rng.integers(1, 4), rng.choice([1, 1, 2, 3])
    widths = rng.choice([1, 3, 8, 16, 24, 32, 50, 80], 2)
    *arrays, dy = heads(rng, batch, queries, keys, key_heads * group, key_heads, *widths)
    scores = (*batch, key_heads * group, queries, keys)

    def some_shape():
        return [size if rng.random() < 0.6 else 1 for size in scores[rng.integers(3) :]]

    if rng.random() < 0.5:
        bias = rng.standard_normal(some_shape(), np.float32)
        arrays.append(np.where(rng.random(bias.shape) < 0.05, -np.inf, bias))
    options = {
        "mask": rng.random(some_shape()) < rng.choice([0.02, 0.7, 0.9999]),
        "is_causal": True,
        "local_window_size": tuple(rng.integers(-2, 100, 2)),
        "query_seq_lengths": rng.integers(-1, queries + 3, batch),
        "key_value_seq_lengths": rng.integers(-1, keys + 3, batch),
        "scale": rng.choice([-0.3, 0.0, 2.0]),
    }
    return arrays, dy, {name: value for name, value in options.items() if rng.random() < 0.3}
