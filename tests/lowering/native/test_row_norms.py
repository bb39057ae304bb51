"""The kernels of layer and RMS normalisation, on rows of any length, size and offset."""

import jax
import numpy as np
import pytest
from harness import assert_close, choices, form_of, run, uses_of

import jaxact


def exact(x, scale, bias, dy, eps, centered):
    """The value and the gradients by x, the scale and the bias, in float64."""
    x, scale, bias, dy = (np.asarray(a, np.float64) for a in (x, scale, bias, dy))

    def mean(a):
        return a.mean(-1, keepdims=True)

    deviation = x - centered * mean(x)
    spread = np.sqrt(mean(deviation**2) + eps)
    z, g = deviation / spread, dy * scale
    dx = (g - centered * mean(g) - z * mean(g * z)) / spread
    return z * scale + centered * bias, dx, (dy * z).sum(0), centered * dy.sum(0)


def with_gradients(eps, centered):
    def norm(x, scale, bias):
        return (
            jaxact.layer_norm(x, scale, bias, eps=eps)
            if centered
            else jaxact.rms_norm(x, scale, eps=eps)
        )

    def program(x, scale, bias, dy):
        y, pullback = jax.vjp(norm, x, scale, bias)
        return y, *pullback(dy)

    return program


@pytest.mark.parametrize("centered", [True, False], ids=["layer_norm", "rms_norm"])
@pytest.mark.parametrize("length", [3, 4, 7, 8, 13, 16, 31, 32, 47, 64, 65, 129, 257, 768, 4099])
def test_rows_of_any_length_size_and_offset(length, centered):
    rng = np.random.default_rng(length)
    sizes = np.array([1, 1, 1, 2.0**100, 2.0**-100, 2.0**124])[:, None]
    x = (rng.normal(size=(6, length)) + np.c_[[0, 3, 1e5, 0, 1e3, 0]]) * sizes
    x[1, 0] = 1e4  # The kernel measures from the first entry.
    args = [np.float32(a) for a in (x, *rng.normal(size=(2, length)), rng.normal(size=x.shape))]
    program = with_gradients(0, centered)
    assert {form_of(one)[1] for one in choices(uses_of(program, *args), "native")} == {"row_kernel"}
    (y, dx, *dparameters), want = run("native", program, *args), exact(*args, 0, centered)
    for row in range(len(x)):
        assert_close(y[row], want[0][row], 2**-22)
    # The last row's gradient is subnormal.
    assert_close((dx * sizes)[:-1], (want[1] * sizes)[:-1], 2**-21)
    assert_close(dparameters, want[2:], 2**-21)


@pytest.mark.parametrize("centered", [True, False], ids=["layer_norm", "rms_norm"])
def test_the_parameters_gradients_do_not_drift_over_many_rows(centered):
    x, dy = (
        np.tile(np.float32([1, 2, 4, 8, 9]), (200_000, 1)),
        np.full((200_000, 5), 0.7, np.float32),
    )
    args = x, np.ones(5, "f"), np.zeros(5, "f"), dy
    assert_close(
        run("native", with_gradients(1e-5, centered), *args)[2:],
        exact(*args, 1e-5, centered)[2:],
        2**-21,
    )
