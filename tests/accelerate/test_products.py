"""Products as models write them: narrow, scaled, batched, and with weights in a stack of layers."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, on_cpu, quick_jit, temporary_bytes, uses_of
from jax import lax

from jaxact import accelerate, explain

IN, OUT, BLOCK = 256, 128, 32
RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, IN), np.float32)
Q = RNG.integers(-8, 8, (IN, OUT)).astype(np.int8)
SCALE, BLOCKS = (RNG.uniform(0.5, 1, s).astype(np.float32) / 64 for s in [OUT, (IN // BLOCK, OUT)])
ZERO = RNG.integers(-3, 4, OUT).astype(np.int8)


def f32(x):
    return jnp.astype(x, np.float32)


def bf16(x):
    return jnp.astype(x, jnp.bfloat16)


@pytest.fixture(autouse=True)
def cpu():
    with on_cpu():
        yield


def narrow_calls(fn, *args):
    """The kernel's type and the optional operands of each narrow product."""
    uses = [use for use in uses_of(fn, *args) if use.operator.name == "narrow_dense"]
    return [" ".join([use.operands[1].dtype.name, *use.params["given"]]) for use in uses]


def assert_same(fn, *args, tolerance=2e-5):
    """In values and in the gradients by all floats, with the gradient outside and inside."""
    moving = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]

    def both(fn):
        return jax.value_and_grad(lambda *a: jnp.sin(f32(fn(*a))).sum(), moving)

    def all_three(*a):
        return accelerate(fn)(*a), both(accelerate(fn))(*a), accelerate(both(fn))(*a)

    want = quick_jit(lambda *a: (fn(*a), both(fn)(*a), both(fn)(*a)))(*args)
    assert_close(*jax.tree.map(f32, (quick_jit(all_three)(*args), want)), tolerance)


def by_blocks(q, scale):
    return (f32(q).reshape(-1, BLOCK, OUT) * scale[:, None]).reshape(IN, OUT)


def by_blocks_transposed(q, scale):
    return (f32(q).reshape(OUT, -1, BLOCK) * scale[..., None]).reshape(OUT, IN)


