"""What the caller or the platform rules out in `accelerate`, and what `explain` says was left."""

import inspect
import pickle
import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, flags, quick_jit, uses_of
from jax import lax
from jax.experimental import pallas
from operators import values

import jaxact
from jaxact import accelerate, explain

X, KERNEL = (values(shape).astype(np.float32) / 4 for shape in [(2, 8, 8, 4), (3, 3, 1, 4)])


def depthwise(x, kernel=KERNEL):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, 4)


def model(x):
    x = nn.max_pool(jax.nn.relu(depthwise(x)), (2, 2), (2, 2))
    x = jnp.tanh(jax.nn.standardize(x) @ KERNEL.reshape(4, 9))
    x = nn.RMSNorm(use_scale=False).apply({}, x)
    return jax.nn.logsumexp(jax.nn.softmax(jax.nn.dot_product_attention(x, x, x)))


plain_model = quick_jit(model)


def names(fn, *args):
    return [use.operator.name for use in uses_of(fn, *args)]


OPERATORS = {
    "conv": {"conv"},
    "pool": {"max_pool"},
    "activation": {"relu", "tanh"},
    "norm": {"layer_norm", "rms_norm"},
    "attention": {"dot_product_attention"},
    "softmax": {"softmax"},
    "loss": {"logsumexp"},
}


@pytest.mark.parametrize("family", OPERATORS)
def test_only_and_skip(family):
    only, skip = accelerate(model, only=family), accelerate(model, skip=[family])
    assert set(names(only, X)) == OPERATORS[family]
    uses = uses_of(skip, X)
    applied = {str(use.params.get("activation")) for use in uses} | {u.operator.name for u in uses}
    assert applied.isdisjoint(OPERATORS[family]) and len(uses) > 4
    assert any(f"skip= names {family!r}" == left.reason for left in explain(skip, X).left)
    assert_close(quick_jit(lambda x: [only(x), skip(x)])(X), [plain_model(X)] * 2)


def test_families_as_people_write_them():
    wanted = names(accelerate(model, only=["conv", "pool"]), X)
    for only in (("Pooling", "CONV"), {"convolution", "pool"}, np.array(["conv", "pool"])):
        assert names(accelerate(model, only=only), X) == wanted
    assert names(accelerate(model, only=iter(["conv", "pool"]), skip="pool"), X) == ["conv"]
    assert names(accelerate(model, only=[]), X) == []
    with pytest.raises(ValueError, match="unknown skip 'relu'.*'activation'"):
        accelerate(model, skip="relu")
    with pytest.raises(TypeError, match="unknown only 3"):
        accelerate(model, only=3)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_an_inner_choice_holds_for_an_outer_accelerate(wrap):
    nested = accelerate(accelerate(wrap(lambda x: jax.nn.silu(depthwise(x))), skip="conv"))
    explanation = explain(nested, X)
    assert [record.operator for record in explanation] == ["jaxact_silu"]
    assert [left.operator for left in explanation.left] == ["conv_general_dilated"]


def test_choices_do_not_share_a_jitted_body():
    jitted = jax.jit(model)
    for family in ("conv", "pool"):
        assert set(names(accelerate(jitted, only=family), X)) == OPERATORS[family]


