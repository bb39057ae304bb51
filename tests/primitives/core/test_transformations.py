"""Every operator under JAX's transformations and their compositions, on one device.

The kernels take these calls, small as they are. test_every_candidate.py has the other forms.
"""

import functools
import itertools
import re

import chex
import curvature
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    cotangents,
    difference,
    distinct_lowerings,
    expected,
    floats,
    lowered_as,
    on_cpu,
    quick_jit,
    reference_tangents,
    strict_promotion,
    temporary_bytes,
    with_gradients,
    with_kernels,
)
from jax import lax
from jax.experimental import checkify, jet
from operators import ONE_EACH, OPERATORS, REPRESENTATIVE, TYPICAL, values

import jaxact

every_operator = pytest.mark.parametrize("sample", ONE_EACH, ids=repr)


@pytest.fixture(autouse=True)
def kernels():
    with with_kernels():
        yield


@functools.cache
def plain(sample):
    """Results and gradients with no other transformation, which test_values.py verifies."""
    program = quick_jit(with_gradients(sample))
    return lambda arrays: jax.device_get(program(list(arrays), cotangents(sample)))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def loss(sample):
    factors = cotangents(sample)
    return lambda *arrays: sum(map(jnp.vdot, floats(sample(*arrays)), factors))


def examples(sample, count):
    """For each operand, `count` versions of it."""
    return stack([sample.arrays(np.float32, seed) for seed in range(count)])


@every_operator
@pytest.mark.many_cases
def test_per_example_gradients_along_the_last_axis(sample):
    xs, weights = examples(sample, 2)[0], sample.arrays(np.float32)[1:]

    def program(xs, weights):
        per_example = with_gradients(sample)
        return jax.vmap(lambda x: per_example([x, *weights], cotangents(sample)), -1)(xs)

    got = quick_jit(program)(np.moveaxis(xs, 0, -1), weights)
    assert_close(got, stack([plain(sample)([x, *weights]) for x in xs]))


@pytest.mark.parametrize("sample", REPRESENTATIVE, ids=repr)
@pytest.mark.many_cases
def test_gradient_of_nested_vmap(sample):
    """The inner map is over any weights alone, and the outer one over x's axis 1."""
    xs, weights = examples(sample, 3)[0], examples(sample, 2)[1:]
    grid = [[plain(sample)([x, *(w[j] for w in weights)]) for j in range(2)] for x in xs]
    results, (dx, *dweights) = stack(map(stack, grid))

    def nested(xs, *weights):
        def inner(x):
            if weights:
                return jax.vmap(lambda weights: sample(x, *weights))(weights)
            return jax.vmap(sample, -1)(jnp.stack([x, x], -1))

        return jax.vmap(inner, 1)(xs)

    factors = [np.broadcast_to(w, (3, 2, *w.shape)) for w in cotangents(sample)]
    got = quick_jit(with_gradients(nested))([np.moveaxis(xs, 0, 1), *weights], factors)
    assert_close(got, (results, [np.moveaxis(dx.sum(1), 0, 1), *(d.sum(0) for d in dweights)]))


@pytest.mark.parametrize("sample", [s for s in REPRESENTATIVE if len(s.shapes) > 1], ids=repr)
def test_vmap_over_the_last_operand_alone(sample):
    *others, last = examples(sample, 2)
    others = [x[0] for x in others]
    results, (*shared, own) = stack([plain(sample)([*others, x]) for x in last])
    mapped = jax.vmap(sample, (*[None] * len(others), 0))
    factors = [np.stack([w, w]) for w in cotangents(sample)]
    got = quick_jit(with_gradients(mapped))([*others, last], factors)
    assert_close(got, (results, [*(d.sum(0) for d in shared), own]))


@every_operator
def test_vmap_over_an_empty_axis(sample):
    arrays = [x[:0] for x in examples(sample, 1)]
    got = quick_jit(jax.vmap(with_gradients(sample), (0, None)))(arrays, cotangents(sample))
    assert_close(got, jax.tree.map(lambda x: x[None][:0], expected(sample)))


