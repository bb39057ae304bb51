"""Large windows and long sums: they do not drift, and cost no more than their job."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    CPU_LOWERINGS,
    LOWERINGS,
    assert_close,
    choices,
    cotangents,
    distinct_lowerings,
    expected,
    run,
    uses_of,
    with_gradients,
)
from jax.extend.core import jaxprs_in_params
from operators import OPERATORS, Sample

import jaxact

VALUE = np.float32(0.7)


def full(*shape):
    return np.full(shape, VALUE)


def ones(*shape):
    return np.ones(shape, np.float32)


def pulled_back(fn, index=0):
    """The gradient by one operand, for a cotangent of `VALUE` everywhere."""

    def gradient(*operands):
        y, pullback = jax.vjp(fn, *operands)
        return pullback(jax.lax.optimization_barrier(jnp.full_like(y, VALUE)))[index]

    return gradient


def overlapping(pool, *window, **options):
    return partial(pool, window=window, stride=1, **options)


# The function, its operands, and how many times `VALUE` each entry of its result is.
LONG_SUMS = {
    "square mean": (overlapping(jaxact.avg_pool, 240, 240), [full(250, 250, 1)], 1),
    "long mean, few windows": (overlapping(jaxact.avg_pool, 40_000), [full(40_010, 16)], 1),
    "long mean, many windows": (overlapping(jaxact.avg_pool, 4000), [full(9000, 1)], 1),
    "norm": (overlapping(jaxact.lp_pool, 240, 240), [full(242, 242, 1)], 240),
    "sum's gradient": (
        pulled_back(overlapping(jaxact.sum_pool, 100, 100, padding=99)),
        [full(2, 2, 1)],
        10_000,
    ),
    "maximum's gradient": (
        pulled_back(overlapping(jaxact.max_pool, 100, 100, padding=99)),
        [full(1, 1, 1)],
        10_000,
    ),
    "one channel": (jaxact.conv, [full(40_002, 1), ones(40_000, 1, 1)], 40_000),
    "depthwise": (
        partial(jaxact.conv, groups=16),
        [full(100, 108, 16), ones(100, 100, 1, 16)],
        1e4,
    ),
    "narrow groups": (partial(jaxact.conv, groups=2), [full(10_002, 8), ones(10_000, 4, 8)], 4e4),
    "wide layer": (jaxact.conv, [full(5002, 8), ones(5000, 8, 16)], 40_000),
    "data gradient": (
        pulled_back(partial(jaxact.conv, padding=3999, groups=2)),
        [full(2, 6), ones(4000, 3, 2)],
        4000,
    ),
    "lrn": (
        lambda x: jaxact.lrn(x, 8000, alpha=2, beta=1, k=1e-6) * (1e-6 + VALUE**2),
        [full(4000)],
        1,
    ),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_does_not_drift(name):
    fn, operands, multiple = LONG_SUMS[name]
    for lowering in distinct_lowerings(fn, *operands):
        got = run(lowering, fn, *operands, jit=jax.jit)
        np.testing.assert_allclose(got, multiple * float(VALUE), rtol=1e-5, err_msg=lowering)


@pytest.mark.parametrize("lowering", CPU_LOWERINGS)
def test_a_depthwise_kernel_s_gradient_does_not_drift(lowering):
    """On a GPU, this is one convolution that cuDNN sums in its own order."""
    fn = pulled_back(partial(jaxact.conv, groups=2), 1)
    got = run(lowering, fn, ones(2**21 + 1, 2), ones(2, 1, 2), jit=jax.jit)
    np.testing.assert_allclose(got, 2**21 * float(VALUE), rtol=1e-5)


def test_a_kernel_s_gradient_over_many_rows_does_not_drift():
    """Without the kernels, this is one product that XLA sums in its own order."""
    got = run("native", pulled_back(jaxact.dense, 1), ones(2**22, 2), ones(2, 2))
    np.testing.assert_allclose(got, 2**22 * float(VALUE), rtol=1e-5)


def large(name, *shapes, **options):
    return Sample(OPERATORS[name], f"{name}-{shapes[0]}", shapes, options)


FEW = {"window": (9, 8), "stride": (2, 1), "dilation": (1, 2), "padding": (2, (1, 0))}


@pytest.mark.parametrize(
    "sample",
    [
        *(large(name, (8, 15, 1), **FEW) for name in ("max_pool_with_indices", "lp_pool")),
        large("max_pool", (2, 70, 1), window=(68,), stride=1, padding=1),
        large("avg_pool", (301, 1), window=(300,), stride=1, padding=1, count_include_pad=False),
        large("sum_pool", (18, 17, 1), window=(17, 17), stride=1, padding=(0, 1)),
        large("lp_pool", (67, 2), window=(66,), stride=1, p=3),
        large("conv", (68, 2), (67, 1, 2), groups=2, padding=1),
    ],
    ids=repr,
)
def test_few_large_windows(sample):
    def program(arrays, factors):
        tangents = jax.jvp(lambda *a: sample(*a)[0], arrays, arrays)[1]
        return with_gradients(sample)(arrays, factors), tangents

    args = sample.arrays(np.float32), cotangents(sample)
    # Each of these is homogeneous in each operand, so its tangent along them is a multiple of it.
    want = expected(sample), len(sample.shapes) * expected(sample)[0][0]
    for lowering in distinct_lowerings(program, *args):
        assert_close(run(lowering, program, *args), want, context=lowering)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_large_window_s_maximum_is_its_first_nan_or_its_first_entry(lowering):
    x = np.full((70, 3), -np.inf, np.float32)
    x[[5, 9], 1], x[[3, 5, 9], 2] = 1, [1, np.nan, np.nan]
    pool = partial(jaxact.max_pool_with_indices, window=(70,), stride=60, padding=[(70, 0)])
    np.testing.assert_array_equal(run(lowering, pool, x)[1], [[-1, -1, -1], [0, 5, 5]])


def entries_touched(jaxpr):
    """A bound on a program's work, in which slices and updates are fused."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        arrays = equation.invars[1:2] if name == "dynamic_update_slice" else equation.outvars
        own = 0 if name == "dynamic_slice" else sum(math.prod(x.aval.shape) for x in arrays)
        own *= math.prod(params.get("window_dimensions", ()))
        inner = sum(map(entries_touched, jaxprs_in_params(params)))
        total += inner * params.get("length", 1) if inner else own
    return total


