"""Random programs of swapped operations and their near misses, under nested transformations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import assert_close, quick_jit, uses_of
from jax import lax

from jaxact import accelerate

SHAPE = (2, 4, 4, 4)
_rng = np.random.default_rng(0)
KERNEL, MATRIX, VECTOR = (_rng.normal(size=s) / 3 for s in [(3, 3, 4, 4), (4, 4), (4,)])


def conv(x, w, groups=1, **options):
    kernel, numbers = (KERNEL * w)[:, :, : 4 // groups], ("NHWC", "HWIO", "NHWC")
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


def softmax(x, sum_axis=-1):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(sum_axis, keepdims=True)


def attention(x, w, change=lambda weights: weights, extra=lambda weights: 0):
    weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", x, x * w) / 2)
    return jnp.einsum("bnts,bsnh->btnh", change(weights), jnp.sin(x)) + extra(weights)


def loss(x, w):
    labels = np.arange(32).reshape(SHAPE[:-1]) % 4
    return x + optax.softmax_cross_entropy_with_integer_labels(x * w, labels)[..., None]


@jax.custom_jvp
def silu(x):
    return x * jax.nn.sigmoid(x)


silu.defjvps(lambda tangent, y, x: tangent * jnp.cos(x))

# Each takes data of SHAPE and a vector of weights, and gives such data.
LAYERS = [
    conv,
    down_and_up,
    lambda x, w: conv(x, w, 4, rhs_dilation=(2, 1)) + w,
    lambda x, w: jax.nn.silu((conv(x, w, 2) + w) * VECTOR),
    lambda x, w: jnp.tanh(x @ (MATRIX * w) + w),
    lambda x, w: nn.avg_pool(x, (2, 2), (2, 1), "SAME").repeat(2, 1),
    lambda x, w: nn.max_pool(x + np.arange(128).reshape(SHAPE) / 1e3, (2, 3), (1, 1), "SAME"),
    lambda x, w: jax.nn.gelu(x * w),
    lambda x, w: jax.nn.gelu(x, approximate=False) + jax.nn.softplus(x),
    lambda x, w: jax.nn.leaky_relu(x + VECTOR, w) + jax.nn.sigmoid(x),
    lambda x, w: jax.nn.elu(x + w),
    lambda x, w: jax.nn.log_softmax(x * w, 1),
    lambda x, w: x - jax.nn.logsumexp(x, (1, 3), keepdims=True),
    lambda x, w: softmax(x * w),
    lambda x, w: x + norm(x, w, -1),
    lambda x, w: jnp.tanh(norm(x, w, (0, 1, 2))),
    lambda x, w: norm(x, w, (1, 2)),
    lambda x, w: nn.dot_product_attention(x, x * w, x, mask=np.tri(4)),
    norm_and_its_mean,
    attention,
    loss,
    # Near misses.
    lambda x, w: softmax(x * w, sum_axis=-2),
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
        dx, dw = jax.grad(lambda x, w: jnp.sin(fn(x, w)).sum(), (0, 1))(x, w)
        return jnp.sin(dx + dw / 32)

    return both


def two_pullbacks(fn):
    def both(x, w):
        y, pullback = jax.vjp(fn, x, w)
        return jnp.sin(pullback(jnp.cos(x))[0] - pullback(y)[0] / 8)

    return both


DERIVATIVES = [
    gradient,
    gradient,
    two_pullbacks,
    lambda fn: lambda x, w: jnp.sin(jax.jvp(fn, (x, w), (jnp.cos(x), w))[1]),
]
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


@pytest.mark.parametrize("seed", range(len(LAYERS)))
@pytest.mark.many_cases
def test_a_random_program_computes_the_same(seed):
    """In float64, where only a wrong swap, and no rounding, can make a difference."""
    program, rng = draw(seed), np.random.default_rng(seed)
    x, w = rng.normal(size=SHAPE), rng.uniform(0.5, 1.5, 4)
    with jax.enable_x64(True):
        plain, fast = build(*program, lambda fn: fn), build(*program, accelerate)
        assert uses_of(fast, x, w)
        assert_close(quick_jit(fast)(x, w), quick_jit(plain)(x, w), 1e-8)
