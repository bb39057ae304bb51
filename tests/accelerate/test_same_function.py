"""Programs that are easy to swap for a function that is nearly the same. Plain JAX is the judge."""

from functools import partial

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import in_turns, on_cpu, python, quick_jit, temporary_bytes
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P
from plain_jax import assert_same, assert_same_with_gradients, gradient, normal, operators, struct

import jaxact
from jaxact import accelerate

LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    with on_cpu():
        yield


# Operands of several types.


def attend(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


def test_an_expected_position():
    y = accelerate(attend)(jnp.array([[0.9]]), jnp.array([[-0.9], [0.9]]), jnp.arange(2))
    np.testing.assert_allclose(y, [1 / (1 + np.exp(-1.62))], rtol=1e-6)


@pytest.mark.parametrize(
    "operand, dtype",
    in_turns(range(3), [*[np.int32] * 3, jnp.bfloat16, np.uint32, bool, np.int8, np.float16]),
)
def test_attention_with_one_operand_of_another_type(operand, dtype):
    args = [normal(5, 3), normal(7, 3), normal(7, 2)]
    args[operand] = abs(2 * args[operand]).astype(dtype)
    assert operators(attend, *args) == {"jaxact_dot_product_attention"}
    assert_same_with_gradients(attend, *args)


def test_a_divisor_in_half_precision_is_not_inverted_in_it():
    def fn(q, k, v, divisor):
        return jax.nn.softmax(q @ k.T / divisor) @ v

    assert_same(fn, 4 * normal(5, 3), normal(7, 3), normal(7, 2), jnp.bfloat16(3))


def test_integers_that_a_cast_wraps_round():
    def fn(q, k, v):
        return attend(q, k, v.astype(np.int32))

    assert_same(fn, normal(5, 3), normal(2, 3), np.uint32([2**32 - 1, 2]))


TRACES = """
import jax, jax.numpy as jnp, jaxact

def step(q, k, v, w, labels):
    y = jax.nn.gelu(jax.nn.softmax(q @ k.T) @ v @ w)
    log_p = jax.nn.log_softmax(jax.nn.standardize(y))
    return -jnp.take_along_axis(log_p, labels, 1).sum()

for types in ["float32", "float32", "int32"], ["float16", "uint32", "bfloat16"]:
    args = [jnp.ones((4, 4), dtype) for dtype in (*types, "float32", "int32")]
    for fn in step, jax.grad(step, (0, 3)):
        print(jax.jit(jaxact.accelerate(fn)).lower(*args).as_text())
"""


@pytest.mark.thorough
def test_the_program_does_not_depend_on_the_hash_seed():
    assert len({python("-c", TRACES, PYTHONHASHSEED=str(seed)).stdout for seed in range(5)}) == 1


# A mask beside a bias.

Q, K, V = normal(3, 2, 6, 2, 4)
BIAS, CAUSAL = normal(1, 2, 6, 6), np.tri(6, dtype=bool)
IS_PADDING = (np.arange(6) < np.array([[2], [0]]))[:, None, None]


def by_hand(q, k, v, bias, *, mask=CAUSAL, fill):
    scores = jnp.where(mask, jnp.einsum("btnh,bsnh->bnts", q, k) + bias, fill)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), v)


@pytest.mark.parametrize(
    "fn",
    [
        partial(jax.nn.dot_product_attention, key_value_seq_lengths=np.int32([4, 4])),
        partial(nn.dot_product_attention, mask=np.arange(6) < 4),
        partial(by_hand, mask=np.arange(6) < 4, fill=-1e9),
        partial(by_hand, mask=np.arange(6) < 4, fill=-np.inf),
    ],
)
def test_a_masked_key_reaches_nothing_in_spite_of_a_bias(fn):
    keys = K.copy()
    keys[0, 4:], keys[1, 4], keys[1, 5] = np.nan, np.inf, 1e38
    assert operators(fn, Q, keys, V, BIAS) == {"jaxact_dot_product_attention"}
    assert np.isfinite(assert_same(fn, Q, keys, V, BIAS)).all()


