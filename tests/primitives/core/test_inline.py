"""`implementation("inline")`, and the tools that it is for."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quax
from harness import (
    assert_close,
    cotangents,
    expected,
    python,
    quick_jit,
    strict_promotion,
    with_gradients,
)
from jax.experimental.jet import jet
from operators import ONE_EACH, SAMPLES, values
from quax.examples import lora

import jaxact
from jaxact.primitives._activations.registry import FOLLOWING


@pytest.fixture(autouse=True)
def inline():
    with jaxact.implementation("inline"):
        yield


def assert_is_plain(fn, *args):
    program = str(jax.make_jaxpr(fn)(*args))
    assert "jaxact_" not in program and "custom_jvp" not in program


@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
@pytest.mark.many_cases
def test_values_and_gradients_are_jax_s_own(sample):
    args = sample.arrays(np.float32), cotangents(sample)
    with strict_promotion():
        assert_is_plain(sample, *args[0])
        assert_close(quick_jit(with_gradients(sample))(*args), expected(sample), 1e-5)


@pytest.mark.parametrize("sample", ONE_EACH, ids=repr)
def test_half_precision_has_the_same_types(sample):
    arrays = sample.arrays("bfloat16")
    assert_is_plain(sample, *arrays)
    inlined = jax.eval_shape(with_gradients(sample), arrays, cotangents(sample))
    with jaxact.implementation("auto"):
        assert inlined == jax.eval_shape(with_gradients(sample), arrays, cotangents(sample))


@pytest.mark.parametrize("name", FOLLOWING)
def test_activations_have_their_slopes_at_kinks_and_stay_finite(name):
    x = np.float32([-200, -6, -3, -1, 0, 1, 3, 6, 200])
    x = x[x > 0] if name == "softrelu_inverse" else x

    def derivatives(x):
        slope = jax.grad(lambda x: jaxact.activation(x, name))
        return jaxact.activation(x, name), jax.vmap(slope)(x)

    inlined = quick_jit(derivatives)(x)
    with jaxact.implementation("portable"):
        assert_close(inlined, quick_jit(derivatives)(x), 1e-5)


def test_a_row_with_nothing_in_it_keeps_its_conventions():
    x, where = np.float32([[1, 2], [3, np.nan]]), np.array([[True, False], [False, False]])
    heads = values((2, 1, 3)).astype(np.float32)

    def results(x, heads):
        return [
            jaxact.softmax(x, where=where),
            jaxact.log_softmax(x, where=where),
            jaxact.logsumexp(x, -1, where=where),
            jaxact.cross_entropy(x, [0, 1], where=where),
            jaxact.dot_product_attention(heads, heads, heads, mask=where),
        ]

    args = [x, heads], [np.ones(y.shape, np.float32) for y in results(x, heads)]
    inlined = quick_jit(with_gradients(results))(*args)
    with jaxact.implementation("portable"):
        assert_close(inlined, quick_jit(with_gradients(results))(*args))


def test_accelerate_changes_nothing():
    def model(x):
        return jax.nn.softmax(jnp.tanh(x))

    x = np.ones((2, 3), np.float32)
    assert str(jax.make_jaxpr(jaxact.accelerate(model))(x)) == str(jax.make_jaxpr(model)(x))


def test_flax_s_tabulate_counts_the_flops():
    def flops(**options):
        layer, x = nn.Conv(32, (3, 3), use_bias=False, **options), jnp.ones((1, 16, 16, 16))
        return layer.tabulate(
            jax.random.key(0), x, compute_flops=True, console_kwargs={"width": 200}
        )

    def conv(x, kernel, *_, **__):
        return jaxact.conv(x, kernel, padding="SAME")

    products = 2 * 16 * 32 * (3 * 16 - 2) ** 2
    for function in (jax.lax.conv_general_dilated, jaxact.conv_general_dilated, conv):
        assert str(products) in flops(conv_general_dilated=function)


def network(x, kernel, matrix):
    x = jaxact.avg_pool(jaxact.conv(x, kernel, activation="softplus"), (2,), stride=1)
    x = jaxact.max_pool(x, (2,))
    x = jaxact.layer_norm(jaxact.gelu(x)) + jaxact.group_norm(x, 2) + jaxact.batch_norm(x)[0]
    x = jaxact.dot_product_attention(*[x[..., None, :]] * 3)[..., 0, :]
    return jaxact.softmax(jaxact.dense(jaxact.silu(x), matrix, activation="tanh"))


def test_jet():
    x, kernel, matrix = (values(s).astype(np.float32) / 4 for s in [(2, 8, 3), (3, 3, 4), (4, 5)])
    direction = values(x.shape, 1).astype(np.float32) / 4

    def fn(x):
        return network(x, kernel, matrix)

    def first(x):
        return jax.jvp(fn, (x,), (direction,))[1]

    got = quick_jit(lambda x: jet(fn, (x,), ((direction, 0 * direction),))[1])(x)
    with jaxact.implementation("portable"):
        assert_close(got, list(quick_jit(lambda x: jax.jvp(first, (x,), (direction,)))(x)), 1e-4)


def test_quax_s_lora():
    x, matrix = values((4, 6)).astype(np.float32), jnp.asarray(values((6, 5)), np.float32)
    adapted = lora.LoraArray(matrix, rank=2, key=jax.random.key(0))

    def layer(matrix, x):
        return jaxact.dense(x, matrix, activation="gelu").sum()

    def stock(matrix, x):
        return jax.nn.gelu(x @ matrix).sum()

    got, want = (quick_jit(jax.grad(quax.quaxify(fn)))(adapted, x) for fn in (layer, stock))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-5)


# These two libraries change JAX's state as they are imported.

KFAC = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
import jax, jax.numpy as jnp, jaxact
try:
    import kfac_jax
except AttributeError as error:
    raise SystemExit(print("skip:", error))

def loss(params, x):
    kernel, bias, matrix, shift, *vectors = params
    x = jaxact.conv(x, kernel, bias, activation="relu")
    x = jaxact.group_norm(jaxact.batch_norm(x, *vectors[:2])[0], 2, *vectors[2:4])
    x = jaxact.layer_norm(x.mean((1, 2)), *vectors[4:])
    logits, labels = jaxact.dense(x, matrix, shift), jnp.arange(4)
    kfac_jax.register_softmax_cross_entropy_loss(logits, labels)
    return jaxact.cross_entropy(logits, labels).mean()

params = [jnp.ones(shape) for shape in [(3, 3, 2, 6), (6,), (6, 5), (5,), *[(6,)] * 6]]
estimator = kfac_jax.BlockDiagonalCurvature(loss, params_index=0)
with jaxact.implementation("inline"):
    estimator.init(jax.random.key(0), (params, jnp.ones((4, 8, 8, 2))), None, None, False)
print(*sorted(type(block).__name__ for block in estimator.blocks))
"""


