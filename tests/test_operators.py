"""What holds for every operator in the table: values, derivatives, types and arguments."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    CPU_LOWERINGS,
    LOWERINGS,
    assert_close,
    cotangents,
    difference,
    distinct_lowerings,
    every_form,
    expected,
    floats,
    moved,
    quick_jit,
    reference_tangents,
    run,
    strict_promotion,
    weights,
    with_gradients,
)
from operators import OPERATORS, SAMPLES, TYPICAL, Sample

import jaxact

every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=repr)
every_operator = pytest.mark.parametrize("sample", TYPICAL, ids=repr)
LAYERS = [sample for sample in SAMPLES if not sample.operator.elementwise]


def test_every_public_operator_has_a_row():
    others = {
        "accelerate",
        "activation",
        "checkpoint_policy",
        "conv_general_dilated",
        "explain",
        "implementation",
        "load_native",
    }
    exported = (getattr(jaxact, name) for name in jaxact.__all__)
    assert {f.__name__ for f in exported if inspect.isfunction(f)} - others == set(OPERATORS)


@every_sample
def test_values_and_derivatives_in_every_form(sample):
    directions = sample.arrays(seed=1)

    def program(arrays, directions, cotangents):
        tangents = jax.jvp(lambda *a: floats(sample(*a)), arrays, directions)[1]
        return sample(*arrays), with_gradients(sample)(arrays, cotangents), tangents

    args = sample.arrays(np.float32), sample.arrays(np.float32, seed=1), cotangents(sample)
    tangents = reference_tangents(sample, sample.arrays(), directions)
    want = expected(sample)[0], expected(sample), tangents
    with strict_promotion():
        for lowering in every_form(program, *args):
            assert_close(run(lowering, program, *args), want, context=lowering)


@pytest.mark.parametrize(
    "sample", [s for op in OPERATORS.values() for s in op.samples[:2]], ids=repr
)
@pytest.mark.many_cases
def test_higher_derivatives_in_float64(sample):
    """Each order is checked against finite differences of the order below."""
    directions, factors = sample.arrays(seed=1), cotangents(sample, np.float64)

    def gradient(arrays):
        return with_gradients(sample)(arrays, factors)[1]

    def second(arrays):
        return jax.grad(lambda a: sum(map(jnp.vdot, gradient(a), directions)))(arrays)

    @quick_jit
    def orders(arrays):
        third = jax.jvp(second, [arrays], [directions]) if sample in TYPICAL else [second(arrays)]
        return sample(*arrays), gradient(arrays), *third

    with jax.enable_x64(True):
        arrays = sample.arrays()
        results, *derivatives = jax.device_get(orders(arrays))
        slopes = difference(lambda h: jax.device_get(orders(moved(arrays, directions, h))[1:-1]))
    assert_close(results, expected(sample)[0], 1e-14)
    assert_close(derivatives, [expected(sample)[1], *slopes])


def _rounds_before_bias(sample, lowering):
    """A GPU returns a half-precision product in half precision; test_gpu.py bounds this."""
    is_product = sample.operator.name.startswith(("conv", "dense"))
    return is_product and len(sample.shapes) == 3 and lowering not in CPU_LOWERINGS


@pytest.mark.parametrize(
    "sample, dtype",
    [*((s, "bfloat16") for s in SAMPLES), *((s, "float16") for s in TYPICAL)],
    ids=str,
)
@pytest.mark.many_cases
def test_half_precision_is_rounded_once(sample, dtype):
    program, args = with_gradients(sample), (sample.arrays(dtype), cotangents(sample))
    is_thorough = dtype == "bfloat16" and sample in LAYERS and sample in sample.operator.samples[:3]
    among = LOWERINGS if is_thorough else ["native"]
    for lowering in distinct_lowerings(program, *args, among=among):
        case = sample
        if _rounds_before_bias(sample, lowering):
            case = dataclasses.replace(sample, shapes=sample.shapes[:2])
        if (sample.operator.name, lowering) == ("dot_product_attention", "gpu"):
            # By default a GPU rounds the weights too; test_attention.py has that.
            case = dataclasses.replace(sample, options={**sample.options, "precision": "highest"})
        results, gradients = run(lowering, with_gradients(case), case.arrays(dtype), args[1])
        assert {gradient.dtype.name for gradient in gradients} == {dtype}
        assert_close((results, gradients), expected(case), context=lowering)


def _result_type(sample, *dtypes):
    """The first result's type, for operands of the given types; a Python type is weak."""

    def program():
        fills = (dtype(1) if dtype in (int, float) else jnp.ones((), dtype) for dtype in dtypes)
        return sample(*map(jnp.broadcast_to, fills, sample.shapes))[0]

    result = jax.eval_shape(program)
    return result.dtype, result.weak_type