SPELLINGS = {
    "promotion": (lambda x, q: x @ q, [bf16(Q)], "bfloat16"),
    "a cast": (lambda x, q: x @ f32(q), [Q.astype(jnp.float8_e4m3fn)], "float8_e4m3fn"),
    "tied": (lambda x, q: x @ f32(q).T, [Q.T.astype(np.float16)], "float16"),
    "weights first": (lambda x, q: f32(q) @ x[0], [Q.T], "int8"),
    "weights first, by columns": (lambda x, q: f32(q) @ x.T, [Q.T], "int8"),
    "a scale before": (lambda x, q, s: x @ (s * q), [Q, SCALE], "int8 scale"),
    "a scale after": (lambda x, q, s: jax.nn.silu(x @ q * s + 1), [Q, SCALE], "int8 bias"),
    "a divisor": (lambda x, q, s: x @ (q / s), [Q, 1 / SCALE], "int8 scale"),
    "a constant": (
        lambda x, q: x @ ((f32(q) - 8) * 0.01),
        [(Q + 8).astype(np.uint8)],
        "uint8 scale zero_point",
    ),
    "a zero point": (
        lambda x, q, z, s: x @ ((f32(q) - z) * s),
        [Q, ZERO, SCALE],
        "int8 scale zero_point",
    ),
    "an offset": (lambda x, q, z: x @ (z + f32(q)), [Q, SCALE], "int8 zero_point"),
    "an integer difference": (
        lambda x, q, z, s: x @ ((q.astype(np.int32) - z) * s),
        [Q, ZERO, SCALE],
        "int8 scale zero_point",
    ),
    "one that wraps": (
        lambda x, q, z, s: x @ ((q * 15 - z * 9) * s),
        [Q, ZERO, SCALE],
        "int8 scale",
    ),
    "blocks": (lambda x, q, s: x @ by_blocks(q, s), [Q.astype(jnp.int4), BLOCKS], "int4 scale"),
    "repeated scales": (
        lambda x, q, s: x @ (q * jnp.repeat(s, BLOCK, 0)),
        [Q, BLOCKS],
        "int8 scale",
    ),
    "tiled scales": (lambda x, q, s: x @ (q * jnp.tile(s, (BLOCK, 1))), [Q, BLOCKS], None),
    "transposed blocks": (
        lambda x, q, s: x @ by_blocks_transposed(q, s).T,
        [Q.T.astype(jnp.int4), BLOCKS.T],
        "int4 scale",
    ),
    "square blocks": (
        lambda x, q, s: x @ (q.reshape(8, 32, 4, 32) * s[:, None, :4, None]).reshape(IN, OUT),
        [Q, BLOCKS],
        "int8 scale",
    ),
    "heads": (
        lambda x, q, s: jnp.einsum("td,ndh->tnh", x, q * s),
        [Q.reshape(2, IN, 64), SCALE.reshape(2, 1, 64)],
        "int8 scale",
    ),
    "quantised data": (
        lambda x, q: f32(jnp.dot((x * 9).astype(np.int8), q, preferred_element_type=np.int32)) / 99,
        [Q],
        "int8",
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_narrow_weights_are_found(name):
    fn, weights, call = SPELLINGS[name]
    found = narrow_calls(accelerate(fn), X, *weights)
    assert call is None or found == [call]
    assert_same(
        fn,
        X,
        *weights,
        tolerance=2**-3 if "a cast" in name else 2**-7 if weights[0].itemsize == 2 else 5e-5,
    )


def as_integers(x, weights):
    return f32(lax.dot(x, weights, preferred_element_type=np.int32))


U = RNG.integers(0, 256, (IN, OUT)).astype(np.uint8)
NO_SCALES = {
    "a floor": lambda x, u: x @ (u // 16),
    "a product that wraps": lambda x, u: x @ (u * U[0]),
    "a negation that wraps": lambda x, u: x @ -u,
    "inside a product of integers": lambda x, u: as_integers((x * x).astype(np.uint8), u * 16),
    "floats that are summed as integers": lambda x, u: as_integers(3 * x, bf16(u)),
    "a sum that wraps": lambda x, u: as_integers(
        jnp.tile(u[:1] | 255, 320), jnp.tile(u[:, :16] | 255, (160, 1))
    ),
}


@pytest.mark.filterwarnings("ignore:Input type is incompatible")  # Deprecated, but it still runs.
@pytest.mark.parametrize("name", NO_SCALES)
def test_arithmetic_on_integers_keeps_its_meaning(name):
    fn = NO_SCALES[name]
    assert_close(quick_jit(accelerate(fn))(X, U), quick_jit(fn)(X, U))


def test_a_model_in_bfloat16():
    def fn(x, q, s, w):
        return bf16(x) @ (bf16(q) * bf16(s)) @ w

    args = X, Q, SCALE, bf16(Q.T / 64)
    assert [use.operator.name for use in uses_of(accelerate(fn), *args)] == [
        "narrow_dense",
        "dense",
    ]
    assert_close(f32(accelerate(fn)(*args)), f32(fn(*args)), 2**-6)


def test_tied_embeddings_are_not_widened():
    def fn(tokens, q, scale):
        table = q * scale[:, None]
        return jnp.tanh(table[tokens]) @ table.T

    args = (
        np.arange(4),
        RNG.integers(-8, 8, (4096, IN)).astype(np.int8),
        np.full(4096, 0.01, np.float32),
    )
    assert narrow_calls(accelerate(fn), *args) == ["int8 scale"]
    assert temporary_bytes(accelerate(fn), *args) < args[1].nbytes
    assert_same(fn, *args)


@pytest.mark.parametrize("is_inside", [False, True])
def test_lora_reads_the_frozen_weights_in_place_in_both_passes(is_inside):
    def loss(a, x, q, scale):
        for _ in range(2):
            x = jnp.tanh(x @ (q * scale) + x @ a @ a.T)
        return x.sum()

    step = accelerate(jax.grad(loss)) if is_inside else jax.grad(accelerate(loss))
    q, scale = RNG.integers(-8, 8, (1024, 1024)).astype(np.int8), np.full(1024, 0.005, np.float32)
    args = RNG.standard_normal((1024, 4), np.float32) / 32, np.tile(X, 4), q, scale
    assert temporary_bytes(step, *args) < q.nbytes
    assert_close(quick_jit(step)(*args), jax.grad(loss)(*args), 1e-4)


QWIX = {
    "int8": ({"weight_qtype": "int8"}, "int8"),
    "int4": ({"weight_qtype": "int4", "tile_size": 32}, "int4 scale"),
    "zero points": (
        {"weight_qtype": "int4", "tile_size": 64, "weight_calibration_method": "minmax"},
        "int4 scale zero_point",
    ),
    "quantised data": ({"weight_qtype": "int8", "act_qtype": "int8"}, "int8"),
}


@pytest.mark.filterwarnings("ignore:'VariableState' was removed")  # Qwix's use of Flax.
@pytest.mark.parametrize("name", QWIX)
def test_qwix(name):
    qwix = pytest.importorskip("qwix", exc_type=ImportError, reason="It needs NNX on this JAX.")
    rule, call = QWIX[name]
    provider = qwix.PtqProvider([qwix.QuantizationRule(**rule)])
    model = qwix.quantize_model(nn.Sequential([jnp.tanh, nn.Dense(OUT)]), provider)
    variables = jax.jit(model.init)(jax.random.key(0), X)
    (found,) = narrow_calls(accelerate(model.apply), variables, X)
    assert found.removesuffix(" bias") == call
    assert_close(accelerate(model.apply)(variables, X), model.apply(variables, X))


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # Keras's use of NumPy.
@pytest.mark.parametrize("quantises_data", [False, True])
def test_keras(quantises_data):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layer = keras.layers.Dense(OUT)
    layer.build(X.shape)
    only_weights = keras.quantizers.Int8QuantizationConfig(activation_quantizer=None)
    layer.quantize("int8", config=None if quantises_data else only_weights)
    groups = layer.trainable_variables, layer.non_trainable_variables
    state = [[variable.value for variable in group] for group in groups]

    def fn(x, state):
        return layer.stateless_call(*state, x)[0]

    assert [call.split()[0] for call in narrow_calls(accelerate(fn), X, state)] == ["int8"]
    # Keras's own rule still gives the gradient.
    results = [
        jax.value_and_grad(lambda x, f=f: f(x, state).sum())(X) for f in (accelerate(fn), fn)
    ]
    assert_close((accelerate(fn)(X, state), results[0]), (fn(X, state), results[1]))


def layer(x, weights):
    kernel, scale = weights
    # Only narrow weights are followed back through a scale.
    y = x @ kernel * scale if kernel.dtype == np.float32 else x @ (f32(kernel) * scale)
    return jnp.tanh(y), x[0]


def by_index(x, weights):
    def step(i, x):
        return layer(x, jax.tree.map(lambda stack: stack[i - 2], weights))[0]

    return lax.fori_loop(0, 6, step, x)


def long_layer(x, weights):
    for _ in range(50):
        x = jnp.sin(x)
    return layer(x, weights)


STACKED = {
    "scan": lambda x, w: lax.scan(layer, x, w)[0],
    "reversed and unrolled": lambda x, w: lax.scan(layer, x, w, reverse=True, unroll=2)[1],
    "a checkpoint inside": lambda x, w: lax.scan(jax.checkpoint(layer), x, w)[0],
    "a long call inside": lambda x, w: lax.scan(jax.jit(long_layer), x, w)[0],
    "an index, also out of range": by_index,
    "a Python loop": lambda x, w: layer(layer(x, (w[0][2], w[1][2]))[0], (w[0][0], w[1][0]))[0],
}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.int4], ids=lambda t: t.__name__)
@pytest.mark.parametrize("name", STACKED)
def test_no_layer_of_a_stack_is_copied(name, dtype):
    kernel = RNG.integers(-8, 8, (3, 512, 512)).astype(dtype)
    scale = RNG.uniform(0.005, 0.01, (3, 512)).astype(np.float32)

    def fn(x, kernel, scale):
        return STACKED[name](x, (kernel, scale))

    args = np.tile(X, 2), kernel, scale
    assert temporary_bytes(accelerate(fn), *args) < 512 * 512 / 4
    assert_same(fn, *args, tolerance=2**-7 if dtype == jnp.bfloat16 else 1e-4)


@pytest.mark.parametrize(
    "fn", [lambda w: X @ w[1], lambda w: lax.scan(lambda y, w: (y + X @ w, None), 0 * X @ Q, w)[0]]
)
def test_a_product_can_be_transposed_by_its_stack(fn):
    stack, cotangent = RNG.standard_normal((3, IN, OUT), np.float32), X[:, :OUT]
    linear = jax.linearize(fn, stack)[1]
    assert narrow_calls(accelerate(linear), stack) == ["float32 stack layer"]
    assert_close(*(jax.linear_transpose(f, stack)(cotangent) for f in (accelerate(linear), linear)))


def test_a_scan_s_gradient_holds_no_second_stack():
    stack, x = jnp.ones((8, 512, 512)), jnp.ones((2, 512))
    loss = accelerate(lambda w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0].sum())
    assert temporary_bytes(jax.grad(loss), stack) < stack.nbytes / 2


