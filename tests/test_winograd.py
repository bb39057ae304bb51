"""3×3 convolutions in Winograd's form keep the guarantees of the direct form."""

from functools import partial

import jax
import numpy as np
import pytest
from harness import on_cpu, with_gradients

import jaxact

RNG = np.random.default_rng(0)
X, KERNEL, DY = (
    RNG.standard_normal(shape, np.float32)
    for shape in [(5, 13, 10, 80), (3, 3, 80, 72), (5, 13, 10, 72)]
)


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    with on_cpu(), jax.default_matmul_precision("default"):
        yield


def step(x, kernel, dy, **options):
    """The result and both gradients."""
    both = with_gradients(lambda x, kernel: [jaxact.conv(x, kernel, padding=1, **options)])
    return jax.tree.leaves(both([x, kernel], [dy]))


def forms(fn):
    return {record.form for record in jaxact.explain(fn, X, KERNEL, DY)}


def test_the_highest_precision_keeps_the_direct_form():
    assert forms(step) == {"winograd_kernel"}
    assert forms(partial(step, precision="highest")) == {"matrix_kernel"}
    with jax.default_matmul_precision("highest"):
        assert forms(step) == {"matrix_kernel"}


def test_the_error_is_near_the_direct_form_s():
    with jax.enable_x64(True):
        exact = jax.device_get(step(*(np.float64(a) for a in (X, KERNEL, DY))))
    fast, direct = step(X, KERNEL, DY), step(X, KERNEL, DY, precision="highest")
    for a, b, true in zip(fast, direct, exact, strict=True):
        assert np.linalg.norm(np.float64(a) - true) < 2 * np.linalg.norm(np.float64(b) - true)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("operand", range(3))
def test_an_infinity_or_nan_has_the_effects_that_it_has_in_the_direct_form(operand, value):
    arrays = [X.copy(), KERNEL.copy(), DY.copy()]
    for corner in (0, 0, 0, 3), (2, 1, 2, 70), (-1, -1, -1, -1):
        arrays[operand][corner] = value
    for fast, direct in zip(step(*arrays), step(*arrays, precision="highest"), strict=True):
        assert np.isfinite(direct).any()
        np.testing.assert_allclose(fast, direct, rtol=0, atol=1e-3)


def test_a_transform_that_overflows_leaves_a_finite_result():
    x = np.full_like(X, 3e38)
    y = jaxact.conv(x, np.full_like(KERNEL, 2.0**-20), padding=1)
    np.testing.assert_allclose(y[:, 1:-1, 1:-1], 3e38 * 2.0**-20 * 9 * 80, rtol=1e-5)


def test_an_example_s_results_do_not_depend_on_the_others():
    x, dy = X.copy(), DY.copy()
    x[1, 5, 5, 0], dy[3, 0, 0, 0] = np.inf, np.nan
    y, dx, _ = step(x, KERNEL, dy)
    for i in range(len(X)):
        alone = step(x[i : i + 1], KERNEL, dy[i : i + 1])
        np.testing.assert_array_equal(alone[0][0], y[i])
        np.testing.assert_array_equal(alone[1][0], dx[i])
