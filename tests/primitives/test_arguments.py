"""What holds for every operator in the table: result types, and arguments good and bad."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    expected,
)
from operators import ONE_EACH, OPERATORS, SAMPLES, TYPICAL, Sample

every_operator = pytest.mark.parametrize("sample", TYPICAL, ids=repr)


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
        keeps_type = operator.keeps_type_of_x or "kernel_scale" in sample.options
        promoted = half if keeps_type else np.float32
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


@pytest.mark.parametrize("sample", ONE_EACH, ids=repr)
def test_lists_and_strided_arrays_go_in_eagerly(sample):
    arrays = sample.arrays(np.float32)
    strided = [np.asfortranarray(np.repeat(x[::-1], 2, -1))[::-1][..., ::2] for x in arrays]
    for operands in [x.tolist() for x in arrays], strided, sample.arrays(np.float64):
        assert_close(sample(*operands), expected(sample)[0])
