"""What holds for every operator in the table: its values and derivatives, in each form and type."""

import dataclasses
import inspect
from functools import partial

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
    forms_of,
    moved,
    quick_jit,
    reference_tangents,
    run,
    strict_promotion,
    uses_of,
    weights,
    with_gradients,
)
from operators import ONE_EACH, OPERATORS, REPRESENTATIVE, SAMPLES, TYPICAL, few_activations

import jaxact

every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=repr)
every_operator = pytest.mark.parametrize("sample", REPRESENTATIVE, ids=repr)
LAYERS = [sample for sample in SAMPLES if not sample.operator.elementwise]
# test_activation_accuracy.py has each activation in every form and type, but not with a parameter.
VARIED = [sample for sample in SAMPLES if few_activations([sample]) or len(sample.shapes) > 1]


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


def lowerings_of(sample, fn, *args):
    """Every form for a typical sample. The others get each platform's choice, and every kernel."""
    if sample not in VARIED:
        return ["native"]
    lowerings = every_form(fn, *args)
    if sample in TYPICAL:
        return lowerings
    return [name for name in lowerings if name in LOWERINGS or name.endswith("_kernel")]


@every_sample
def test_values_and_derivatives_in_every_form(sample):
    """A lowering runs only the modes in which it has a form that the sample has yet to meet."""
    modes = {
        "value": lambda arrays, *_: sample(*arrays),
        "reverse": lambda arrays, _, factors: with_gradients(sample)(arrays, factors),
        "forward": lambda arrays, dx, _: jax.jvp(lambda *a: floats(sample(*a)), arrays, dx)[1],
    }
    args = sample.arrays(np.float32), sample.arrays(np.float32, seed=1), cotangents(sample)
    tangents = reference_tangents(sample, sample.arrays(), sample.arrays(seed=1))
    want = {"value": expected(sample)[0], "reverse": expected(sample), "forward": tangents}

    def program(names, *args):
        return {name: modes[name](*args) for name in names}

    with strict_promotion():
        uses, met = {name: uses_of(mode, *args) for name, mode in modes.items()}, set()
        lowerings = lowerings_of(sample, partial(program, modes), *args)
        for lowering in lowerings:
            names = []
            for name in modes:
                forms = forms_of(uses[name], lowering)
                if lowering == lowerings[0] or not forms <= met:
                    names.append(name)
                    met |= forms
            got = run(lowering, partial(program, names), *args)
            assert_close(got, {name: want[name] for name in names}, context=lowering)


@pytest.mark.parametrize("sample", [s for s in VARIED if s in s.operator.samples[:2]], ids=repr)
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
    """A GPU returns a half-precision product in half precision; test_gpu_programs.py has this."""
    is_product = sample.operator.name.startswith(("conv", "dense"))
    return is_product and len(sample.shapes) == 3 and lowering not in CPU_LOWERINGS


@pytest.mark.parametrize(
    "sample, dtype",
    [*((s, "bfloat16") for s in VARIED), *((s, "float16") for s in REPRESENTATIVE)],
    ids=str,
)
@pytest.mark.many_cases
def test_half_precision_is_rounded_once(sample, dtype):
    program, args = with_gradients(sample), (sample.arrays(dtype), cotangents(sample))
    is_thorough = dtype == "bfloat16" and sample in LAYERS and sample in sample.operator.samples[:2]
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


@pytest.mark.parametrize("sample", ONE_EACH, ids=repr)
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
    [
        *REPRESENTATIVE,
        *(s for s in LAYERS if s.options.keys() & {"groups", "where"} and s not in TYPICAL),
    ],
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