@pytest.mark.parametrize("index", [np.uint8(100), np.uint32(2**32 - 1), np.int16(-1)])
def test_an_index_of_any_type_picks_the_same_layer(index):
    def fn(stack, index):
        return X[:, :OUT] @ f32(lax.dynamic_index_in_dim(stack, index, keepdims=False))

    stack = RNG.integers(-8, 8, (300, OUT, OUT), np.int8)
    assert_close(quick_jit(accelerate(fn))(stack, index), quick_jit(fn)(stack, index))


def test_a_vmap_over_indices_picks_each_example_s_expert_in_place():
    experts, chosen = RNG.standard_normal((4, IN, 512), np.float32), np.array([3, 0, 3])
    fn = jax.vmap(accelerate(lambda x, i, experts: x @ experts[i]), (0, 0, None))
    assert temporary_bytes(fn, X, chosen, experts) < experts[0].nbytes
    assert_close(quick_jit(fn)(X, chosen, experts), np.einsum("bi,bio->bo", X, experts[chosen]))


BATCHES = {
    "bti,bio->bto": "dense+",
    "bti,boi->bto": "dense_data_grad+",
    "abti,abio->abto": "dense+",
    "ti,bio->bto": "dense+",
    "bit,bio->bto": "dense_kernel_grad",
    "tbi,bio->bto": None,
    "bti,ibo->bto": None,
}


