"""The runs of equations that `accelerate` makes one call of, and their near misses."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, quick_jit, uses_of
from jax import lax

from jaxact import accelerate
from jaxact.primitives._activations.registry import REPLACEMENTS

RNG = np.random.default_rng(0)
X, KERNEL, VECTOR, LARGE = (
    RNG.standard_normal(shape, np.float32)
    for shape in [(2, 4, 4, 4), (3, 3, 4, 4), (4,), (8, 32, 32, 4)]
)


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def calls(fn, *args):
    """Each primitive, with a `+` for each operand beyond two, and its activation."""

    def describe(use):
        is_product = "layer" in use.params
        name = use.operator.name + "+" * (len(use.operands) - 2) * is_product
        return f"{name} {use.params.get('activation', '')}".strip()

    return list(map(describe, uses_of(accelerate(fn), *args)))


def assert_same(fn, *args):
    def run(fn, args):
        y, pullback = jax.vjp(fn, *args)
        return fn(*args), pullback(jax.tree.map(jnp.cos, y))

    assert_close(*quick_jit(lambda *a: (run(accelerate(fn), a), run(fn, a)))(*args), 2e-4)


def reused(x, k, v):
    y = conv(x, k) + v
    return jax.nn.relu(y), y


EPILOGUES = {
    "bias": (lambda x, k, v: conv(x, k) + v, ["conv+"]),
    "bias first": (lambda x, k, v: jax.nn.relu(v + conv(x, k)), ["conv+ relu"]),
    "norm": (lambda x, k, v: jax.nn.silu((conv(x, k) - v) / (v * v + 1) + v), ["conv+++ silu"]),
    "scalars": (lambda x, k, v: jnp.tanh(conv(x, k) * 0.1 - 1), ["conv+++ tanh"]),
    "gelu": (lambda x, k, v: jax.nn.gelu(conv(x, k)), ["conv gelu_approximate"]),
    "erf gelu": (lambda x, k, v: jax.nn.gelu(conv(x, k) + v, False), ["conv+ gelu"]),
    "padding of its own": (
        lambda x, k, v: jax.nn.relu(conv(jnp.pad(x, [(0, 0), (0, 1), (2, 1), (0, 0)]), k) + v),
        ["conv+ relu"],
    ),
    "channels-first": (
        lambda x, k, v: jax.nn.relu6(lax.conv(x, k.T, (1, 1), "SAME") + v[:, None, None]),
        ["conv+ relu6"],
    ),
    "transposed": (
        lambda x, k, v: jax.nn.elu(lax.conv_transpose(x, k, (2, 2), "SAME") + v),
        ["conv_transpose+ elu"],
    ),
    "a bias along another axis": (lambda x, k, v: conv(x, k) + v[:, None], ["conv"]),
    "a residual": (lambda x, k, v: jax.nn.relu(conv(x, k) + v + x), ["conv++++ relu"]),
    "a residual first": (lambda x, k, v: x + conv(x, k) * v, ["conv++++"]),
    "a transposed residual": (lambda x, k, v: jax.nn.silu(conv(x, k) + x.mT), ["conv++++ silu"]),
    "a residual of the same product": (lambda x, k, v: (y := conv(x, k)) + jnp.sin(y), ["conv"]),
    "two products": (lambda x, k, v: conv(x, k) + conv(x, k[::-1]), ["conv", "conv++++"]),
    "a residual for all images": (lambda x, k, v: conv(x, k) + x[0], ["conv"]),
    "a residual is subtracted": (lambda x, k, v: conv(x, k) + v - x, ["conv+"]),
    "a factor after the residual": (lambda x, k, v: (conv(x, k) + x) * v, ["conv++++"]),
    "a channels-first residual": (
        lambda x, k, v: jax.nn.relu(lax.conv(x, k.T, (1, 1), "SAME") + x),
        ["conv++++ relu"],
    ),
    "a residual under vmap": (
        lambda x, k, v: jax.vmap(lambda x: conv(x[None], k)[0] + x)(x),
        ["conv++++"],
    ),
    "the product is subtracted": (lambda x, k, v: v - conv(x, k), ["conv+++"]),
    "the product divides": (lambda x, k, v: v / (conv(x, k) + 100), ["conv+"]),
    "a factor after the shift": (lambda x, k, v: (conv(x, k) * v + v) * v, ["conv+++"]),
    "the sum is needed too": (reused, ["conv+", "relu"]),
    "a slope of its own": (
        lambda x, k, v: jax.nn.leaky_relu(conv(x, k) + v, 0.2),
        ["conv+", "leaky_relu"],
    ),
    "a small product": (lambda x, k, v: jnp.tanh(x @ k[0, 0] + v), ["tanh"]),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(name):
    fn, expected = EPILOGUES[name]
    assert calls(fn, X, KERNEL, VECTOR) == expected
    assert_same(fn, X, KERNEL, VECTOR)


PRODUCTS = {
    "btd,dn->btn": ["dense"],
    "nd,btd->btn": ["dense_data_grad"],
    "btd,dhk->bthk": ["dense"],
    "bthk,knh->btn": [],
    "btd,btn->dn": ["dense_kernel_grad"],
    "btd,bsd->bts": ["dense_data_grad"],
}


@pytest.mark.parametrize("subscripts", PRODUCTS)
def test_large_products(subscripts):
    sizes = {"b": 2, "t": 512, "s": 512, "d": 256, "n": 256, "h": 4, "k": 64}
    shapes = ([sizes[letter] for letter in word] for word in subscripts.split("->")[0].split(","))
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) / 4 for shape in shapes]
    fn = partial(jnp.einsum, subscripts, precision="highest")
    assert calls(fn, *arrays) == PRODUCTS[subscripts]
    assert_same(fn, *arrays)


LAYERS = {
    "x @ w": (lambda x, w, b: x @ w + b, "dense+"),
    "x @ w.T": (lambda x, w, b: x @ w.T + b, "dense_data_grad+"),
    "w @ x": (lambda x, w, b: jax.vmap(jax.vmap(lambda x: w @ x + b))(x), "dense_data_grad+"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_its_activation_with_weights_in_either_layout(name):
    layer, call = LAYERS[name]
    shapes = (2, 160, 128), (128, 128), (128,)
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) / 4 for shape in shapes]
    assert calls(layer, *arrays) == [call]
    assert calls(lambda *a: jax.nn.silu(layer(*a)), *arrays) == [f"{call} silu"]
    assert_same(lambda *a: jax.nn.silu(layer(*a)), *arrays)


def test_zeros_around_the_data_become_the_convolution_s_padding():
    assert "pad[" not in str(
        jax.make_jaxpr(accelerate(EPILOGUES["padding of its own"][0]))(X, KERNEL, VECTOR)
    )


def test_a_large_product_takes_its_bias():
    x, matrix = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(2, 512, 256), (256, 256)])
    assert calls(lambda x, matrix: x @ matrix + matrix[0], x, matrix) == ["dense+"]


@pytest.mark.parametrize("name", sorted(set(REPLACEMENTS) - {"gelu"}))
def test_every_activation_joins_a_convolution(name):
    (call,) = calls(lambda x, k: getattr(jax.nn, name)(conv(x, k)), X, KERNEL)
    assert call == f"conv {REPLACEMENTS[name].__name__}"


def test_half_precision_keeps_each_of_its_roundings():
    fn, _ = EPILOGUES["bias first"]
    assert calls(fn, *(a.astype(jnp.bfloat16) for a in (X, KERNEL, VECTOR))) == ["conv", "relu"]


@pytest.mark.parametrize(
    "divide, expected",
    [
        (lambda y: y / 6, ["avg_pool"]),
        (lambda y: y / 5, ["sum_pool"]),
        (lambda y: 6 / y, ["sum_pool"]),
    ],
)
def test_only_a_sum_over_its_window_s_size_becomes_an_average(divide, expected):
    def fn(x):
        return divide(lax.reduce_window(x * x + 1, 0.0, lax.add, (1, 3, 2, 1), (1,) * 4, "SAME"))

    assert calls(fn, X) == expected
    assert_same(fn, X)


def tanh_gelu(x, cubic=0.044715, other=None):
    inner = np.sqrt(2 / np.pi).astype(x.dtype) * (x + cubic * x**3)
    return (x if other is None else other(x)) * (0.5 * (1.0 + jnp.tanh(inner)))


@pytest.mark.parametrize(
    "fn, expected",
    [
        (tanh_gelu, ["gelu"]),
        (partial(tanh_gelu, cubic=0.05), ["tanh"]),
        (partial(tanh_gelu, other=jnp.sin), ["tanh"]),
    ],
)
def test_only_gelu_s_own_arithmetic_becomes_gelu(fn, expected):
    assert calls(fn, X) == expected
    assert_same(fn, X)


def block(training):
    norm = nn.BatchNorm(use_running_average=not training)
    model = nn.Sequential([nn.Conv(4, (3, 3), use_bias=False), norm, nn.relu])
    variables = jax.tree.map(lambda a: a + 0.25, jax.jit(model.init)(jax.random.key(0), X))
    return partial(model.apply, mutable="batch_stats"), variables


def test_flax_s_batch_norm_in_inference_joins_its_convolution():
    fn, variables = block(training=False)
    assert calls(fn, variables, X) == ["conv+++ relu"]
    assert_same(fn, variables, X)


def test_flax_s_batch_norm_in_training_takes_two_passes():
    fn, variables = block(training=True)
    assert calls(fn, variables, LARGE) == ["conv", "moments", "batch_norm relu"]
    assert_same(fn, variables, LARGE)


NORMS = {
    "sums": (lambda x, v: (x.sum((0, 1)), (x * x).sum((0, 1))), ["affine_grad"]),
    "sums over other axes": (lambda x, v: (x.sum((0, 1)), (x * x).sum((0, 2))), []),
    "a sum of cubes": (lambda x, v: (x.sum((0, 1)), (x**3).sum((0, 1))), []),
    "affine": (lambda x, v: jax.nn.silu((x - v) * v + 1), ["affine silu"]),
    "affine by the mean": (lambda x, v: (x - x.mean((0, 1, 2))) * v, ["affine"]),
    "a square": (lambda x, v: jnp.square(x - v), []),
    "a product with itself": (lambda x, v: (y := x - v) * y, []),
    "a factor for each entry": (lambda x, v: (x - v) * x, []),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    fn, expected = NORMS[name]
    assert calls(fn, LARGE, VECTOR) == expected
    assert_same(fn, LARGE, VECTOR)


@pytest.mark.parametrize("fn", [EPILOGUES["norm"][0], lambda x, k, v: (x - v) * v[::-1] + v])
def test_infinities_and_nans_come_out_where_they_did(fn):
    x, vector = LARGE.copy(), np.float32([1, np.inf, 0, np.nan])
    x[0, 0, 0, 0] = np.nan
    actual, expected = (jax.jit(f)(x, KERNEL, vector) for f in (accelerate(fn), fn))
    assert_close(actual, expected, 1e-5)
