"""Random programs of swapped operations and their near misses, under nested transformations.

`python tests/random_programs.py 0 2000` checks the programs of those seeds.
"""

import contextlib
import sys
from functools import partial
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import assert_close, on_cpu, quick_jit
from jax import lax

from jaxact import accelerate
from jaxact._accelerate.rules import convolutions, dense
from jaxact.primitives._core.uses import uses_in

SHAPE = (2, 4, 4, 4)
_rng = np.random.default_rng(0)
KERNEL, MATRIX, VECTOR = (
    _rng.standard_normal(shape, np.float32) / 3 for shape in [(3, 3, 4, 4), (4, 4), (4,)]
)
WIDE, TABLE = (_rng.standard_normal(shape, np.float32) / 2 for shape in [(4, 512), (32, 512)])
INTEGERS = _rng.integers(-3, 4, SHAPE)
CAUSAL = np.tri(4, dtype=bool)


def conv(x, w, groups=1, **options):
    kernel, numbers = (KERNEL * w).astype(x.dtype)[:, :, : 4 // groups], ("NHWC", "HWIO", "NHWC")
    options = {"window_strides": (1, 1), "padding": "SAME", **options}
    return lax.conv_general_dilated(
        x, kernel, dimension_numbers=numbers, feature_group_count=groups, **options
    )


def down_and_up(x, w):
    small = conv(x, w, 2, window_strides=(2, 2))
    return conv(small, w, padding=[(1, 2)] * 2, lhs_dilation=(2, 2))


def norm(x, w, axes, variance_axes=None, eps=0.1):
    centered = x - x.mean(axes, keepdims=True)
    variance = jnp.square(centered).mean(variance_axes or axes, keepdims=True)
    return centered * lax.rsqrt(variance + eps) * w + VECTOR


def norm_and_its_mean(x, w):
    mean = x.mean((0, 1, 2), keepdims=True)
    variance = jnp.square(x - mean).mean((0, 1, 2), keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 0.1) * w + jnp.sin(mean) * variance


def softmax(x, w, sum_axis=-1):
    # XLA would compute a product twice, with two roundings, and JAX then misses its maximum.
    x = x / (1 + jnp.square(w * jnp.cos(x)))
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(sum_axis, keepdims=True)


def attention(x, w, change=lambda weights: weights, extra=lambda weights: 0):
    weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", x, x * w) / 2)
    return jnp.einsum("bnts,bsnh->btnh", change(weights), jnp.sin(x)) + extra(weights)


def folded_norm(x, w):
    inverse = w * (x.var(-1, keepdims=True) + 0.1) ** -0.5
    return x * inverse + (VECTOR - x.mean(-1, keepdims=True) * inverse)


def zeroed_attention(x, w):
    mask = jnp.tri(4, k=-1, dtype=bool)
    scores = jnp.where(mask, (x @ x.mT - MATRIX) * (1 + w[:, None, None] ** 2) / 8, -1e9) + w
    return x + jnp.where(mask, jax.nn.softmax(scores), 0) * w[:, None, None] @ jnp.sin(x)


def attention_of_today(x, w):
    """With a soft cap, a sink and dropout."""
    scores = jnp.where(CAUSAL, 2 * jnp.tanh(x @ (x * w).mT / 4), -1e9)
    sinks = jnp.broadcast_to(w[:, None, None], (*scores.shape[:-1], 1)).astype(scores.dtype)
    weights = jax.nn.softmax(jnp.concatenate([scores, sinks], -1))[..., :-1]
    return jnp.where(MATRIX > 0, weights / 0.5, 0) @ jnp.sin(x)


def loss(x, w):
    labels = np.arange(32).reshape(SHAPE[:-1]) % 4
    return x + optax.softmax_cross_entropy_with_integer_labels(x * w, labels)[..., None]


@jax.custom_jvp
def silu(x):
    return x * jax.nn.sigmoid(x)


silu.defjvps(lambda tangent, y, x: tangent * jnp.cos(x))


def with_slope(slope, fn=lambda x: x):
    ruled = jax.custom_jvp(lambda x: fn(x))
    ruled.defjvp(lambda primals, tangents: (ruled(*primals), slope * tangents[0]))
    return ruled


def ruled_cotangents(x, w):
    _, pullback = jax.vjp(jnp.tanh, x * w)
    return sum(pullback(with_slope(slope)(jnp.cos(x)))[0] for slope in (-1, 0.5))


@jax.custom_vjp
def squashed_backward(x):
    return x


squashed_backward.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.tanh(cotangent),))


def with_backward_rule(x, w):
    return jax.nn.softplus(squashed_backward(x @ (MATRIX * w)))


def mixed_attention(operand, dtype, x, w):
    heads = [x, x * w, jnp.sin(x)]
    heads[operand] = (INTEGERS if np.dtype(dtype).kind != "u" else abs(INTEGERS)).astype(dtype)
    query, key, value = heads
    return jax.nn.softmax(query @ key.mT / 2) @ value