@pytest.mark.thorough
def test_kfac_finds_the_layers():
    output = python("-c", KFAC).stdout.strip()
    if output.startswith("skip:"):
        pytest.skip(f"kfac_jax does not import on this JAX: {output}")
    assert output.split() == [
        "Conv2DTwoKroneckerFactored",
        "DenseTwoKroneckerFactored",
        *["ScaleAndShiftDiagonal"] * 3,
    ]


ONNX = """
import warnings
warnings.simplefilter("ignore")
import jax2onnx, jaxact, numpy as np, onnxruntime

rng = np.random.default_rng(0)
x, kernel, matrix = (rng.standard_normal(s, "f") for s in [(2, 8, 8, 4), (3, 3, 1, 4), (4, 5)])

def model(x):
    x = jaxact.max_pool(jaxact.conv(x, kernel, groups=4, activation="relu"), (2, 2))
    x = jaxact.layer_norm(jaxact.gelu(jaxact.avg_pool(x, (2, 2), stride=1)))
    return jaxact.softmax(jaxact.dense(x, matrix, activation="softplus"))

with jaxact.implementation("inline"):
    exported = jax2onnx.to_onnx(model, [x.shape])
session = onnxruntime.InferenceSession(exported.SerializeToString())
(y,) = session.run(None, {session.get_inputs()[0].name: x})
np.testing.assert_allclose(y, model(x), atol=1e-5)
"""


@pytest.mark.thorough
def test_onnx_export():
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # jax2onnx needs it, and it lags JAX.
    python("-c", ONNX)
