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


PIXEL_CNN = np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]])[..., None, None]
ONE_TAP, ONE_FILTER = np.ones((2, *KERNEL.shape), np.float32)
ONE_TAP[1, 2, 70, 3] = ONE_FILTER[:, :, 70, 3] = 0


def both_ways(transposed, x, kernel):
    """The convolution, or the data gradient that equals it."""
    if not transposed:
        return np.asarray(jaxact.conv(x, kernel, padding=1))
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    y = np.zeros((*x.shape[:-1], kernel.shape[-1]), np.float32)
    return np.asarray(jax.vjp(lambda y: jaxact.conv(y, flipped, padding=1), y)[1](x)[0])


# With one image the kernel is transformed on the way, and with five beforehand.
each_path = pytest.mark.parametrize("transposed, batch", [(0, 1), (0, 5), (1, 1), (1, 5)])


@each_path
@pytest.mark.parametrize(
    "mask, hidden, outputs",
    [
        (PIXEL_CNN, np.s_[:, 6:, 5:], np.s_[:, 6, :6]),
        (PIXEL_CNN[::-1, ::-1], np.s_[:, :6], np.s_[:, 6:]),
        (ONE_TAP, np.s_[:, 5, 5, 70], np.s_[:, 5, 4, 3]),
        (ONE_FILTER, np.s_[..., 70], np.s_[..., 3]),
    ],
)
def test_an_input_that_meets_only_zero_weights_has_no_effect(
    mask, hidden, outputs, transposed, batch
):
    x, kernel = X[:batch].copy(), KERNEL * mask
    before = both_ways(transposed, x, kernel)
    np.testing.assert_allclose(
        before, jaxact.conv(x, kernel, padding=1, precision="highest"), rtol=0, atol=2e-4
    )
    x[hidden] = 1e6
    np.testing.assert_array_equal(both_ways(transposed, x, kernel)[outputs], before[outputs])


@each_path
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("channels", [np.s_[:], np.s_[70]], ids=["all", "one"])
def test_operands_of_one_sign_give_that_sign(channels, sign, transposed, batch):
    rng, kernel = np.random.default_rng(0), KERNEL.copy()
    x = (X[:batch] * (rng.random(X[:batch].shape) < 0.002)) ** 2
    kernel[..., channels] = sign * kernel[..., channels] ** 16
    assert np.all(sign * both_ways(transposed, x, kernel)[..., channels] >= 0)


def test_dead_channels_keep_winograd_s_form():
    kernel = KERNEL.copy()
    kernel[:, :, :, 5] = 0
    alive = np.arange(KERNEL.shape[-1]) != 5
    pruned, whole = (both_ways(False, X, k) for k in (kernel, KERNEL))
    np.testing.assert_array_equal(pruned[..., alive], whole[..., alive])


def test_masked_weights_give_an_example_the_same_result_in_any_batch():
    y = both_ways(False, X, KERNEL * PIXEL_CNN)
    np.testing.assert_array_equal(both_ways(False, X[3:4], KERNEL * PIXEL_CNN), y[3:4])