def padded_attention(fill, low, x, w):
    """Its bias hides the first key of one example. `None` stands for the lowest number."""
    fill, low = (jnp.finfo(x.dtype).min if value is None else value for value in (fill, low))
    bias = jnp.where(np.arange(4) < np.array([1, 0])[:, None, None, None], low, MATRIX * w)
    scores = jnp.where(CAUSAL, x @ (x * w).mT / 2 + bias, fill)
    return jax.nn.softmax(scores) @ jnp.sin(x)


def attention_past_nan(x, w):
    keys = jnp.where(np.arange(4)[:, None, None] < 3, x, np.nan)
    y = nn.dot_product_attention(x, keys, x, MATRIX * w, np.arange(4) < 3)
    return x + lax.stop_gradient(y)


def picked(x, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[..., None], -1)[..., 0]


def out_of_range(loss, dtype, x, w):
    labels = (2 * INTEGERS[..., 0]).astype(dtype)
    return x + with_slope(1, jnp.nan_to_num)(loss(x * w, labels))[..., None]


def many_labels(x, w):
    log_p = jax.nn.log_softmax((x * w).reshape(32, 4) @ WIDE)
    top = -jnp.take_along_axis(log_p, np.arange(32 * 64).reshape(32, 64) % 511, 1)
    return x + top.mean(1).reshape(*SHAPE[:-1], 1) / 8


def shared_values(x, w):
    rows = x.reshape(32, 4)
    scores = jnp.einsum("bh,bsh->bs", rows, jnp.sin(rows[:, None] * w + rows))
    return (jax.nn.softmax(scores) @ TABLE @ WIDE.T).reshape(SHAPE) / 8


def gradients_inside(around, activation, x, w):
    step = jax.grad(lambda matrix, x: activation(x @ matrix).sum())
    return x + around(step, MATRIX * w, x)[:, None] / 8


def in_vmap(step, matrix, x):
    return jax.vmap(step, (None, 0))(matrix, x)


def in_scan(step, matrix, x):
    return lax.map(partial(in_vmap, step, matrix), x).mean(1)


def in_cond(step, matrix, x):
    return lax.cond(x.sum() < 1e3, partial(in_vmap, step), lambda _, x: x[:, 0], matrix, x)


# Each takes data of SHAPE and a vector of weights, and gives such data.
LAYERS = [
    conv,
    down_and_up,
    lambda x, w: conv(x, w, 4, rhs_dilation=(2, 1)) + w,
    lambda x, w: jax.nn.silu((conv(x, w, 2) + w) * VECTOR),
    lambda x, w: jnp.tanh(x @ (MATRIX * w) + w),
    lambda x, w: nn.avg_pool(x, (2, 2), (2, 1), "SAME").repeat(2, 1),
    lambda x, w: nn.max_pool(
        x + np.arange(128, dtype=x.dtype).reshape(SHAPE) / 1e3, (2, 3), (1, 1), "SAME"
    ),
    lambda x, w: jax.nn.gelu(x * w),
    lambda x, w: jax.nn.gelu(x, approximate=False) + jax.nn.softplus(x),
    lambda x, w: jax.nn.leaky_relu(x + VECTOR, w) + jax.nn.sigmoid(x),
    lambda x, w: jax.nn.elu(x + w),
    lambda x, w: jax.nn.log_softmax(x * w, 1),
    lambda x, w: x - jax.nn.logsumexp(x, (1, 3), keepdims=True),
    softmax,
    lambda x, w: x + norm(x, w, -1),
    lambda x, w: jnp.tanh(norm(x, w, (0, 1, 2))),
    lambda x, w: norm(x, w, (1, 2)),
    lambda x, w: nn.dot_product_attention(x, x * w, x, mask=np.tri(4, dtype=x.dtype)),
    norm_and_its_mean,
    attention,
    loss,
    partial(mixed_attention, 0, np.int32),
    partial(mixed_attention, 1, np.uint8),
    partial(mixed_attention, 2, np.int64),
    partial(mixed_attention, 1, np.float16),
    partial(padded_attention, None, None),
    partial(padded_attention, -1e30, None),
    partial(padded_attention, -1e30, -20.0),
    attention_past_nan,
    partial(out_of_range, picked, np.int32),
    partial(out_of_range, picked, np.uint8),
    partial(out_of_range, optax.softmax_cross_entropy_with_integer_labels, np.int8),
    many_labels,
    shared_values,
    lambda x, w: x * jax.nn.softmax(jnp.broadcast_to(x[:1, :1] * w, SHAPE), (1, 3)),
    ruled_cotangents,
    with_backward_rule,
    partial(gradients_inside, in_vmap, jax.nn.leaky_relu),
    partial(gradients_inside, in_scan, jax.nn.softplus),
    partial(gradients_inside, in_cond, jax.nn.elu),
    lambda x, w: jax.nn.silu(jnp.einsum("oi,bhwi->bhwo", MATRIX * w, x) - w),
    folded_norm,
    zeroed_attention,
    attention_of_today,
    # Near misses.
    partial(softmax, sum_axis=-2),
    lambda x, w: norm(x, w, -1, variance_axes=-2),
    lambda x, w: norm(x, w, -1, eps=w[0] ** 2),
    lambda x, w: attention(x, w, change=lambda weights: weights * (MATRIX > 0)),
    lambda x, w: attention(x, w, extra=jnp.square),
    lambda x, w: x * (0.5 * (1 + jnp.tanh(0.8 * (x + 0.044715 * x**3)))),
    lambda x, w: silu(x * w),
    lambda x, w: jnp.tanh(x) * lax.stop_gradient(jax.nn.softmax(x * w)),
]