@pytest.mark.parametrize(
    "wrap", [lambda fn: fn, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"]
)
def test_an_implementation_block_inside_is_honoured(wrap):
    def layers(x):
        with jaxact.implementation("portable"):
            x = wrap(depthwise)(x)
            with jaxact.implementation("inline"):
                x = wrap(jax.nn.gelu)(x)
        return jnp.tanh(depthwise(x))

    uses = uses_of(accelerate(wrap(layers)), X)
    assert [(use.operator.name, str(use.setting)) for use in uses] == [
        ("conv", "portable"),
        ("conv", "auto"),
    ]
    assert all("'inline'" in left.reason for left in explain(accelerate(layers), X).left)
    gradient = accelerate(jax.grad(lambda x: layers(x).sum()))
    settings = [str(use.setting) for use in uses_of(gradient, X) if "conv" in use.operator.name]
    assert settings[:3] == ["portable", "auto", "auto"] and set(settings[3:]) == {"portable"}


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_keeps_jax_s_softmax_and_norms_unless_they_are_named(platform, monkeypatch):
    monkeypatch.undo()  # Of conftest.py's fixture.

    def model(x):
        x = jax.nn.standardize(nn.max_pool(depthwise(x), (2, 2), (2, 2)))
        return jax.nn.softmax(nn.RMSNorm(use_scale=False).apply({}, jnp.tanh(x)))[0, 0, 0, 0]

    def swapped(fn):
        records = explain(fn, X, platform=platform)
        return {record.operator.removeprefix("jaxact_") for record in records}, records.left

    slower = OPERATORS["softmax"] | OPERATORS["norm"]
    operators, left = swapped(accelerate(model))
    assert operators.isdisjoint(slower) and operators >= {"conv", "max_pool", "tanh"}
    assert {one.operator for one in left if "on a GPU" in one.reason} == {"norm", "softmax"}
    assert swapped(accelerate(jax.grad(model)))[0].isdisjoint(slower)
    assert swapped(accelerate(model, only=["softmax", "norm"]))[0] >= slower
    assert swapped(accelerate(accelerate(model), only="norm"))[0] >= OPERATORS["norm"]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "family, fn, is_kept",
    [
        ("attention", lambda x: nn.dot_product_attention(x, x, x), True),
        ("loss", partial(jax.nn.logsumexp, axis=-1), True),
        ("loss", lambda x: -(x * jax.nn.log_softmax(x)).sum(-1), True),
        ("pool", lambda x: nn.avg_pool(x, (3, 3), (2, 2)), True),
        ("pool", lambda x: nn.avg_pool(x, (2, 2), (2, 2)), False),
        ("pool", lambda x: nn.avg_pool(x, x.shape[1:3]), False),
        ("pool", lambda x: nn.max_pool(x, (3, 3), (2, 2)), False),
    ],
)
def test_a_gpu_keeps_what_no_card_has_shown_to_win(family, fn, is_kept, dtype, monkeypatch):
    monkeypatch.undo()  # Of conftest.py's fixture.
    x = np.ones((2, 8, 8, 4), dtype)
    for program in fn, jax.grad(lambda x: jnp.sin(fn(x)).sum()):
        records = explain(accelerate(program), x, platform="cuda")
        assert bool(records) != is_kept
        assert any("on a GPU" in one.reason for one in records.left) == is_kept
        assert explain(accelerate(program, only=family), x, platform="cuda")


def windows(x, kernel):
    x = nn.max_pool(depthwise(x, kernel), (3, 3), (2, 2))
    return jnp.tanh(nn.avg_pool(x, (2, 2), (1, 1))).sum()


def test_a_tpu_keeps_jax_s_convolutions_and_pools():
    explanation = explain(accelerate(windows), X, KERNEL, platform="tpu")
    assert [record.operator for record in explanation] == ["jaxact_tanh"]
    assert len(explanation.left) == 3 and all("tpu" in left.reason for left in explanation.left)


def test_a_program_that_is_exported_for_one_gets_no_loop():
    def export(fn):
        anywhere = [jax.export.DisabledSafetyCheck.platform()]
        gradient = jax.jit(jax.value_and_grad(fn, (0, 1)))
        return jax.export.export(gradient, platforms=["tpu"], disabled_checks=anywhere)(X, KERNEL)

    def kinds(exported):
        names = "convolution|reduce_window|while"
        return set(re.findall(rf"stablehlo\.({names})", exported.mlir_module()))

    ours, theirs = export(accelerate(windows)), export(windows)
    assert kinds(ours) == kinds(theirs)
    assert_close(ours.call(X, KERNEL), theirs.call(X, KERNEL))


@jax.custom_vjp
def with_own_rule(x):
    return jnp.tanh(x)


with_own_rule.defvjp(lambda x: (jnp.tanh(x), None), lambda _, dy: (dy,))


@jax.custom_jvp
def silu(x):
    return x * jax.nn.sigmoid(x)


silu.defjvps(lambda tangent, *_: 2 * tangent)


def in_pallas(x):
    def kernel(x, y):
        y[...] = jnp.tanh(x[...])

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def with_weights(x):
    weights = jax.nn.softmax(x[0, 0] @ x[0, 1].T)
    return weights @ x[1, 0], weights


LEFT = {
    "custom_vjp_call": (lambda x: with_own_rule(x), "does not enter"),
    "pallas_call": (in_pallas, "does not enter"),
    "custom_linear_solve": (
        lambda x: lax.custom_linear_solve(depthwise, x, lambda _, b: b),
        "does not enter",
    ),
    "silu": (lambda x: silu(x), "does not enter"),
    "activation": (lambda x: jnp.tanh(x * 1j), "only real"),
    "reduce_window": (
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,) * 4, (1,) * 4, "VALID"),
        "span 4 axes",
    ),
    "conv_general_dilated": (
        lambda x: lax.conv_general_dilated(x, x, (1, 1), "VALID", batch_group_count=2),
        "batch groups",
    ),
    "dot_product_attention": (with_weights, "used elsewhere"),
    "norm": (lambda x: jax.nn.standardize(x, epsilon=abs(x[0, 0, 0, 0])), "eps is traced"),
}


