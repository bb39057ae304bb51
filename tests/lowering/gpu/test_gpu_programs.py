"""The programs that GPUs and TPUs get. test_values.py runs each GPU lowering on the table."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, cotangents, expected, run, weights, with_gradients
from jax import lax
from operators import OPERATORS, SAMPLES, TYPICAL, Sample

import jaxact
from jaxact.lowering._linear import cudnn

CONVOLUTIONS = [sample for sample in SAMPLES if sample.operator.name.startswith("conv")]
PRODUCTS = [OPERATORS[name].samples[0] for name in ("dense", "conv", "conv_transpose")]
ROUNDED_IN_STEPS = [
    *((sample, {"activation": "silu"}) for sample in PRODUCTS),
    *(
        (PRODUCTS[1], {"padding": 1, "padding_mode": mode})
        for mode in ("reflect", "circular", "replicate")
    ),
]


def lower(fn, *args, platform="cuda"):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def training_step(sample, dtype=np.float32, platform="cuda"):
    args = sample.arrays(dtype), cotangents(sample, dtype)
    return lower(with_gradients(sample), *args, platform=platform)


def products(text):
    return re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)


@pytest.mark.parametrize("sample", TYPICAL, ids=repr)
@pytest.mark.many_cases
def test_programs_hold_no_custom_call_float64_or_cpu_fence(sample):
    with jax.enable_x64(True):
        texts = {name: training_step(sample, platform=name) for name in ("cuda", "rocm", "tpu")}
    for text in texts.values():
        assert "custom_call" not in text and "xf64>" not in text
    assert texts["rocm"] == texts["cuda"]
    assert "reduce_precision" not in texts["cuda"] and "stablehlo.case" not in texts["cuda"]
    if "pool" in sample.name or "conv" in sample.name:
        assert "stablehlo.while" not in texts["tpu"]
    if sample.operator.elementwise:
        assert not re.search(r"stablehlo\.(while|optimization_barrier|gather)", texts["cuda"])


@pytest.mark.parametrize("sample", [s for s in SAMPLES if "_pool" in s.name], ids=repr)
def test_pooling_gradients_need_no_scatter(sample):
    assert "scatter" not in training_step(sample)


@pytest.mark.parametrize("sample", PRODUCTS, ids=repr)
@pytest.mark.parametrize("dtype, name", [(jnp.bfloat16, "bf16"), (np.float16, "f16")])
def test_half_precision_operands_stay_half(sample, dtype, name):
    found = products(training_step(sample, dtype))
    assert len(found) == 3
    for product in found:
        assert re.findall(r"x(b?f\d+)>", product) == [name] * 3


@pytest.mark.parametrize("sample, options", ROUNDED_IN_STEPS, ids=str)
def test_an_activation_or_a_padding_mode_leaves_the_products_half(sample, options):
    sample = dataclasses.replace(sample, options={**sample.options, **options})
    step, half = with_gradients(sample), sample.arrays(jnp.bfloat16)
    factors = weights(jax.eval_shape(sample, *half))
    found = products(lower(step, half, factors))
    assert [re.findall(r"x(b?f\d+)>", product) for product in found] == [["bf16"] * 3] * 3

    # The product, the bias and the activation round in turn, each by up to 2**-8 of its result.
    want = run("portable", step, sample.arrays(np.float32), factors)
    assert_close(run("gpu", step, half, factors), want, 2 * 2.0**-8)


def test_dense_keeps_half_operands_for_a_float32_result():
    x = np.ones((4, 4), jnp.bfloat16)
    (product,) = products(lower(lambda x: jaxact.dense(x, x, preferred_element_type="float32"), x))
    assert re.findall(r"x(b?f\d+)>", product) == ["bf16", "bf16", "f32"]


@pytest.mark.parametrize("sample", PRODUCTS, ids=repr)
@pytest.mark.parametrize("setting", ["auto", "portable"])
def test_precision_reaches_every_product(sample, setting):
    def with_precision(precision):
        return dataclasses.replace(sample, options={**sample.options, "precision": precision})

    def by_context(*arrays):
        with jax.default_matmul_precision("tensorfloat32"):
            return sample(*arrays)

    args = sample.arrays(np.float32), cotangents(sample)
    for fn, level in (with_precision(lax.Precision.HIGHEST), "HIGHEST"), (by_context, "HIGH"):
        with jaxact.implementation(setting):
            found = products(lower(with_gradients(fn), *args))
        assert len(found) >= 3
        assert all(len(re.findall(rf"\b{level}\b", product)) == 2 for product in found)


def test_dense_takes_a_named_algorithm():
    x = np.ones((4, 4), np.float32)
    text = lower(lambda x: jaxact.dense(x, x, precision="BF16_BF16_F32_X3"), x)
    assert "num_primitive_operations = 3" in text


@pytest.mark.parametrize(
    "sample",
    [
        Sample(OPERATORS["conv"], "conv", ((5, 2, 2), (2, 2, 2)), {"stride": 2, "padding": 1}),
        Sample(OPERATORS["conv"], "grouped", ((3, 2, 4, 2), (2, 1, 2)), {"groups": 2}),
        Sample(OPERATORS["conv_transpose"], "transposed", ((5, 2, 2), (2, 2, 2)), {"stride": 2}),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype, limit", [("float32", 17), ("bfloat16", 17), ("float32", 1)])
def test_a_call_too_large_for_cudnn_is_split_along_the_batch(sample, dtype, limit, monkeypatch):
    """An example has 8 entries, so they go in twos; or singly, if even one is too large."""
    monkeypatch.setattr(cudnn, "MAX_ELEMENTS", limit)
    parts = 3 if limit == 17 else np.prod(sample.shapes[0][:-2])
    assert len(products(training_step(sample, dtype))) == 3 * parts
    got = run("gpu", with_gradients(sample), sample.arrays(dtype), cotangents(sample))
    assert_close(got, expected(sample))


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}], ids=str)
def test_the_split_counts_the_zeros_that_xla_inserts_into_a_gradient(options):
    """x and y have about 10**9 entries each, but dy with its zeros four times that."""
    x = jax.ShapeDtypeStruct((1000, 256, 256, 16), jnp.bfloat16)
    kernel = jnp.ones((3, 3, 16 // options.get("groups", 1), 64), jnp.bfloat16)
    gradient = jax.grad(lambda x: jaxact.conv(x, kernel, stride=2, padding=1, **options).sum())
    found = products(lower(gradient, x))
    batches = [int(re.search(r"-> tensor<(\d+)x", product)[1]) for product in found]
    assert sum(batches) == 1000 and max(batches) * 260 * 260 * 64 <= cudnn.MAX_ELEMENTS


def test_no_convolution_is_handed_more_than_32_bits_can_index():
    def step(x, kernel):
        return jax.grad(lambda *a: jaxact.conv(*a, padding=1).sum(), (0, 1))(x, kernel)

    shapes = (1100, 256, 256, 32), (3, 3, 32, 64)
    found = products(lower(step, *(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes)))
    sizes = [
        np.prod([int(n) for n in dims.split("x")])
        for product in found
        for dims in re.findall(r"tensor<([\dx]+)x(?:bf16|f32)>", product)
    ]
    assert 2**30 < max(sizes) < 2**31


@pytest.mark.parametrize("sample", PRODUCTS, ids=repr)
def test_a_half_precision_product_is_rounded_before_its_bias_is_added(sample):
    x, kernel, bias = sample.arrays(jnp.bfloat16)
    (product,), (got,) = (run("gpu", sample, *a) for a in ((x, kernel), (x, kernel, bias)))
    (exact,) = expected(sample)[0]
    sizes = abs(np.float64(product)) + abs(np.float64(got))
    np.testing.assert_array_less(abs(np.float64(got) - exact), sizes * 2.0**-8)


def test_a_padded_axis_of_window_2_and_stride_2_does_not_abort_xla():
    options = {"stride": (2, 2, 3), "padding": [(1, 2), (1, 0), (2, 0)]}
    sample = Sample(OPERATORS["conv_transpose"], "", ((1, 3, 2, 2, 3), (2, 3, 3, 3, 3)), options)
    arrays = sample.arrays(np.float32)
    assert_close(run("gpu", sample, *arrays), sample.reference(*sample.arrays()))


@pytest.mark.parametrize("sample", CONVOLUTIONS, ids=repr)
def test_each_convolution_is_one_call_of_cudnn(sample):
    assert len(products(training_step(sample))) == 3


@pytest.mark.parametrize(
    "name, forms",
    [
        (
            "dense-0",
            {
                "dense": "cublas",
                "dense_data_grad": "cublas",
                "dense_kernel_grad": "cublas",
                "bias_grad": "portable",
            },
        ),
        ("conv-2", dict.fromkeys(("conv", "conv_transpose", "conv_kernel_grad"), "cudnn")),
        ("max_pool-0", {"max_pool_argmax": "unrolled", "max_pool_grad": "unrolled"}),
        ("softmax-0", {"softmax": "row_chain", "softmax_grad": "row_chain"}),
        ("sigmoid-0", {"sigmoid": "gpu_formula", "sigmoid_grad": "gpu_formula"}),
        (
            "layer_norm-0",
            {
                "layer_norm": "decomposition",
                "moments": "two_pass",
                "affine": "portable",
                "layer_norm_grad": "closed_form",
            },
        ),
    ],
)
def test_the_forms_that_a_gpu_gets(name, forms):
    (sample,) = (sample for sample in SAMPLES if sample.name == name)
    args = with_gradients(sample), sample.arrays(np.float32), cotangents(sample)
    records = jaxact.explain(*args, platform="cuda")
    assert {r.operator.removeprefix("jaxact_"): r.form for r in records} == forms
    assert all((record.implementation, record.declined) == ("gpu", {}) for record in records)