def gradient(fn):
    def both(x, w):
        total, (dx, dw) = jax.value_and_grad(lambda x, w: jnp.sin(fn(x, w)).sum(), (0, 1))(x, w)
        return jnp.sin(dx + dw / 32 + total / 128)

    return both


def two_pullbacks(fn):
    def both(x, w):
        y, pullback = jax.vjp(fn, x, w)
        return jnp.sin(pullback(jnp.cos(x))[0] - pullback(y)[0] / 8)

    return both


def tangent(fn):
    return lambda x, w: jnp.sin(sum(jax.jvp(fn, (x, w), (jnp.cos(x), w))))


DERIVATIVES = [gradient, gradient, two_pullbacks, tangent]
OTHERS = [
    jax.jit,
    jax.checkpoint,
    lambda fn: lambda x, w: lax.scan(lambda x, w: (fn(x, w), None), x, jnp.stack([w, -w]))[0],
    lambda fn: lambda x, w: lax.cond(w[0] > 0, fn, lambda x, w: -x, x, w),
    lambda fn: lambda x, w: jax.vmap(fn, (0, None))(jnp.stack([x, x / 2]), w).mean(0),
    lambda fn: lambda x, w: jax.vmap(fn, (None, 1))(x, jnp.stack([w, w / 2], 1)).mean(0),
]


def draw(seed):
    """Layers, transformations from the inside out, and how many of those `accelerate` wraps."""
    rng = np.random.default_rng(seed)
    layers = [LAYERS[seed % len(LAYERS)], rng.choice(LAYERS), rng.choice(LAYERS[:3])]
    transformations = [
        rng.choice(DERIVATIVES),
        rng.choice(OTHERS),
        rng.choice(OTHERS + DERIVATIVES),
    ]
    if with_backward_rule in layers:  # It has no forward mode.
        transformations = [gradient if one is tangent else one for one in transformations]
    rng.shuffle(layers), rng.shuffle(transformations)
    return layers, transformations, rng.choice([0, 1, 2, 3, 3])


def build(layers, transformations, depth, wrap):
    def fn(x, w):
        for layer in layers:
            x = layer(x, w)
        return x

    for transformation in [*transformations[:depth], wrap, *transformations[depth:]]:
        fn = transformation(fn)
    return fn


@contextlib.contextmanager
def every_product_gains():
    """Or such small dense layers, and these convolutions in float64, would be left to JAX."""
    with (
        mock.patch.object(dense, "_check_gain"),
        mock.patch.object(convolutions, "why_no_gain", return_value=None),
    ):
        yield


def check(seed):
    """In float64 only a wrong swap can make a difference. Fusions and kernels need float32."""
    program, rng = draw(seed), np.random.default_rng(seed)
    dtype = np.float32 if seed % len(LAYERS) % 2 == seed // len(LAYERS) % 2 else np.float64
    args = rng.normal(size=SHAPE).astype(dtype), rng.uniform(0.5, 1.5, 4).astype(dtype)
    functions = build(*program, lambda fn: fn), build(*program, accelerate)
    with on_cpu(), jax.enable_x64(dtype == np.float64), every_product_gains():
        traced = [quick_jit(fn).trace(*args) for fn in functions]
        plain, fast = (one.lower().compile() for one in traced)
        want, got = plain(*args), fast(*args)
    assert any(uses_in(traced[1].jaxpr))
    assert np.isfinite(want).all(), "The plain program overflows."
    assert got.dtype == want.dtype
    if dtype == np.float64:
        assert_close(got, want, 1e-8)
    elif not np.allclose(got, want, rtol=0, atol=1e-5):
        # Derivatives magnify roundings, JAX's as well. Its result in float64 shows by how much.
        with on_cpu(), jax.enable_x64(True):
            exact = np.asarray(quick_jit(functions[0])(*(np.float64(x) for x in args)))
        assert_close(got, exact, 1e-5 + 16 * np.abs(np.asarray(want) - exact).max())
    before, after = (one.memory_analysis().temp_size_in_bytes for one in (plain, fast))
    # Accurate derivatives may store a few more arrays. A broadcast that is written out is 64.
    assert after <= 3 * before + 2**18, (after, before)


if __name__ == "__main__":
    failures = 0
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
        jax.clear_caches() if seed % 50 < 2 else None
    sys.exit(f"{failures} failed" if failures else 0)