@pytest.mark.parametrize(
    "fn, low",
    [
        (partial(jax.nn.dot_product_attention, is_causal=True), LOWEST),
        (partial(jax.nn.dot_product_attention, is_causal=True), -np.inf),
        (partial(jax.nn.dot_product_attention, is_causal=True), -1e4),
        (partial(nn.dot_product_attention, mask=CAUSAL), LOWEST),
        (partial(by_hand, fill=-1e9), -1e9),
        (partial(by_hand, fill=-1e9), -1e30),
    ],
)
def test_padding_on_the_left_as_a_bias(fn, low):
    bias = np.where(IS_PADDING, np.float32(low), BIAS)
    assert operators(fn, Q, K, V, bias) == {"jaxact_dot_product_attention"}
    assert_same_with_gradients(fn, Q, K, V, bias, tolerance=2e-3 if low == -1e4 else 2e-5)


def test_padding_on_the_left_of_some_mapped_examples_with_grouped_heads():
    fn, bias = partial(jax.nn.dot_product_attention, is_causal=True), IS_PADDING * LOWEST
    args = Q, K[:, :, :1], V[:, :, :1], bias
    assert_same(fn, *args, outside=lambda fn: jax.vmap(gradient(fn, (0, 1, 2))))
    assert "stablehlo.case" in jax.jit(jax.vmap(accelerate(fn))).lower(*args).as_text()


def test_a_long_sequence_with_padding_is_spelled_out_in_blocks():
    fn, heads = (
        partial(nn.dot_product_attention, mask=np.tri(515, dtype=bool)),
        normal(3, 515, 4, 8),
    )
    bias = np.where(np.arange(515) < 70, LOWEST, normal(4, 515, 515))
    assert_same(fn, *heads, bias, outside=partial(gradient, argnums=(0, 1, 2, 3)))
    assert temporary_bytes(accelerate(fn), *heads, bias) < bias.nbytes


@pytest.mark.parametrize("sharded", ["queries", "heads"])
def test_padding_on_several_devices(sharded):
    """Only the first device has queries that see nothing but padding."""

    def fn(q, k, v, mask):
        return by_hand(q, k, v, IS_PADDING * LOWEST, mask=mask, fill=-1e9)

    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))):
        if sharded == "queries":
            specs = P(None, "d"), P(), P(), P("d")
            outside = partial(jax.shard_map, in_specs=specs, out_specs=specs[0])
        else:
            specs, outside = (*[P(None, None, "d")] * 3, P()), lambda fn: fn
        args = jax.device_put((Q, K, V, CAUSAL), specs)
        assert_same(fn, *args, outside=lambda fn: gradient(outside(fn), (1, 2)))


NO_KEY = np.tri(4, k=-1, dtype=bool)  # For the first query.


def test_a_bias_after_the_mask_has_a_gradient_for_a_query_with_no_key():
    def fn(q, k, v, bias):
        return jax.nn.softmax(jnp.where(NO_KEY, q @ k.T, -1e9) + bias) @ v

    assert_same_with_gradients(fn, *normal(4, 4, 4))


@pytest.mark.parametrize(
    "scores",
    [
        lambda s, bias: jnp.where(NO_KEY, (s + bias).astype(np.float32), -1e9),
        lambda s, bias: (s * 0 + jnp.where(NO_KEY, bias, -6e4)).astype(np.float32) * 2,
    ],
)
def test_a_narrow_bias_does_not_overflow_in_a_wider_step(scores):
    def fn(q, k, v, bias):
        return jax.nn.softmax(scores(q @ k.T, bias)).astype(v.dtype) @ v

    assert np.isfinite(assert_same(fn, *np.float16(normal(4, 4, 4)), tolerance=1e-2)).all()


# Values in several roles, and odd ones.


def norm_plus_its_mean(x, _):
    mean = x.mean(0, keepdims=True)
    return (x - mean) * lax.rsqrt(x.var(0, keepdims=True) + 1e-5) + mean


def scores_as_their_own_bias(q, k):
    scores = q @ k.T
    return jax.nn.softmax(scores * 2 + scores.T) @ k


def two_broadcasts(x, _):
    a, b = (jnp.broadcast_to(x[:, :1], (4, 4)) for _ in range(2))
    top = b.max(1, keepdims=True)
    return jnp.exp(a - top) / jnp.exp(b - top).sum(1, keepdims=True)


