"""The shape rules, the gradients' declared operands, and sizes that int32 cannot hold."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    CPU_LOWERINGS,
    cotangents,
    distinct_lowerings,
    lowered_as,
    on_cpu,
    quick_jit,
    uses_of,
    with_gradients,
)
from operators import OPERATORS, REPRESENTATIVE, SAMPLES, TYPICAL, Sample

import jaxact
from jaxact import ShapeError, shapes
from jaxact.primitives._core import operator as machinery

HUGE = 2**32


@pytest.mark.parametrize(
    "sample",
    [s for s in SAMPLES if s.operator.name in ("dense", "conv", "max_pool")],
    ids=repr,
)
def test_shape_functions_agree_with_the_references(sample):
    shapeless = ("padding_mode", "kernel_scale", "stored")
    options = {name: value for name, value in sample.options.items() if name not in shapeless}
    rule = {"dense": shapes.dense_shape, "conv": shapes.conv_shape, "max_pool": shapes.pool_shape}
    shape = rule[sample.operator.name](*map(np.array, sample.shapes[:2]), **options)
    assert shape == sample.reference(*sample.arrays())[0].shape
    assert all(type(size) is int for size in shape)


def test_dimensions_never_pass_through_int32():
    x = np.int32([2**31 - 1, 2**31 - 1, 1])
    assert shapes.conv_shape(x, (1, 1, 1), padding=np.int32(9)) == (2**31 - 1, 2**31 + 17, 1)
    assert shapes.pool_shape((HUGE + 1, 1), (2,), ceil_mode=True) == (2**31 + 1, 1)
    assert shapes.dense_shape((2**63 - 1, 1), (1, 1)) == (2**63 - 1, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: shapes.dense_shape((2**63, 0), (0, 0)),
        lambda: shapes.dense_shape((HUGE, 1), (1, 2**31)),
        lambda: shapes.conv_shape((4, 1), (1, 1, 1), padding=2**62),
        lambda: shapes.pool_shape((HUGE, HUGE, 1), (2, 2)),
        lambda: jax.eval_shape(jaxact.dense, spec((HUGE, 1)), spec((1, HUGE))),
        lambda: jaxact.conv_transpose(np.ones((5, 1)), np.ones((1, 1, 1)), stride=2**62),
    ],
)
def test_sizes_above_int64_are_refused(call):
    with pytest.raises(ShapeError, match=r"too large.*2\*\*63 - 1"):
        call()


def test_symbolic_dimensions_pass_through():
    b, n = jax.export.symbolic_shape("b, n")
    assert shapes.dense_shape((b, n), (n, 8)) == (b, 8)
    assert shapes.conv_shape((b, 2 * n, 3), (3, 3, 8), stride=2, padding="SAME") == (b, n, 8)
    assert shapes.pool_shape((b, n + 2, 3), (3,), stride=1) == (b, n, 3)


def test_grad_num_inputs():
    activations = [name for name, operator in OPERATORS.items() if operator.elementwise]
    for name in *activations, "glu", "softplus", "Swish":
        assert shapes.grad_num_inputs(name) == (2 if name == "relu" else 3)
    with pytest.raises(ValueError, match="grad_num_inputs: unknown act_type 'softmax'"):
        shapes.grad_num_inputs("softmax")


@pytest.fixture(scope="module")
def derivative_uses():
    """One use of each primitive, by name."""
    found = {}
    for sample in TYPICAL:

        def both(arrays, sample=sample):
            return jax.jvp(sample, arrays, arrays), with_gradients(sample)(
                arrays, cotangents(sample)
            )

        found |= {use.operator.name: use for use in uses_of(both, sample.arrays(np.float32))}
    return found


DERIVATIVES = [
    operator.name
    for operator in machinery.OPERATORS.values()
    if operator.name.endswith(("_grad", "_tangent", "_transpose"))
]
# The operands that each requires, where these are not two.
REQUIRED = {
    **dict.fromkeys(("bias_grad", "sum_pool_grad", "adaptive_bins_grad"), 1),
    **dict.fromkeys(("lp_pool_grad", "lp_pool_tangent"), 3),
    **dict.fromkeys(("logsumexp_grad", "logsumexp_tangent"), 3),
    "cross_entropy_grad": 4,
    "cross_entropy_tangent": 5,
    "dot_product_attention_grad": 7,
    "dot_product_attention_tangent": 9,
    "affine_grad": 4,
    "layer_norm_grad": 9,
    "layer_norm_tangent": 11,
    "rms_norm_grad": 8,
    "rms_norm_tangent": 9,
}
# Those that take a bias, a scale and a shift besides.
WITH_EPILOGUE = {"dense_data_grad", "conv_transpose", "planar_conv_transpose"}
# Those that take a parameter besides.
WITH_OPTIONAL = {
    "cross_entropy_grad",
    "cross_entropy_tangent",
    *(f"{name}_{mode}" for name in ("softmax", "log_softmax") for mode in ("grad", "tangent")),
    *(f"{name}_grad" for name, row in OPERATORS.items() if row.elementwise and row.operands[1:]),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_gradient_checks_its_operands(name, derivative_uses):
    operator, avals, setting, vmaps, params = derivative_uses[name]
    least = REQUIRED.get(name, 2)
    most = least + (name in WITH_OPTIONAL) + 3 * (name in WITH_EPILOGUE)

    def evaluate(*avals):
        return operator.primitive.abstract_eval(*avals, setting=setting, vmaps=vmaps, **params)

    assert least <= len(avals) <= most
    for count in least - 1, most + 1:
        with pytest.raises(ShapeError, match=f"expected {least} operands .*got {count}"):
            evaluate(*(avals * 9)[:count])
    for i, aval in enumerate(avals[:least]):
        wrong_type = np.dtype(np.int8 if aval.dtype == bool else bool)
        with pytest.raises(ShapeError, match="must have .*type"):
            evaluate(*avals[:i], aval.update(dtype=wrong_type), *avals[i + 1 :])
        if name != "bias_grad":  # It takes any shape.
            with pytest.raises(ShapeError, match="must have shape|does not broadcast|got query"):
                evaluate(
                    *avals[:i],
                    aval.update(shape=[n + 5 for n in aval.shape or [0]]),
                    *avals[i + 1 :],
                )


def spec(shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def _long(name, *shapes, **options):
    return Sample(OPERATORS[name], f"{name}-{shapes[0]}", shapes, options)


def _with_huge_batch(sample):
    batched = sample.operator.batched
    shapes = [(HUGE, *s[1:]) if i < batched else s for i, s in enumerate(sample.shapes)]
    return dataclasses.replace(sample, shapes=shapes)


def _step(sample):
    return lambda *arrays: with_gradients(sample)(arrays, sample(*arrays)[: len(_floats(sample))])


def _floats(sample):
    results = jax.eval_shape(sample, *map(spec, sample.shapes))
    return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]


@pytest.mark.parametrize("sample", list(map(_with_huge_batch, REPRESENTATIVE)), ids=repr)
def test_a_batch_of_2_to_the_32_lowers_with_x64_off(sample):
    with jax.enable_x64(False):
        results, gradients = jax.jit(_step(sample)).lower(*map(spec, sample.shapes)).out_info
    assert results[0].shape[0] == HUGE
    assert [gradient.shape for gradient in gradients] == sample.shapes


@pytest.mark.parametrize(
    "sample",
    [
        _long("dense", (HUGE, 1), (1, 1), (1,)),
        _long("softrelu", (HUGE,)),
        _long("softmax", (HUGE,)),
        _long("conv", (HUGE, 2), (3, 1, 2), groups=2, padding="SAME"),
        _long("conv_transpose", (HUGE, 2), (3, 1, 2), stride=2, groups=2),
        _long("max_pool", (HUGE, 1), window=(3,), stride=2),
        _long("avg_pool", (HUGE, 1), window=(3,), stride=1, padding=1, count_include_pad=False),
        _long("adaptive_avg_pool", (HUGE, 1), output_size=(1,)),
        _long("batch_norm", (HUGE, 1), (1,), (1,)),
        _long("layer_norm", (1, HUGE)),
        _long("lrn", (HUGE,), size=3),
    ],
    ids=repr,
)
def test_an_axis_of_2_to_the_32_compiles_with_x64_off(sample):
    step, operands = _step(sample), list(map(spec, sample.shapes))
    with jax.enable_x64(False), on_cpu():
        for lowering in distinct_lowerings(step, *operands, among=CPU_LOWERINGS):
            _, gradients = quick_jit(lowered_as(lowering, step)).lower(*operands).compile().out_info
            assert tuple(gradient.shape for gradient in gradients) == sample.shapes


def test_indices_that_int32_cannot_hold_are_wide_or_refused():
    def indices(x):
        return jaxact.max_pool_with_indices(x, (2, 2))[1]

    x = spec((2**16, 2**16, 1))
    with jax.enable_x64(True):
        assert jax.jit(indices).lower(x).out_info.dtype == np.int64
    with jax.enable_x64(False):
        with pytest.raises(ShapeError, match="int32 cannot index.*jax_enable_x64"):
            jax.eval_shape(indices, x)
        with pytest.raises(ShapeError, match="int32 cannot index"):
            jaxact.max_unpool([[1.0]], [[0]], (HUGE,))
        with pytest.raises(ShapeError, match="int32 cannot index 3 unequal bins"):
            jax.eval_shape(lambda x: jaxact.adaptive_avg_pool(x, (3,)), spec((HUGE, 1)))
        with pytest.raises(ShapeError, match="int32 cannot number"):
            jax.eval_shape(jax.grad(lambda x: jaxact.adaptive_max_pool(x, (1, 1)).sum()), x)