@every_operator
@pytest.mark.many_cases
def test_hessian_and_second_derivative_through_scan(sample):
    def program(arrays, plane):
        restricted, origin = functools.partial(curvature.loss, sample, arrays, plane), jnp.zeros(2)

        def scanned(t):
            return lax.scan(lambda t, _: (t, restricted(t)), t, length=2)[1].mean()

        return jax.hessian(restricted)(origin), jax.grad(lambda t: jax.grad(scanned)(t)[0])(origin)

    _, hessian = curvature.reference(sample)
    got = quick_jit(program)(*curvature.operands(sample, np.float32))
    assert_close(got, (hessian, hessian[0]), 2e-5)


@pytest.mark.parametrize("name", ["softmax", "batch_norm", "layer_norm", "lp_pool", "conv"])
def test_half_precision_has_second_derivatives_through_scan_and_vmap(name):
    sample = OPERATORS[name].samples[0]

    def second_derivative(x, *weights):
        def scanned(x):
            return lax.scan(lambda x, _: (x, loss(sample)(x, *weights) ** 2), x, length=1)[1][0]

        return jax.grad(lambda x: jnp.vdot(jax.grad(scanned)(x), sample.arrays(x.dtype, 1)[0]))(x)

    program = quick_jit(jax.vmap(second_derivative))
    half, single = (
        program(*(x[None] for x in sample.arrays(dtype))) for dtype in (jnp.bfloat16, np.float32)
    )
    # Each of several stages rounds to 8 bits.
    assert_close(half, single, 2**-4)


@every_operator
@pytest.mark.many_cases
def test_while_loop_cond_checkpoint_and_linear_transpose(sample):
    def looped(*arrays):
        def body(state):
            return state[0] + 1, floats(sample(*arrays))

        init = 0, [jnp.zeros(w.shape) for w in cotangents(sample)]
        return lax.while_loop(lambda state: state[0] < 2, body, init)[1]

    def program(arrays, directions, true):
        def branched(arrays):
            return lax.cond(true, jax.checkpoint(loss(sample)), lambda *_: 0.0, *arrays)

        linear = jax.linearize(lambda *arrays: floats(sample(*arrays)), *arrays)[1]
        transposed = jax.linear_transpose(linear, *arrays)
        twice = jax.linear_transpose(transposed, cotangents(sample))
        return (
            jax.grad(branched)(arrays),
            transposed(cotangents(sample)),
            jax.jvp(looped, arrays, directions)[1],
            twice(tuple(directions)),
        )

    got = quick_jit(program)(sample.arrays(np.float32), sample.arrays(np.float32, 1), True)
    tangents = reference_tangents(sample, sample.arrays(), sample.arrays(seed=1))
    assert_close(got, (*[expected(sample)[1]] * 2, *[tangents] * 2))


@pytest.mark.parametrize("sample", [s for s in TYPICAL if s.operator.linear], ids=repr)
def test_a_linear_operator_transposes_as_it_is(sample):
    (x, *weights), factors = sample.arrays(np.float32), cotangents(sample)
    transposed = jax.linear_transpose(lambda x: sample(x, *weights[:1]), x)
    assert_close(quick_jit(transposed)(factors), expected(sample)[1][:1])


def test_numbers_that_are_no_sizes_may_be_traced():
    x = np.float32(values((4, 3)))

    def program(eps, momentum):
        y, stats = jaxact.batch_norm(x, eps=eps)
        running = jaxact.update_running_stats(x[0], x[1], stats, momentum=momentum)
        return y, running, jaxact.layer_norm(x, eps=eps), jaxact.softmax(x, temperature=eps)

    assert_close(quick_jit(program)(0.5, 0.75), quick_jit(lambda: program(0.5, 0.75))())
    with pytest.raises(TypeError, match="lp_pool: p must be a number that is known while tracing"):
        jax.jit(lambda p: jaxact.lp_pool(x, (2,), p=p))(2.0)


@every_operator
@pytest.mark.many_cases
def test_disable_jit(sample):
    with jax.disable_jit():
        assert_close(sample(*sample.arrays(np.float32)), expected(sample)[0])