ODD = {
    "its own labels": lambda x, _: ((log_p := jax.nn.log_softmax(x)).T * log_p).sum(1),
    "its own values": lambda q, k: (weights := jax.nn.softmax(q @ k.T)) @ weights.T,
    "its own bias": norm_plus_its_mean,
    "scores as a bias": scores_as_their_own_bias,
    "two broadcasts": two_broadcasts,
    "integer labels": lambda x, _: jnp.einsum(
        "ij,ij->ij", np.eye(4, dtype=int), jax.nn.log_softmax(x)
    ).sum(1),
    "weights times 0": lambda q, k: (jax.nn.softmax(q @ k.T) * 0) @ k,
    "a complex average": lambda x, _: (
        (
            lax.reduce_window(x * 1j, 0j, lax.add, (2, 2), (1, 1), "VALID")
            / jnp.full((3, 3), 4.0).astype(np.complex64)
        ).imag
    ),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_program(name):
    if "complex" in name:
        assert_same(ODD[name], *normal(2, 4, 4))
    else:
        assert_same_with_gradients(ODD[name], *normal(2, 4, 4))


def test_a_narrow_slope_under_strict_promotion():
    def fn(x, slope):
        return 2 * jax.nn.leaky_relu(x, slope.astype(np.float32))

    with jax.numpy_dtype_promotion("strict"):
        assert_same(fn, normal(4), np.float16(normal(4)))


# Labels that name no class.


def picked_log_probability(x, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1)[:, 0]


def test_an_ignored_label_has_no_gradient():
    def fn(x):
        return -jnp.take_along_axis(jax.nn.log_softmax(x), jnp.array([[-100]]), 1).sum()

    np.testing.assert_array_equal(jax.grad(accelerate(fn))(jnp.zeros((1, 4))), 0)


@pytest.mark.parametrize("classes", [4, 300])
@pytest.mark.parametrize(
    "loss", [picked_log_probability, optax.softmax_cross_entropy_with_integer_labels]
)
def test_each_spelling_keeps_its_gradient_for_labels_out_of_range(loss, classes):
    x, labels = normal(5, classes), np.int32([-classes - 1, classes, -1, 2, 2**31 - 1])
    assert operators(loss, x, labels) == {"jaxact_cross_entropy"}
    assert_same(loss, x, labels)

    def total(x, labels):
        return jnp.where(labels == 2, 0, loss(x, labels)).sum()

    assert_same(total, x, labels, outside=jax.grad)
    assert_same(jax.grad(total), x, labels)


def test_a_wide_label_does_not_wrap_round_to_a_class():
    with jax.enable_x64(True):
        labels = np.int64([2**32 + 1, 1 - 2**32, 2**32 - 1, 1])
        loss = jaxact.cross_entropy(normal(4, 300), labels)
    assert np.isnan(loss).tolist() == [True, True, True, False]


# Broadcast operands.


BROADCASTS = {
    "the top 64": (
        lambda x, top: -jnp.take_along_axis(jax.nn.log_softmax(x), top, 1),
        [struct(256, 32000), struct(256, 64, dtype=np.int32)],
    ),
    "all pairs of distributions": (
        lambda x, p: -(p[:, None] * jax.nn.log_softmax(x)).sum(-1),
        [struct(64, 1000), struct(64, 1000)],
    ),
    "one table of values": (
        lambda q, k, v: jax.nn.softmax(jnp.einsum("bh,bsh->bs", q, k)) @ v,
        [struct(512, 8), struct(512, 2048, 8), struct(2048, 512)],
    ),
    "values for all heads": (
        attend,
        [struct(16, 8, 2, 16), struct(16, 8, 512, 16), struct(16, 1, 512, 256)],
    ),
    "an activation of repeated rows": (
        lambda x: jnp.tanh(jnp.broadcast_to(x, (256, 4096))).sum(1),
        [struct(4096)],
    ),
    "a softmax of repeated rows": (
        lambda x: jax.nn.softmax(jnp.broadcast_to(x, (256, 4096))).sum(1),
        [struct(4096)],
    ),
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_a_broadcast_operand_is_not_written_out(name):
    fn, args = BROADCASTS[name]
    for outside in (lambda fn: fn), gradient:
        got, want = (temporary_bytes(outside(f), *args) for f in (accelerate(fn), fn))
        assert got <= 2 * want + 2**20  # A softmax's kernel does not work in place.
    explanation = jaxact.explain(accelerate(fn), *args)
    if "activation" in name:  # It is applied before the broadcast.
        assert [record.shapes for record in explanation] == [((4096,),)]
    else:
        assert any("broadcast" in left.reason for left in explanation.left)


# An activation that has been differentiated, after a product or a norm.


def in_cond(fn):
    return lambda w, x: lax.cond(x.sum() < 99, fn, lambda w, x: w.sum(), w, x)


def in_scan(fn):
    return lambda w, x: lax.scan(lambda total, x: (total + fn(w, x), None), 0.0, x[None])[0]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "activation, inside",
    in_turns([jax.nn.leaky_relu, jax.nn.elu, jax.nn.softplus], [lambda fn: fn, in_cond, in_scan]),
)
@pytest.mark.parametrize("is_norm", [False, True], ids=["product", "norm"])
def test_the_gradient_of_a_layer_with_its_activation(activation, inside, is_norm):
    def loss(w, x):
        return activation(jax.nn.standardize(x, 0) * w[0] + w[1] if is_norm else x @ w).sum()

    assert_same(jax.vmap(jax.grad(inside(loss)), (None, 0)), normal(4, 4), normal(3, 5, 4))


@pytest.mark.thorough
def test_the_gradient_of_a_diffrax_step():
    def loss(w, y):
        term = diffrax.ODETerm(lambda t, y, w: jax.nn.softplus(y @ w))
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.5, y, w, max_steps=4).ys.sum()

    assert_same(jax.grad(loss), normal(4, 4) / 4, normal(3, 4))


