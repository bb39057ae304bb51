"""`activation=` gives the two calls in turn, with one rounding less."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    cotangents,
    distinct_lowerings,
    every_form,
    in_turns,
    quick_jit,
    run,
    with_gradients,
)
from jax.experimental import sparse
from operators import OPERATORS, values

import jaxact
from jaxact.primitives._activations.registry import FOLLOWING

NAMES = ["dense", "conv", "conv_transpose", "batch_norm", "batch_norm_inference", "group_norm"]
FIRST_SAMPLES = [OPERATORS[name].samples[0] for name in NAMES]


def fused(sample, activation):
    call = dataclasses.replace(sample, options={**sample.options, "activation": activation})
    return lambda *arrays: call(*arrays)[:1]


def in_turn(sample, activation):
    return lambda *arrays: [jaxact.activation(sample(*arrays)[0], activation)]


def both_ways(fn, arrays, factors):
    return fn(*arrays), with_gradients(fn)(arrays, factors[:1])


def assert_like_in_turn(sample, activation, dtype, lowerings):
    args = sample.arrays(dtype), cotangents(sample, dtype)
    # The reference is computed in float32, so half precision is held to one rounding.
    wide = jax.tree.map(np.float32, args)
    expected = run("portable", partial(both_ways, in_turn(sample, activation)), *wide)
    program = partial(both_ways, fused(sample, activation))
    for lowering in lowerings(program, *args):
        results = run(lowering, program, *args)
        assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype(dtype)}
        assert_close(results, expected, 1e-5, lowering)


@pytest.mark.parametrize("activation", ["relu6", "silu"])
@pytest.mark.parametrize("sample", FIRST_SAMPLES, ids=repr)
@pytest.mark.many_cases
def test_every_form(sample, activation):
    assert_like_in_turn(sample, activation, np.float32, every_form)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "sample", [sample for name in NAMES for sample in OPERATORS[name].samples[1:]], ids=repr
)
def test_other_calls(sample):
    assert_like_in_turn(sample, "tanh", np.float32, lambda *_: ["native"])


@pytest.mark.many_cases
@pytest.mark.parametrize("sample, activation", in_turns(FIRST_SAMPLES, ["gelu", "relu"]), ids=str)
def test_half_precision_is_rounded_once(sample, activation):
    on_cpu = partial(distinct_lowerings, among=["native", "cpu"])
    assert_like_in_turn(sample, activation, jnp.bfloat16, on_cpu)


@pytest.mark.parametrize("name", ["conv", "group_norm"])
def test_every_activation(name):
    sample = OPERATORS[name].samples[0]

    def each(spelling, *arrays):
        return [spelling(sample, activation)(*arrays) for activation in FOLLOWING]

    arrays = sample.arrays(np.float32)
    actual, expected = (run("native", partial(each, s), *arrays) for s in (fused, in_turn))
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("sample", FIRST_SAMPLES, ids=repr)
def test_it_is_one_primitive_under_vmap_too(sample):
    arrays = [np.stack([x, 2 * x]) for x in sample.arrays(np.float32)]
    fn = jax.vmap(fused(sample, "SiLU"))
    assert not any("silu" in record.operator for record in jaxact.explain(fn, *arrays))
    assert_close(
        run("native", fn, *arrays), quick_jit(jax.vmap(in_turn(sample, "silu")))(*arrays), 1e-5
    )


@pytest.mark.parametrize("sample", FIRST_SAMPLES, ids=repr)
def test_second_derivatives(sample):
    x, *rest = sample.arrays(np.float32)

    def curvature(spelling, x):
        gradient = jax.grad(lambda x: spelling(sample, "softplus")(x, *rest)[0].sum())
        return jax.jvp(gradient, (x,), (x[::-1],))[1]

    actual, expected = (run("native", partial(curvature, s), x) for s in (fused, in_turn))
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("sample", FIRST_SAMPLES, ids=repr)
def test_bad_names(sample):
    arrays, name = sample.arrays(np.float32), sample.operator.name
    with pytest.raises(ValueError, match=f"{name}: activation 'glu' changes the shape"):
        fused(sample, "glu")(*arrays)
    with pytest.raises(ValueError, match=f"{name}: unknown activation 'rleu'"):
        fused(sample, "rleu")(*arrays)
    with pytest.raises((TypeError, ValueError), match=f"{name}: .*activation"):
        fused(sample, jax.nn.relu)(*arrays)


@pytest.mark.parametrize("activation", ["relu", "relu6", "hard_tanh", "sigmoid"])
def test_infinities_and_nans_pass_through_a_kernel_s_epilogue(activation):
    x = np.resize(np.float32([np.inf, -np.inf, np.nan, -0.0, 7]), (40, 1))
    kernel = np.ones((1, 1, 19), np.float32)
    y = run("native", partial(jaxact.conv, activation=activation), x, kernel)
    assert_close(y, jaxact.activation(x * kernel[0], activation))


def test_operands_that_are_not_dense_floats():
    x, kernel = np.float32(values((4, 5))), np.float32(values((5, 3), 1))
    expected = np.tanh(x @ kernel)
    layer = quick_jit(
        lambda x: jaxact.dense(sparse.BCOO.fromdense(x, nse=20), kernel, activation="tanh")
    )
    assert_close(layer(x), expected, 1e-5)
    assert jaxact.dense([[1, -2]], [[1, 1], [1, -1]], activation="relu").tolist() == [[0, 3]]
    with pytest.raises(TypeError, match="complex"):
        jaxact.dense(x * 1j, kernel, activation="tanh")