@pytest.mark.parametrize(
    "fn, shapes, job",
    [
        *(
            (overlapping(pool, 257, 257), [(258, 258, 1)], 4 * 257**2)
            for pool in (jaxact.max_pool, jaxact.avg_pool, jaxact.lp_pool)
        ),
        (overlapping(jaxact.lp_pool, 2000, 3), [(2001, 5000, 1)], 2 * 5000 * 6000),
        (overlapping(jaxact.max_pool, 10**9, padding="SAME"), [(8, 4)], 32 * 15),
        (partial(jaxact.conv, groups=2), [(10_001, 2), (10_000, 1, 2)], 40_000),
        (partial(jaxact.conv_transpose, stride=5000), [(8, 1), (5000, 1, 1)], 40_000),
        (partial(jaxact.conv_transpose, stride=10**5, groups=2), [(1, 1, 2), (2, 2, 1, 2)], 8),
    ],
)
@pytest.mark.parametrize("lowering", ["cpu", "portable", "gpu"])
def test_the_work_grows_no_faster_than_the_job(fn, shapes, job, lowering):
    def step(*operands):
        y, pullback = jax.vjp(fn, *operands)
        return pullback(y), jax.jvp(fn, operands, operands)

    uses = uses_of(step, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    for lowered in choices(uses, lowering):
        assert entries_touched(lowered.trace()) < 100 * job, lowered.use.operator.name