# checkify.


def error_of(fn, checks, *args):
    return quick_jit(checkify.checkify(fn, checks))(*args)[0].get()


@pytest.mark.parametrize(
    "loss", [picked_log_probability, optax.softmax_cross_entropy_with_integer_labels]
)
def test_checkify_finds_a_label_out_of_range(loss):
    for fn in loss, accelerate(loss), jax.jit(accelerate(loss)), gradient(accelerate(loss)):
        checked = quick_jit(checkify.checkify(fn, checkify.index_checks))
        for label, is_wrong in (99, True), (6, True), (-7, True), (-6, False):
            error = checked(normal(3, 6), np.int32([0, label, 5]))[0].get()
            assert "out-of-bounds" in error if is_wrong else error is None


def test_checkify_names_the_label_and_lets_an_ignored_one_pass():
    fn, x = partial(jaxact.cross_entropy, ignore_index=-100), normal(2, 6)
    assert "index 99 is out" in error_of(fn, checkify.index_checks, x, np.int32([-100, 99]))
    assert error_of(fn, checkify.all_checks, x, np.int32([-100, 5])) is None
    assert error_of(jaxact.cross_entropy, checkify.all_checks, x, 99 * abs(x)) is None


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: jax.nn.relu(x @ w),
        lambda x, w: jnp.tanh(lax.conv(x[:, :, None], w[:, :, None], (1,), "VALID")),
        lambda x, w: jax.nn.standardize(x),
        lambda x, w: attend(x, w, w),
        lambda x, w: nn.avg_pool(x[..., None], (2,)),
    ],
)
def test_checkify_finds_inf_minus_inf(fn):
    x, w = np.float32([[np.inf, -np.inf], [1, 2]]), np.ones((2, 2), np.float32)
    assert operators(fn, x, w)
    for checked in fn, accelerate(fn):
        assert "nan generated" in error_of(checked, checkify.float_checks, x, w)
        assert error_of(checked, checkify.float_checks, w, w) is None


def test_checkify_finds_a_query_with_no_key():
    fn = partial(by_hand, mask=np.tri(6, k=-1, dtype=bool), fill=-np.inf)
    for checked in fn, accelerate(fn):
        assert "nan generated" in error_of(checked, checkify.float_checks, Q, K, V, BIAS)


@pytest.mark.parametrize("fn", [jax.nn.relu, partial(nn.max_pool, window_shape=(2,))])
def test_checkify_lets_a_nan_through_what_only_selects(fn):
    x = np.float32([[np.nan], [1]])
    assert [error_of(f, checkify.float_checks, x) for f in (fn, accelerate(fn))] == [None] * 2
