"""jaxact.mx against results and gradients recorded from MXNet 1.9.1."""

import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from harness import quick_jit
from jax.experimental.sparse import BCOO, BCSR

import jaxact

with np.load(Path(__file__).with_name("mxnet_cases.npz"), allow_pickle=False) as archive:
    ARRAYS = dict(archive)
CASES = json.loads(str(ARRAYS["cases"]))
SPARSE_CASES = [case for case in CASES if "stype" in case]
BACKWARD_CASES = [case for case in CASES if case["op"] == "Activation" and "stype" not in case]


@pytest.fixture(autouse=True)
def float32_products():
    with jax.default_matmul_precision("highest"):
        yield


def call(case, *inputs):
    """The outputs and the moving statistics."""
    training = case["op"] == "BatchNorm" and case["train"]
    options = {"training": True} if training else {}
    result = getattr(jaxact.mx, case["op"])(*inputs, **case["kwargs"], **options)
    outputs, moving = result if training else (result, inputs[3:])
    return jax.tree.leaves(outputs), moving


def assert_recorded(actual, keys):
    for value, key in zip(actual, keys, strict=True):
        if key is not None:
            assert isinstance(value, jax.Array)
            np.testing.assert_allclose(
                value, ARRAYS[key], rtol=3e-5, atol=3e-5, err_msg=key, strict=True
            )


def test_the_recording_is_whole():
    assert (len(CASES), len(SPARSE_CASES)) == (262, 42)


@pytest.mark.many_cases
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_outputs_gradients_and_statistics(case):
    @quick_jit
    def run(cotangent, *inputs):
        def first_output(*inputs):
            outputs, moving = call(case, *inputs)
            return outputs[0], (outputs, moving)

        _, pullback, (outputs, moving) = jax.vjp(first_output, *inputs, has_aux=True)
        gradients = zip(pullback(cotangent), case["grads"], strict=True)
        return outputs, moving, [None if key is None else g for g, key in gradients]

    outputs, moving, gradients = run(*(ARRAYS[key] for key in (case["cotangent"], *case["inputs"])))
    assert_recorded(outputs, case["outputs"])
    assert_recorded(moving, case["aux_after"])
    assert_recorded(gradients, case["grads"])


@pytest.mark.parametrize("case", SPARSE_CASES, ids=lambda case: case["id"])
def test_sparse_data_gives_dense_outputs(case):
    data, *rest = (ARRAYS[key] for key in case["inputs"])
    if case["stype"] == "csr":
        rows, columns = np.nonzero(data)
        starts = np.searchsorted(rows, np.arange(len(data) + 1))
        x = BCSR((data[rows, columns], columns, starts), shape=data.shape)
    else:
        (rows,) = np.nonzero(data.reshape(len(data), -1).any(1))
        x = BCOO((data[rows], rows[:, None]), shape=data.shape)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxact.SparseFallbackWarning)
        outputs, moving = quick_jit(lambda *inputs: call(case, *inputs))(x, *rest)
    stays_sparse = case["op"] == "FullyConnected" and (
        data.ndim == 2 or not case["kwargs"].get("flatten", True)
    )
    assert len(caught) == (0 if stays_sparse else 1)
    assert_recorded(outputs, case["outputs"])
    assert_recorded(moving, case["aux_after"])


@pytest.mark.parametrize("case", BACKWARD_CASES, ids=lambda case: case["id"])
def test_backward_operator(case):
    act_type = case["kwargs"]["act_type"]
    keys = (case["cotangent"], *case["outputs"], *case["inputs"])
    inputs = [ARRAYS[key] for key in keys[: jaxact.shapes.grad_num_inputs(act_type)]]
    backward = quick_jit(lambda *inputs: jaxact.mx.backward_Activation(*inputs, act_type=act_type))
    assert_recorded([backward(*inputs)], case["grads"])