@pytest.mark.parametrize("sample", REPRESENTATIVE, ids=repr)
@pytest.mark.many_cases
def test_every_lowering_keeps_float32_under_x64_and_jax_s_checks(sample):
    program, args = with_gradients(sample), (sample.arrays(np.float32), cotangents(sample))
    with jax.enable_x64(True), strict_promotion(), jax.enable_checks(True), on_cpu():
        for lowering in distinct_lowerings(program, *args):
            lowered = jax.jit(lowered_as(lowering, program)).lower(*args)
            chex.assert_type(floats(jax.tree.leaves(lowered.out_info)), np.float32)
            assert not re.search(r" (:|->) \(?tensor<\S*xf64>$", lowered.as_text(), re.M), lowering


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["conv", "max_pool", "batch_norm", "lrn", "softmax"])
def test_gradients_on_portable_loops_with_jit_disabled_and_leaks_checked(name):
    sample = OPERATORS[name].samples[0]
    with jax.disable_jit(), jax.checking_leaks(), jaxact.implementation("portable"):
        got = with_gradients(sample)(sample.arrays(np.float32), cotangents(sample))
    assert_close(got, expected(sample))


ACTIVATIONS = [op.samples[-1] for op in OPERATORS.values() if op.elementwise]


@pytest.mark.parametrize("inner, outer", list(itertools.pairwise(ACTIVATIONS))[::2], ids=repr)
def test_activations_of_slices_and_of_one_another(inner, outer):
    def chain(first, second, x):
        return second(abs(first(abs(x).reshape(5, 4).T[::-1, 1::2])[0]) + 0.125)[0]

    x, direction = values((4, 5)), values((4, 5), 1)
    program = quick_jit(lambda *pair: jax.jvp(functools.partial(chain, inner, outer), *pair))
    reference = functools.partial(chain, inner.reference, outer.reference)
    want = reference(x), difference(lambda h: reference(x + h * direction))
    assert_close(program([np.float32(x)], [np.float32(direction)]), want)


def test_jet_is_refused_as_it_is_for_jax_nn():
    for relu in jax.nn.relu, jaxact.relu:
        # jet mishandles `custom_jvp`, and how it then fails depends on JAX's version.
        with pytest.raises((jax.errors.UnexpectedTracerError, AttributeError)):
            jet.jet(relu, (1.0,), ((1.0, 0.0),))


@every_operator
def test_checkify_passes_through(sample):
    checked = checkify.checkify(with_gradients(sample), checkify.all_checks)
    error, results = quick_jit(checked)(sample.arrays(np.float32), cotangents(sample))
    assert error.get() is None
    assert_close(results, expected(sample))


def test_checkify_and_debug_nans_name_the_primitive():
    error, _ = checkify.checkify(jaxact.softrelu_inverse, checkify.float_checks)(-1.0)
    assert "nan generated by primitive: jaxact_softrelu_inverse" in error.get()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="jaxact_softrelu_inverse"):
        jaxact.softrelu_inverse(jnp.float32([-1, -2, -3, -4, -5, -6, -7]))


def test_vmap_does_not_write_out_shared_logits():
    logits, labels = np.zeros((256, 4000), np.float32), np.zeros((64, 256), np.int32)
    assert (
        temporary_bytes(jax.vmap(jaxact.cross_entropy, (None, 0)), logits, labels) < logits.nbytes
    )


def test_vmap_does_not_write_out_shared_keys_or_their_gradients():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(s, np.float32) for s in [(64, 2, 1, 64), *[(512, 1, 64)] * 2])

    def step(attend):
        mapped = jax.vmap(attend, (0, None, None))
        return jax.value_and_grad(lambda *heads: jnp.sin(mapped(*heads)).mean(), (0, 1, 2))

    ours, theirs = step(jaxact.dot_product_attention), step(jax.nn.dot_product_attention)
    assert temporary_bytes(ours, q, k, v) < len(q) * k.nbytes / 4
    assert_close(quick_jit(ours)(q, k, v), quick_jit(theirs)(q, k, v), 1e-8)
