"""A gather, weights per edge and a scatter become one sparse product, bad indices included."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, on_cpu, quick_jit, strict_promotion, temporary_bytes
from jax.experimental import checkify
from jax.ops import segment_sum
from plain_jax import assert_same, assert_same_with_gradients, gradient, operators, struct

import jaxact
from jaxact import accelerate

NODES, EDGES = 20, 150
RNG = np.random.default_rng(0)
# Some count from the end, and some are out of range even so.
SENDERS, RECEIVERS = RNG.integers(-NODES - 3, NODES + 3, (2, EDGES), np.int32)


@pytest.fixture(autouse=True)
def _on_cpu():
    with on_cpu():
        yield


def arrays(*shapes):
    return [np.random.default_rng(shape).uniform(0.5, 1, shape).astype("f") for shape in shapes]


def summed(messages, receivers=RECEIVERS):
    return segment_sum(messages, receivers, NODES)


def weighted(x, w, senders=SENDERS, receivers=RECEIVERS):
    return summed(w[:, None] * x[senders], receivers)


def with_modes(read, write, x, w):
    messages = x.at[SENDERS].get(mode=read, fill_value=0) * w[:, None]
    return jnp.zeros((NODES - 1, 5)).at[RECEIVERS].add(messages, mode=write)


X, W = (NODES, 5), (EDGES,)
SPELLINGS = {
    "plain": (lambda x: summed(x[SENDERS]), X),
    "weighted": (weighted, X, W),
    "divided": (lambda x, a, b: summed(x[SENDERS] * a[:, None] / b * 0.5), X, W, (EDGES, 1)),
    "one factor": (lambda x, w: summed(x[SENDERS] * w), X, ()),
    "broadcast": (lambda x, w: summed(x[SENDERS] * jnp.broadcast_to(w, (EDGES, 5))), X, (EDGES, 1)),
    "onto x": (lambda x: x.at[RECEIVERS].add(x[SENDERS]), X),
    "one list": (lambda x: summed(x[SENDERS], SENDERS), X),
    "vector": (
        lambda x, w: summed(x[np.tile(SENDERS, 4)] * w, np.tile(RECEIVERS, 4)),
        (9,),
        (600,),
    ),
    "matrices": (lambda x, w: summed(x[SENDERS] * w), (NODES, 2, 3), (EDGES, 1, 1)),
    "heads": (lambda x, w: summed(x[SENDERS] * w[..., None]), (NODES, 2, 3), (EDGES, 2)),
    "signals": (jax.vmap(weighted, (0, None)), (3, *X), W),
    "signals and weights": (jax.vmap(weighted), (3, *X), (3, *W)),
    "graphs": (
        lambda x, w: jax.vmap(weighted)(
            x, w, *np.stack([[SENDERS, RECEIVERS]] * 2, 1) - [[0], [1]]
        ),
        (2, *X),
        (2, *W),
    ),
    **{
        f"{read}, {write}": (partial(with_modes, read, write), X, W)
        for read, write in [("fill", "clip"), ("clip", "promise_in_bounds"), ("fill", "drop")]
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_values_and_gradients_are_jax_s(name):
    fn, *shapes = SPELLINGS[name]
    args = arrays(*shapes)
    assert operators(fn, *args) == {"jaxact_edge_sum"}
    both = gradient(fn, tuple(range(len(args))))
    assert "scatter" not in str(jax.make_jaxpr(accelerate(both))(*args))
    assert_same_with_gradients(fn, *args, tolerance=1e-4)


def test_take_reads_nan_out_of_range():
    def fn(x, w):
        return summed(jnp.take(x, SENDERS, axis=0) * w[:, None])

    def both_modes(fn):
        return lambda *a: (jax.jvp(fn, a, a), jax.vjp(fn, *a)[1](jnp.ones(X)))

    args = arrays(X, W)
    assert operators(fn, *args) == {"jaxact_edge_sum"}
    (y, _), (dx, dw) = assert_same(fn, *args, outside=both_modes)
    assert np.isnan(y).any() and np.isnan(dw).any() and not np.isnan(dx).any()


@pytest.mark.parametrize("write", ["drop", "promise_in_bounds"])
def test_second_derivatives_in_any_order(write):
    def curvatures(fn):
        def squared_slope(*args):
            return sum((g**2).sum() for g in gradient(fn, (0, 1))(*args))

        return lambda *a: (jax.grad(squared_slope, (0, 1))(*a), jax.jvp(squared_slope, a, a))

    fn = partial(with_modes, "promise_in_bounds", write)
    assert_same(fn, *arrays(X, W), outside=curvatures, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_index_types_under_strict_promotion(dtype):
    args = [*arrays(X, W), SENDERS.astype(dtype), RECEIVERS.astype(dtype)]
    with strict_promotion():
        assert operators(weighted, *args) == {"jaxact_edge_sum"}
        assert_same(weighted, *args)


def test_half_precision_is_rounded_once():
    x, w = (array.astype(jnp.bfloat16) for array in arrays(X, W))
    got = quick_jit(accelerate(weighted))(x, w)
    assert got.dtype == x.dtype
    assert_close(got, np.float64(weighted(jnp.float32(x), jnp.float32(w))))


@pytest.mark.parametrize(
    "fn, shapes, reason",
    [
        (lambda x, w: summed(x[SENDERS] * w), [X, (EDGES, 5)], "edges by features already"),
        (lambda x: (summed(m := x[SENDERS]), m), [X], "used elsewhere"),
        (lambda x: summed(x.at[SENDERS].get(mode="fill", fill_value=2)), [X], "other than 0"),
        (lambda x: x.at[RECEIVERS].add(x[SENDERS]), [(1000, 5)], "more nodes than"),
        (lambda x: summed(x[SENDERS[:9]], RECEIVERS[:9]), [X], "only on many"),
        (lambda x: summed(x[SENDERS] ** 2), [X], None),
        (lambda x, w: summed(w / x[SENDERS]), [X, (EDGES, 1)], None),
        (lambda x: summed(x[SENDERS, :4]), [X], None),
        (lambda x: summed(x[:, SENDERS]), [(EDGES, EDGES)], None),
    ],
)
def test_what_is_left(fn, shapes, reason):
    args = arrays(*shapes)
    report = jaxact.explain(accelerate(fn), *args)
    assert not list(report)
    assert [reason in left.reason for left in report.left] == [True] * (reason is not None)
    assert_same(fn, *args)


@pytest.mark.parametrize("outside", [True, False])
def test_no_array_of_edges_by_features(outside):
    edges, width = 10**5, 64
    args = struct(NODES, width), struct(edges), *[struct(edges, dtype=np.int32)] * 2
    step = (
        gradient(accelerate(weighted), (0, 1))
        if outside
        else accelerate(gradient(weighted, (0, 1)))
    )
    assert temporary_bytes(step, *args) < 4 * edges * width / 8


def test_checkify_still_finds_a_bad_index():
    checked = quick_jit(checkify.checkify(accelerate(weighted), checkify.index_checks))
    good = SENDERS % NODES
    for senders, receivers, is_bad in (good, good, 0), (good + 1, good, 1), (good, good - 1, 1):
        error, _ = checked(*arrays(X, W), senders, receivers)
        assert ("out-of-bounds" in (error.get() or "")) == is_bad