@pytest.mark.parametrize("operator", LEFT)
def test_explain_lists_what_was_left_and_why(operator):
    fn, reason = LEFT[operator]
    fast = jax.jit(accelerate(fn))
    fast.trace(X)  # A cached trace hides nothing.
    for explanation in explain(fast, X), explain(fast, X):
        (left,) = explanation.left
        assert left.operator == operator and reason in left.reason
        assert "test_only_and_skip.py" in left.source
        assert re.search(rf"left to JAX:\n{operator}  .*\n.*{reason}", str(explanation))
    assert pickle.loads(pickle.dumps(explanation)).left == explanation.left


def capped_bias(x):
    scores = jnp.tanh(x @ x.mT + 1)  # Stops here.
    return jax.nn.softmax(scores) @ x


def with_noise(x):
    weights = jax.nn.softmax(x @ x.mT)
    noise = jax.random.uniform(jax.random.key(0), weights.shape)
    weights = weights * noise  # Stops here.
    return weights @ x


def unbiased(x):
    centered = x - x.mean(-1, keepdims=True)
    variance = (centered**2).sum(-1, keepdims=True) / 3  # Stops here.
    return centered * lax.rsqrt(variance + 1e-5)


def eps_outside(x):
    deviation = x.std(-1, keepdims=True) + 1e-5  # Stops here.
    return (x - x.mean(-1, keepdims=True)) / deviation


def unshifted(x):
    weights = jnp.exp(x)  # Stops here.
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "fn, operator, stop",
    [
        (capped_bias, "dot_product_attention", "tanh"),
        (with_noise, "dot_product_attention", "mul"),
        (unbiased, "norm", "div"),
        (eps_outside, "norm", "add"),
        (unshifted, "softmax", "exp"),
    ],
)
def test_a_near_miss_names_the_operation_that_stopped_it_and_its_line(fn, operator, stop):
    lines, first = inspect.getsourcelines(fn)
    (line,) = (first + i for i, text in enumerate(lines) if "Stops here" in text)
    (left,) = explain(accelerate(fn), X).left
    assert left.operator == operator and left.reason.startswith(f"stopped at `{stop}`")
    assert f"test_only_and_skip.py:{line}:" in left.source


@pytest.mark.parametrize(
    "shapes, dtype, reason",
    [
        ([(512, 8), (8, 512)], np.float32, "too thin"),
        ([(512, 512)] * 2, np.int32, "only on floats"),
        ([(32, 32)] * 2, np.float32, "too small"),
    ],
)
def test_a_product_that_is_no_dense_layer_is_reported(shapes, dtype, reason):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    (left,) = explain(accelerate(lambda x, w: x @ w + 1), *arrays).left
    assert left.operator == "dot_general" and reason in left.reason


def test_nothing_is_left_of_an_ordinary_model():
    explanation = explain(accelerate(lambda x: nn.max_pool(jax.nn.gelu(depthwise(x)), (2, 2))), X)
    assert not explanation.left and "left to JAX" not in str(explanation)


def test_explain_passes_keywords_on():
    spec = jax.ShapeDtypeStruct((3, 4), np.float32)
    (record,) = explain(jaxact.softmax, x=spec, axis=0, platform="cuda")
    assert record.shapes == ((3, 4),) and record.implementation == "gpu"


@pytest.mark.parametrize(
    "flag", [name for name in jax.config.values if re.fullmatch("jax_.*(vp|jp|remat|scan)3", name)]
)
def test_jax_s_coming_defaults(flag):
    def nested(x):
        x = jax.checkpoint(lambda x: jax.nn.relu(depthwise(x)) + jax.nn.softplus(x))(x)
        return jax.nn.softmax(lax.scan(lambda c, x: (jnp.tanh(c + x), c), x[0], x)[1][1]).var()

    wanted = names(accelerate(nested), X), quick_jit(jax.value_and_grad(nested))(X)
    with flags(flag):
        assert names(accelerate(nested), X) == wanted[0]
        assert len(explain(accelerate(nested), X)) == len(wanted[0]) == 4
        assert_close(quick_jit(accelerate(nested))(X), wanted[1][0])
        if flag != "jax_scan3":  # Under it, JAX has no gradient of a loop yet.
            assert_close(quick_jit(jax.value_and_grad(accelerate(nested)))(X), wanted[1])
            assert_close(quick_jit(accelerate(jax.value_and_grad(nested)))(X), wanted[1])
        (left,) = explain(accelerate(lambda x: with_own_rule(x)), X).left
        assert "does not enter" in left.reason