@pytest.mark.parametrize("subscripts", BATCHES)
def test_batches_of_products(subscripts):
    sizes = {"a": 2, "b": 6, "t": 64, "i": 48, "o": 80}
    left, right, result = subscripts.replace("->", ",").split(",")
    words = left, right, result.replace("t", "")
    arrays = [RNG.standard_normal([sizes[n] for n in word], np.float32) / 4 for word in words]

    def fn(x, w, bias):
        return jnp.einsum(subscripts, x, w) + bias[..., None, :]

    uses = uses_of(accelerate(fn), *arrays)
    names = [use.operator.name + "+" * (len(use.operands) - 2) for use in uses]
    assert names == [BATCHES[subscripts]][: bool(BATCHES[subscripts])]
    assert uses or "transpose its" in explain(accelerate(fn), *arrays).left[0].reason
    assert_same(fn, *arrays)


@pytest.mark.parametrize("batch", [1, 3])
def test_the_layer_after_attention_reads_its_result_in_place(batch):
    def fn(q, k, v, w):
        return nn.dot_product_attention(q, k, v).reshape(batch, 96, 256) @ w

    shapes = [(batch, 96, 4, 64)] * 3 + [(256, 128)]
    arrays = [RNG.standard_normal(shape, np.float32) / 4 for shape in shapes]
    names = [use.operator.name for use in uses_of(accelerate(fn), *arrays)]
    assert names == ["dot_product_attention", "dense"]
    assert " transpose(" not in jax.jit(accelerate(fn)).lower(*arrays).compile().as_text()
    assert_same(fn, *arrays)


@pytest.mark.parametrize("rows, expected", [(4, []), (1024, ["dense"])])
def test_the_rows_of_an_outer_vmap_count(rows, expected):
    def fn(w, x):
        return jnp.sin(x @ w).sum()

    def slopes(fn):
        return jax.vmap(jax.value_and_grad(fn, 1), (None, 0))

    arrays = [RNG.standard_normal(shape, np.float32) / 4 for shape in [(64, 48), (rows, 64)]]
    assert [use.operator.name for use in uses_of(slopes(accelerate(fn)), *arrays)][:1] == expected
    assert_close(quick_jit(slopes(accelerate(fn)))(*arrays), quick_jit(slopes(fn))(*arrays), 2e-5)
