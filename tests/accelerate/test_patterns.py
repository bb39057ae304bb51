"""The operators that `accelerate` finds in loose arithmetic, and their near misses."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import assert_close, in_turns, on_cpu, quick_jit, strict_promotion, uses_of
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxact import _compat, accelerate

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
# Axes of equal size, so that a wrong one still fits.
X, Y, Z = RNG.standard_normal((3, 4, 4, 4, 4), np.float32)
LABELS = RNG.integers(4, size=(4, 4, 4))
MASK = (RNG.random((4, 1, 4, 4)) < 0.6) | np.eye(4, dtype=bool)
HOLED = MASK & (np.arange(4) != 2)[:, None]  # Query 2 has no key.
LOWEST = np.finfo(np.float32).min

ATTENTION, LOSS = ["dot_product_attention"], ["cross_entropy"]
BATCH_NORM, GROUP_NORM = ["moments", "batch_norm"], ["moments", "group_norm"]


def swapped(fn, *args):
    return [use.operator.name for use in uses_of(accelerate(fn), *args)]


def assert_same(fn, *args, tolerance=2e-5):
    def run(fn, args):
        y, pullback = jax.vjp(fn, *args)
        cotangents = jax.tree.map(lambda a: jnp.resize(Z, a.shape).astype(a.dtype), y)
        return fn(*args), pullback(cotangents)

    with on_cpu():
        got, want = quick_jit(lambda *a: (run(accelerate(fn), a), run(fn, a)))(*args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, tolerance)


def linen(module):
    """The module on x, with parameters cut from y. It gives any running statistics too."""

    def apply(x, y, _):
        variables = jax.eval_shape(module.init, KEY, x)
        leaves, tree = jax.tree.flatten(variables)
        leaves = [1 + jnp.resize(y[i], a.shape) ** 2 for i, a in enumerate(leaves)]
        return module.apply(jax.tree.unflatten(tree, leaves), x, mutable="batch_stats")

    return apply


def equinox(module, mapped=1):
    def apply(x, y, _):
        leaves, tree = jax.tree.flatten(module)
        fn = jax.tree.unflatten(tree, [jnp.resize(y[i], a.shape) for i, a in enumerate(leaves)])
        for _ in range(mapped):
            fn = jax.vmap(fn)
        return fn(x)

    return apply


def equinox_batch_norm(x, *_):
    module, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")
    y, state = jax.vmap(module, (0, None), (0, None), axis_name="batch")(x, state)
    return y, [a for a in jax.tree.leaves(state) if a.dtype == np.float32]


def norm(x, y, _, mean_axis=-1, var_axis=-1, ddof=0, eps=1e-5):
    var = x.var(var_axis, ddof=ddof, keepdims=True)
    return (x - x.mean(mean_axis, keepdims=True)) / jnp.sqrt(var + eps) * y[0, 0, 0] + y[1, 0, 0]


def attend(q, k, v, scores=lambda s: s, weights=lambda p: p, axis=-1, spec="bhts,bhsd->bhtd"):
    s = scores(jnp.einsum("bhtd,bhsd->bhts", q, k) / jnp.sqrt(4))
    return jnp.einsum(spec, weights(jax.nn.softmax(s, axis)), v)


def zeroed(hide, change):
    def fn(q, k, v):
        mask = jnp.asarray(HOLED)
        return attend(q, k, v, lambda s: hide(mask, s, -1e9), lambda p: change(p, mask))

    return fn


def folded_norm(shift, axis=-1):
    def fn(x, y, _):
        mean, inv = x.mean(axis, keepdims=True), lax.rsqrt(x.var(axis, keepdims=True) + 1e-3)
        inv *= y[0, 0, 0]
        return x * inv + shift(y[1, 0, 0], mean, inv)

    return fn


def mean_square(x):
    return (x**2.0).mean(-1, keepdims=True) + 1e-3


def with_weights(q, k, v):
    p = jax.nn.softmax(q @ k.mT)
    return p @ v, p


def dropped(weights, rate=0.4):
    return jnp.where(jax.random.bernoulli(KEY, 1 - rate, weights.shape), weights / (1 - rate), 0)


with_dropout = partial(
    nn.dot_product_attention, dropout_rng=KEY, dropout_rate=0.3, broadcast_dropout=False
)


def with_column(q, k, v, first=False, kept=np.s_[:-1], mask=None, shift=0):
    scores = q @ k.mT if mask is None else jnp.where(mask, q @ k.mT, -1e9)
    sinks = jnp.broadcast_to(jnp.sin(v[0, :, :1, :1]) + shift, (*scores.shape[:-1], 1))
    joined = jnp.concatenate([sinks, scores] if first else [scores, sinks], -1)
    return jax.nn.softmax(joined)[..., kept] @ v


def with_term(q, k, v, term=jnp.exp, divide=jnp.divide):
    scores, sinks = q @ k.mT, jnp.sin(v[:1, :, :1, :1])
    top = jnp.maximum(scores.max(-1, keepdims=True), sinks)
    weights = jnp.exp(scores - top)
    return divide(weights, weights.sum(-1, keepdims=True) + term(sinks - top)) @ v


def with_exponentials(x, *_):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True), e


def with_mean(x, *_):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) * lax.rsqrt(((x - mean) ** 2).mean(-1, keepdims=True) + 1e-5), mean


def scaled_by_its_mean(x, *_):
    mean = x.mean((0, 1, 2))
    return (x - mean) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * jnp.sin(mean)


def with_log_probabilities(x, y, _):
    log_p = jax.nn.log_softmax(x)
    return -(y * log_p).sum(-1), log_p


def of_x(fn, **options):
    return lambda x, *_: fn(x, **options)


def jax_attention(**options):
    return partial(jax.nn.dot_product_attention, **options)


integer_loss = optax.softmax_cross_entropy_with_integer_labels

CASES = {
    "softmax": (of_x(jax.nn.softmax), ["softmax"]),
    "softmax of two axes": (of_x(jax.nn.softmax, axis=(0, 2)), ["softmax"]),
    "masked softmax": (of_x(jax.nn.softmax, where=HOLED), ["softmax"]),
    "mapped softmax": (of_x(jax.vmap(jax.vmap(jax.nn.softmax, 1, 2), 2)), ["softmax"]),
    "softmax of a reshape": (lambda x, *_: jax.nn.softmax(x[:3].T.reshape(6, 32)), ["softmax"]),
    "softmax of a broadcast": (lambda x, *_: jax.nn.softmax(jnp.tile(x, 2)), ["softmax"]),
    "softmax by hand": (lambda *a: with_exponentials(*a)[0], ["softmax"]),
    "its exponentials are needed": (with_exponentials, []),
    "its sum is misplaced": (
        lambda x, *_: (e := jnp.exp(x - x.max(-1, keepdims=True))) / e.sum(-1)[:, :, None],
        [],
    ),
    "its sum has another axis": (
        lambda x, *_: (e := jnp.exp(x - x.max(-1, keepdims=True))) / e.sum(0, keepdims=True),
        [],
    ),
    "its maximum is another's": (
        lambda x, y, _: (e := jnp.exp(x - y.max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
        [],
    ),
    "gelu in another order": (
        lambda x, *_: 0.5 * x * (jnp.tanh((x * x * x * 0.044715 + x) * (2 / np.pi) ** 0.5) + 1),
        ["gelu"],
    ),
    "gelu by erf": (lambda x, *_: x * 0.5 * (1 + lax.erf(x / np.sqrt(2))), ["gelu"]),
    "silu by hand": (lambda x, y, _: jax.nn.sigmoid(z := x * y) * z, ["silu"]),
    "a sigmoid of other data": (lambda x, y, _: jax.nn.sigmoid(x * y) * x, ["sigmoid"]),
    "logsumexp by hand": (
        lambda x, *_: x.max(1) + jnp.log(jnp.exp(x - x.max(1, keepdims=True)).sum(1)),
        ["logsumexp"],
    ),
    "gelu of a transpose": (lambda x, *_: jax.nn.gelu(x.T), ["gelu"]),
    "logsumexp": (of_x(jax.nn.logsumexp), ["logsumexp"]),
    "logsumexp with its axes": (of_x(jax.nn.logsumexp, axis=1, keepdims=True), ["logsumexp"]),
    "masked logsumexp": (of_x(jax.nn.logsumexp, axis=-1, where=MASK), ["logsumexp"]),
    "weighted logsumexp": (lambda x, y, _: jax.nn.logsumexp(x, -1, b=y * y), []),
    "class labels": (of_x(integer_loss, labels=LABELS), LOSS),
    "negative labels": (of_x(integer_loss, labels=LABELS - 2), LOSS),
    "small labels": (of_x(integer_loss, labels=LABELS.astype(np.uint8)), LOSS),
    "classes first": (of_x(integer_loss, labels=LABELS, axis=1), LOSS),
    "classes on two axes": (of_x(integer_loss, labels=3 * LABELS[0], axis=(0, 2)), LOSS),
    "one row": (lambda x, *_: integer_loss(x[:1, :1, 0], LABELS[:1, :1, 0]), LOSS),
    "mapped labels": (lambda x, *_: jax.vmap(integer_loss)(x[0, 0], LABELS[0, 0]), LOSS),
    "labels by hand": (
        lambda x, *_: -jnp.take_along_axis(jax.nn.log_softmax(x), LABELS[..., None], -1),
        LOSS,
    ),
    "labels and a mask": (of_x(integer_loss, labels=LABELS, where=MASK), ["logsumexp"]),
    "a label along another axis": (
        lambda x, *_: (
            jax.nn.logsumexp(x, 3) - jnp.take_along_axis(x, LABELS[:, :, None], 2)[:, :, 0]
        ),
        ["logsumexp"],
    ),
    "two labels for each row": (
        lambda x, *_: -jnp.take_along_axis(jax.nn.log_softmax(x[0]), LABELS[..., :2], -1),
        LOSS,
    ),
    "clipped labels": (
        lambda x, *_: (
            -jnp.take_along_axis(jax.nn.log_softmax(x), 9 * LABELS[..., None], -1, "clip")
        ),
        ["log_softmax"],
    ),
    "probabilities": (lambda x, y, _: optax.softmax_cross_entropy(x, y), LOSS),
    "masked probabilities": (lambda x, y, _: optax.softmax_cross_entropy(x, Y, where=MASK), LOSS),
    "its logarithms are needed": (with_log_probabilities, ["log_softmax"]),
    "linen layer norm": (linen(nn.LayerNorm()), ["layer_norm"]),
    "in two passes": (linen(nn.LayerNorm(use_fast_variance=False, use_bias=False)), ["layer_norm"]),
    "along channels first": (linen(nn.LayerNorm(reduction_axes=1, feature_axes=1)), ["layer_norm"]),
    "linen RMS norm": (linen(nn.RMSNorm()), ["rms_norm"]),
    "linen group norm": (linen(nn.GroupNorm(2)), GROUP_NORM),
    "one bare group": (linen(nn.GroupNorm(1, use_scale=False)), GROUP_NORM),
    "linen instance norm": (linen(nn.InstanceNorm()), GROUP_NORM),
    "linen batch norm": (linen(nn.BatchNorm(use_running_average=False)), BATCH_NORM),
    "its channels first": (linen(nn.BatchNorm(use_running_average=False, axis=1)), BATCH_NORM),
    "equinox layer norm": (equinox(eqx.nn.LayerNorm((4, 4)), 2), ["layer_norm"]),
    "equinox RMS norm": (equinox(eqx.nn.RMSNorm(4), 3), ["rms_norm"]),
    "equinox group norm": (equinox(eqx.nn.GroupNorm(2, 4)), GROUP_NORM),
    "equinox batch norm": (equinox_batch_norm, BATCH_NORM),
    "of vectors": (lambda x, *_: equinox_batch_norm(x[0, 0]), BATCH_NORM),
    "standardize": (of_x(jax.nn.standardize), ["layer_norm"]),
    "norm by hand": (norm, ["layer_norm"]),
    "its mean is in its bias": (folded_norm(lambda b, mean, inv: b - mean * inv), ["layer_norm"]),
    "negated first": (folded_norm(lambda b, mean, inv: -mean * inv + b, (0, 1, 2)), BATCH_NORM),
    "with the wrong sign": (folded_norm(lambda b, mean, inv: b + mean * inv), []),
    "with another factor": (folded_norm(lambda b, mean, inv: b - mean * inv * b), []),
    "its scale comes first": (
        lambda x, y, _: (x * y[0, 0, 0]) * lax.rsqrt(mean_square(x)),
        ["rms_norm"],
    ),
    "a power for its root": (lambda x, y, _: 2 * mean_square(x) ** -0.5 * x / 3, ["rms_norm"]),
    "another power": (lambda x, *_: x * mean_square(x) ** -0.25, []),
    "its root multiplies": (lambda x, *_: x * jnp.sqrt(mean_square(x)), []),
    "its root divides other data": (lambda x, y, _: y / jnp.sqrt(mean_square(x)), []),
    "a norm of means": (
        lambda x, *_: jax.nn.standardize(x.mean(1)),
        ["layer_norm"],
    ),
    "a residual after it": (lambda x, y, _: jax.nn.standardize(x) + y, ["layer_norm"]),
    "its variance is unbiased": (partial(norm, ddof=1), []),
    "its variance has another axis": (partial(norm, var_axis=2), []),
    "its eps is negative": (partial(norm, eps=-1e-9), []),
    "its mean is needed": (with_mean, []),
    "its scale needs its mean": (scaled_by_its_mean, BATCH_NORM),
    "its eps is outside": (lambda x, *_: x / (jnp.sqrt((x * x).mean(-1, keepdims=True)) + 1), []),
    "it has a sum for a mean": (
        lambda x, *_: x * lax.rsqrt((x * x).sum(-1)[..., None] / 2 + 1),
        [],
    ),
    "jax.nn attention": (jax_attention(), ATTENTION),
    "on itself": (lambda x, *_: jax.nn.dot_product_attention(x, x, x, is_causal=True), ATTENTION),
    "with every mask": (
        jax_attention(
            mask=HOLED,
            is_causal=True,
            local_window_size=2,
            query_seq_lengths=np.int32([4, 0, 3, 4]),
            key_value_seq_lengths=np.int32([4, 4, 0, 2]),
        ),
        ATTENTION,
    ),
    "grouped, with a bias": (
        lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, 2:], k[:1], HOLED),
        ATTENTION,
    ),
    "one query": (lambda q, k, v: jax_attention()(q[:, :1], k[:, :, :2], v[:, :, :2]), ATTENTION),
    "linen attention": (partial(nn.dot_product_attention, mask=1.0 * HOLED), ATTENTION),
    "with a precision": (partial(nn.dot_product_attention, precision="highest"), ATTENTION),
    "equinox attention": (
        lambda q, k, v: jax.vmap(
            partial(eqx.nn.MultiheadAttention(2, 4, key=KEY), mask=HOLED[0, 0])
        )(q[0], k[0], v[0]),
        ATTENTION,
    ),
    "attention by hand": (partial(attend, scores=lambda s: jnp.where(~HOLED, -1e9, s)), ATTENTION),
    "with -inf": (partial(attend, scores=lambda s: jnp.where(MASK, s, -np.inf)), ATTENTION),
    "an added mask": (partial(attend, scores=lambda s: s + np.where(MASK, 0, LOWEST)), ATTENTION),
    "repeated keys": (
        lambda q, k, v: attend(q, *(a[:, :2].repeat(2, 1) for a in (k, v))),
        ATTENTION,
    ),
    "a learned temperature": (
        lambda q, k, v: jax.nn.softmax(q @ k.mT * v[0, 0, 0, 0]) @ v,
        ATTENTION,
    ),
    "one for each head": (
        lambda q, k, v: jax.nn.softmax(q @ k.mT * v[0, :, :1, :1]) @ v,
        ATTENTION,
    ),
    "one for each key": (partial(attend, scores=lambda s: s * Y[0, 0, 0]), ["softmax"]),
    "biases around the scale": (partial(attend, scores=lambda s: (s - Y[0]) * 2 + Z), ATTENTION),
    "scores that are subtracted": (partial(attend, scores=lambda s: Y[0] - s / 3), ATTENTION),
    "a bias and a scale after the mask": (
        partial(attend, scores=lambda s: (jnp.where(HOLED, s, -1e9) + 50 * Y[0]) / 2),
        ATTENTION,
    ),
    "two masks with their own fills": (
        partial(attend, scores=lambda s: jnp.where(HOLED, jnp.where(Y > -1, s, -1e9), LOWEST)),
        ATTENTION,
    ),
    "a scale of either sign after the mask": (
        partial(attend, scores=lambda s: jnp.where(MASK, s, -1e9) * np.sign(Y[0, :, :1, :1])),
        ATTENTION,
    ),
    "a bias from a product": (
        lambda q, k, v: attend(q, k, v, scores=lambda s: v[0] @ k[1].mT + s),
        ATTENTION,
    ),
    "a softmax with where": (lambda q, k, v: jax.nn.softmax(q @ k.mT, where=HOLED) @ v, ATTENTION),
    "with where, a bias and a mask": (
        lambda q, k, v: jax.nn.softmax(jnp.where(Z > 0, q @ k.mT + Y, -1e9), where=HOLED) @ v,
        ATTENTION,
    ),
    "weights that are zeroed": (zeroed(jnp.where, lambda p, m: jnp.where(m, p, 0)), ATTENTION),
    "by a product": (zeroed(jnp.where, lambda p, m: p * m), ATTENTION),
    "after an added mask": (zeroed(lambda m, s, low: s + (1.0 - m) * low, jnp.multiply), ATTENTION),
    "after a mild one": (zeroed(lambda m, s, _: s + (1.0 - m) * -2, jnp.multiply), ATTENTION),
    "where the mask holds": (zeroed(jnp.where, lambda p, m: jnp.where(m, 0, p)), ATTENTION),
    "by another mask": (zeroed(jnp.where, lambda p, m: p * (Y > 0)), ATTENTION),
    "by numbers for each key": (zeroed(jnp.where, lambda p, m: p * Y), ["softmax"]),
    "for some queries": (
        zeroed(jnp.where, lambda p, m: jnp.where(Y[..., :1] > 0, p, 0)),
        ATTENTION,
    ),
    "a factor for each head's weights": (
        partial(attend, weights=lambda p: jnp.einsum("bhts,h->bhts", p, np.arange(4))),
        ATTENTION,
    ),
    "a mild fill": (partial(attend, scores=lambda s: jnp.where(MASK, s, -3.0)), ["softmax"]),
    "a softmax over the queries": (partial(attend, axis=-2), ["softmax"]),
    "a sum over the queries": (partial(attend, spec="bhts,bhtd->bhsd"), ["softmax"]),
    "values for each query": (partial(attend, spec="bhts,bhts->bht"), ["softmax"]),
    "curved scores": (partial(attend, scores=jnp.sin), ["softmax"]),
    "rounded weights": (
        partial(attend, weights=lambda p: p.astype(jnp.bfloat16).astype(np.float32)),
        ["softmax"],
    ),
    "its weights are needed": (with_weights, ["softmax"]),
    "dropout on the weights": (
        partial(nn.dot_product_attention, dropout_rng=KEY, dropout_rate=0.5),
        ATTENTION,
    ),
    "dropout, with queries that have no key": (
        partial(with_dropout, mask=HOLED),
        ATTENTION,
    ),
    "dropout with a bias and a mask": (partial(with_dropout, bias=Y, mask=HOLED), ATTENTION),
    "dropout beside -inf": (
        partial(attend, scores=lambda s: jnp.where(MASK, s, -np.inf), weights=dropped),
        ATTENTION,
    ),
    "dropout of zeroed weights": (
        zeroed(jnp.where, lambda p, m: dropped(jnp.where(m, p, 0))),
        ATTENTION,
    ),
    "dropout beside where": (
        lambda q, k, v: dropped(jax.nn.softmax(q @ k.mT, where=HOLED)) @ v,
        ATTENTION,
    ),
    "Haiku's dropout": (partial(attend, weights=partial(hk.dropout, KEY, 0.3)), ATTENTION),
    "a traced rate": (
        lambda q, k, v: attend(
            q, k, v, weights=partial(dropped, rate=jnp.sin(q[0, 0, 0, 0]) ** 2 / 2)
        ),
        ATTENTION,
    ),
    "a soft cap": (partial(attend, scores=lambda s: jnp.tanh(s / 2) * 2), ATTENTION),
    "a cap, then all else": (
        partial(
            attend, scores=lambda s: jnp.where(HOLED, Y - 3 * jnp.tanh(s * Z[..., :1]), LOWEST) / 2
        ),
        ATTENTION,
    ),
    "a cap of the bias": (partial(attend, scores=lambda s: jnp.tanh(s + Y)), ["tanh", "softmax"]),
    "a cap for each query": (
        partial(attend, scores=lambda s: jnp.tanh(s) * Y[..., :1]),
        ["tanh", "softmax"],
    ),
    "the maximum subtracted first": (
        partial(attend, scores=lambda s: s - lax.stop_gradient(s.max(-1, keepdims=True))),
        ATTENTION,
    ),
    "the maximum of the queries": (
        partial(attend, scores=lambda s: s - s.max(-2, keepdims=True)),
        ["softmax"],
    ),
    "a sink as a column": (with_column, ATTENTION),
    "a sink as the first column": (partial(with_column, first=True, kept=np.s_[1:]), ATTENTION),
    "a sink and a mask": (partial(with_column, mask=HOLED), ATTENTION),
    "a sink as low as the mask": (partial(with_column, mask=HOLED, shift=-1e9), ATTENTION),
    "a key's weight cut off": (partial(with_column, kept=np.s_[1:]), ["softmax"]),
    "a sink in the sum": (with_term, ATTENTION),
    "a product with that sum's inverse": (
        partial(with_term, divide=lambda a, b: a * (1 / b)),
        ATTENTION,
    ),
    "a softmax in float32": (
        lambda q, k, v: jax.nn.softmax((q @ k.mT / 2).astype(np.float32)).astype(v.dtype) @ v,
        ATTENTION,
    ),
    "another term in the sum": (partial(with_term, term=jnp.exp2), []),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CASES)
def test_what_is_swapped_computes_the_same(name):
    fn, expected = CASES[name]
    assert swapped(fn, X, Y, Z) == expected
    assert_same(fn, X, Y, Z, tolerance=2e-3 if name == "rounded weights" else 2e-5)


SOME = ["softmax", "class labels", "linen layer norm", "linen batch norm", "on itself"]


@pytest.mark.parametrize(
    "name, dtype",
    [
        *in_turns([*SOME, "logsumexp", "linen attention"], [jnp.bfloat16, np.float16]),
        *((name, np.float64) for name in ("softmax", "linen layer norm", "on itself")),
        ("on itself", np.float16),
        ("a softmax in float32", jnp.bfloat16),
        ("a softmax in float32", np.float16),
    ],
)
def test_in_other_types(name, dtype):
    fn, expected = CASES[name]
    if (name, dtype) == ("on itself", np.float16):  # JAX asks for an algorithm that CPUs lack.
        fn = lambda x, *_: nn.dot_product_attention(x, x, x)  # noqa: E731
    with jax.enable_x64(dtype == np.float64):
        args = [a.astype(dtype) for a in (X, Y, Z)]
        # In float64, jax.nn rounds the scores to float32, which a swap would not.
        assert swapped(fn, *args) == (
            ["softmax"] if (name, dtype) == ("on itself", np.float64) else expected
        )
        # The source rounds after every step.
        assert_same(fn, *args, tolerance=max(8 * float(jnp.finfo(dtype).eps), 1e-6))


def test_half_precision_is_not_widened_on_the_way_in():
    def model(x):
        y = nn.LayerNorm(dtype=x.dtype, use_bias=False, use_scale=False).apply({}, x)
        return integer_loss(y.astype(np.float32), LABELS)

    uses = uses_of(accelerate(model), X.astype(jnp.bfloat16))
    assert [use.operands[0].dtype for use in uses] == [jnp.bfloat16] * 2


@pytest.mark.parametrize("name", SOME)
def test_under_strict_promotion_and_softmax_s_own_rule(name):
    fn, expected = CASES[name]
    with jax.softmax_custom_jvp(True):
        program = jax.make_jaxpr(fn)(X, Y, Z)
        with strict_promotion():
            again = partial(jax.core.eval_jaxpr, _compat.open_jaxpr(program), program.consts)
            assert swapped(again, X, Y, Z) == expected


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.parametrize("name", ["softmax", "standardize", "probabilities", "attention by hand"])
def test_on_several_devices(name, manual):
    fn, expected = CASES[name]
    if name == "attention by hand":
        fn = partial(attend, scores=lambda s: jnp.where(HOLED[:1], s, LOWEST))
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))):
        args = jax.device_put((X, Y, Z), P("d"))
        fn = jax.shard_map(fn, in_specs=P("d"), out_specs=P("d")) if manual else fn
        assert swapped(fn, *args) == expected
        got, want = (
            quick_jit(jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum()))(*args)
            for f in (accelerate(fn), fn)
        )
    assert_close(got, want, 2e-5)


def test_with_a_symbolic_batch():
    fn = CASES["linen layer norm"][0]
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 4"), np.float32)
    assert swapped(fn, x, Y, Z) == ["layer_norm"]
    exported = jax.export.export(jax.jit(accelerate(fn)))(x, Y, Z)
    assert_close(exported.call(X, Y, Z), fn(X, Y, Z), 2e-5)


@pytest.mark.parametrize(
    "scores",
    [
        lambda s: jnp.where(HOLED, s, -np.inf),
        lambda s: s + np.where(HOLED, 0, -np.inf),
        lambda s: s + np.where(HOLED, 0, LOWEST),
        lambda s: jnp.where(np.tri(4, dtype=bool), s + np.where(HOLED, 0, -np.inf), LOWEST),
    ],
)
def test_a_query_with_no_key_keeps_the_source_s_result(scores):
    fn = partial(attend, scores=scores)
    assert swapped(fn, X, Y, Z) == ATTENTION
    with on_cpu():
        assert_close(*quick_jit(lambda *a: (accelerate(fn)(*a), fn(*a)))(X, Y, Z))


def test_a_traced_rate_of_dropout_may_be_one():
    def fn(rate):
        return attend(X, Y, Z, weights=partial(dropped, rate=rate))

    assert swapped(fn, np.float32(1)) == ATTENTION
    assert not quick_jit(accelerate(fn))(np.float32(1)).any()


def test_a_label_out_of_range_stays_nan():
    fn = partial(integer_loss, labels=np.array([4, -5, -4, 0]))
    assert_same(fn, X[0, 0])
    assert np.isnan(accelerate(fn)(X[0, 0])).tolist() == [True, True, False, False]


def test_the_masks_of_jax_nn_stay_broadcast():
    (use,) = uses_of(accelerate(jax_attention(is_causal=True)), X, Y, Z)
    assert [aval.shape for aval in use.operands if aval.dtype == bool] == [(1, 1, 4, 4)]


def test_a_softmax_with_its_author_s_rule_is_left_whole():
    @jax.custom_jvp
    def _softmax(x):
        return jax.nn.softmax(x)

    _softmax.defjvps(lambda tangent, *_: tangent)
    assert swapped(lambda q, k, v: _softmax(q @ k.mT) @ v, X, Y, Z) == []