@every_operator
def test_result_types(sample):
    operator, count = sample.operator, len(sample.shapes)
    statistics = operator.name in ("update_running_stats", "cross_entropy")
    for dtype in np.float16, jnp.bfloat16:
        assert _result_type(sample, *[dtype] * count) == (
            np.float32 if statistics else dtype,
            False,
        )
    integer = np.int8 if operator.keeps_integers else np.float32
    assert _result_type(sample, *[np.int8] * count) == (integer, False)
    booleans = [bool] * count
    if operator.name == "dot_product_attention":  # A boolean bias is refused, as a misplaced mask.
        booleans[3:] = [np.int8] * (count - 3)
    assert _result_type(sample, *booleans) == (np.float32, False)
    if count > 1 and not statistics:
        half, rest = jnp.bfloat16, count - 1
        promoted = half if operator.keeps_type_of_x else np.float32
        assert _result_type(sample, half, *[np.float32] * rest) == (promoted, False)
        assert _result_type(sample, half, *[float] * rest) == (half, False)
        assert _result_type(sample, half, *[np.int32] * rest) == (half, False)
    with jax.enable_x64(True):
        assert _result_type(sample, *[np.float32] * count) == (np.float32, False)


@pytest.mark.parametrize("sample", [s for s in SAMPLES if "running" not in s.name], ids=repr)
def test_weak_types_stay_weak(sample):
    count = len(sample.shapes)
    assert _result_type(sample, *[float] * count) == (np.float32, True)
    integer = np.int32 if sample.operator.keeps_integers else np.float32
    assert _result_type(sample, *[int] * count) == (integer, True)


@every_operator
def test_integers_give_the_values_of_their_floats(sample):
    arrays = [np.ceil(x) for x in sample.arrays()]
    results = quick_jit(sample)(*(x.astype(np.int8) for x in arrays))
    assert_close(results, sample.reference(*arrays))


@every_operator
@pytest.mark.many_cases
def test_complex_input_works_only_where_linear(sample):
    arrays = moved(sample.arrays(), sample.arrays(seed=1), 1j)
    narrow = [x.astype(np.complex64) for x in arrays]
    if not sample.operator.linear:
        with pytest.raises(TypeError, match=f"^{sample.operator.name}: expected real input"):
            sample(*narrow)
        return
    program, factors = with_gradients(sample), [w * (1 - 2j) for w in cotangents(sample)]
    directions = sample.arrays(seed=2)
    slope = np.sum(factors[0] * reference_tangents(sample, arrays, directions)[0])
    for lowering in distinct_lowerings(program, narrow, factors):
        results, gradients = run(lowering, program, narrow, factors)
        assert_close(results, sample.reference(*arrays), context=lowering)
        np.testing.assert_allclose(sum(map(np.vdot, directions, gradients)), slope, rtol=1e-4)


@every_operator
def test_an_empty_batch_gives_empty_results_and_zero_gradients(sample):
    batched = sample.operator.batched
    arrays = [x[:0] if i < batched else x for i, x in enumerate(sample.arrays(np.float32))]
    want = sample.reference(*arrays)
    got = quick_jit(with_gradients(sample))(arrays, weights(want))
    assert_close(got, (want, [np.zeros(x.shape) for x in arrays]), tolerance=0)


@pytest.mark.parametrize(
    "sample",
    [*TYPICAL, *(s for s in LAYERS if s.options.keys() & {"groups", "where"} and s not in TYPICAL)],
    ids=repr,
)
@pytest.mark.many_cases
def test_nan_reaches_only_the_results_that_depend_on_it(sample):
    """So does an infinity. GPU lowerings are left out: XLA's CPU convolution is not cuDNN's."""
    arrays, factors = sample.arrays(np.float32), cotangents(sample)
    program, clean = with_gradients(sample), expected(sample)
    spot = np.unravel_index(arrays[0].size // 2, arrays[0].shape)

    def spoiled(value):
        x = arrays[0].copy()
        x[spot] = value
        return [x, *arrays[1:]]

    def both(arrays):
        return jax.lax.map(lambda arrays: program(arrays, factors), arrays)

    stacked = jax.tree.map(lambda *x: np.stack(x), *map(spoiled, (np.nan, np.inf, -np.inf)))
    want = floats(sample.reference(*spoiled(np.nan)))
    among = ["native"] if sample.operator.elementwise else CPU_LOWERINGS
    for lowering in distinct_lowerings(program, arrays, factors, among=among):
        results, gradients = run(lowering, both, stacked)
        for got, with_nan, without in zip(floats(results), want, floats(clean[0]), strict=True):
            reached = np.isnan(with_nan)
            assert np.isnan(got[0][reached]).all(), lowering
            for case in got:
                assert_close(case[~reached], without[~reached], context=lowering)
        if sample in TYPICAL and sample.operator.name != "batch_norm":
            others = np.arange(len(arrays[0])) != spot[0]
            for case in gradients[0]:
                assert_close(case[others], clean[1][0][others], context=lowering)


@pytest.mark.parametrize(
    "sample, error, pattern",
    [
        pytest.param(Sample(op, op.name, *call), error, pattern, id=f"{op.name}-{i}")
        for op in OPERATORS.values()
        for i, (error, pattern, call) in enumerate(op.bad_calls)
    ],
)
def test_bad_calls_name_their_cause(sample, error, pattern):
    with pytest.raises(error, match=f"^{sample.name}: .*{pattern}") as caught:
        jax.eval_shape(sample, *sample.arrays(np.float32))
    assert caught.type is error


@every_operator
@pytest.mark.parametrize("thing", ["text", None, [[1.0], [2.0, 3.0]]], ids=repr)
def test_what_is_no_array_is_refused(sample, thing):
    if sample.operator.name == "max_unpool":
        sample = dataclasses.replace(
            sample, operator=dataclasses.replace(sample.operator, adapter=None)
        )
    with pytest.raises(TypeError, match=f"^{sample.operator.name}: expected an array of numbers"):
        sample(thing, *sample.arrays(np.float32)[1:])


def _respelled(value, sequence):
    if isinstance(value, tuple | list):
        entries = [_respelled(entry, sequence) for entry in value]
        return sequence(entries) if all(np.isscalar(entry) for entry in entries) else entries
    spellings = {str: str.title, int: np.int64, float: np.float64, bool: np.bool_}
    return spellings.get(type(value), lambda same: same)(value)


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.options], ids=repr)
def test_other_spellings_of_the_arguments_give_the_same_program(sample):
    arrays = sample.arrays(np.float32)
    program = str(jax.make_jaxpr(sample)(*arrays))
    for sequence in list, np.array:
        options = dict(sample.options)
        if options.get("axis") is not None:
            options["axis"] = (np.array(options["axis"]) - arrays[0].ndim).tolist()
        for name in options.keys() - {"count"}:
            options[name] = _respelled(options[name], sequence)
        other = dataclasses.replace(sample, options=options)
        assert str(jax.make_jaxpr(other)(*arrays)) == program


@every_operator
def test_lists_and_strided_arrays_go_in_eagerly(sample):
    arrays = sample.arrays(np.float32)
    strided = [np.asfortranarray(np.repeat(x[::-1], 2, -1))[::-1][..., ::2] for x in arrays]
    for operands in [x.tolist() for x in arrays], strided, sample.arrays(np.float64):
        assert_close(sample(*operands), expected(sample)[0])
