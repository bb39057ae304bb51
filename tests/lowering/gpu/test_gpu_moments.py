"""The GPU's normalisations on samples that are large enough for windows, merges and chains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, run
from references import normalization

import jaxact


def _noise(shape):
    return np.random.default_rng(0).standard_normal(shape)


def _with_outlier_first(shape):
    x = _noise(shape)
    x[(0,) * (len(shape) - 1)] = x[..., 0] = 1e4
    return x


DATA = {
    "plain": _noise,
    "large mean": lambda shape: _noise(shape) + 1e5,
    "huge": lambda shape: np.tanh(_noise(shape)) * 3e38,
    "between the scales": lambda shape: _noise(shape) * 2.0**58,
    "tiny": lambda shape: _noise(shape) * 2.0**-100,
    "outlier first": _with_outlier_first,
    "sorted": lambda shape: np.sort(_noise(shape), axis=None).reshape(shape),
}
every_kind = pytest.mark.parametrize("kind", DATA)
both_types = pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])


def _standardized(x, axes, centered=True):
    x = np.float64(x)
    x = x - x.mean(axes, keepdims=True) if centered else x
    spread = np.sqrt(np.mean(x * x, axes, keepdims=True))
    return x / np.where(spread == 0, 1, spread)


def batch_and_group_norms(x):
    last, first = (jaxact.batch_norm(x, axis=axis, eps=0)[0] for axis in (-1, 1))
    return last, first, jaxact.group_norm(x, 2, eps=0)


@every_kind
@both_types
def test_batch_and_group_norm(kind, dtype):
    x = DATA[kind]((5, 37, 41, 6)).astype(dtype)
    groups = _standardized(x.reshape(5, -1, 2, 3), (1, 3)).reshape(x.shape)
    want = _standardized(x, (0, 1, 2)), _standardized(x, (0, 2, 3)), groups
    assert_close(run("gpu", batch_and_group_norms, x, jit=jax.jit), want)


def row_norms(x):
    def norms(x):
        return jaxact.layer_norm(x, eps=0), jaxact.rms_norm(x, eps=0)

    return norms(x), jax.vjp(norms, x)[0]


@every_kind
@both_types
def test_layer_and_rms_norm(kind, dtype):
    x = DATA[kind]((3, 1021)).astype(dtype)
    want = _standardized(x, -1), _standardized(x, -1, centered=False)
    assert_close(run("gpu", row_norms, x, jit=jax.jit), (want, want))


@pytest.mark.many_cases
@both_types
@pytest.mark.parametrize("eps", [0, 1e-5])
def test_a_constant_gives_exactly_0(eps, dtype):
    def program(x):
        y, stats = jaxact.batch_norm(x, eps=eps)
        return y, stats.var, stats.mean - x[0], jaxact.layer_norm(x, eps=eps)

    for value in 123456.7, -3e38, 1e-30:
        for result in run("gpu", program, np.full((301, 77), value, dtype), jit=jax.jit):
            np.testing.assert_array_equal(np.float32(result), 0)


@pytest.mark.parametrize("size", [1e-25, 1e-3, 1e9, 1e13])
def test_eps_counts_at_any_size_of_the_row(size):
    x = np.float32(_noise((2, 50)) * size)
    got = run("gpu", lambda x: jaxact.layer_norm(x, eps=1e-5), x, jit=jax.jit)
    want = normalization.layer_norm(np.float64(x), eps=1e-5)
    assert_close(got / np.float32(abs(want).max()), want / abs(want).max())


@pytest.mark.parametrize("place", range(3))
def test_an_infinite_entry_gives_nan_statistics(place):
    x = np.float32(np.where(np.arange(3) == place, -np.inf, 1))[:, None]
    assert np.isnan(run("gpu", lambda x: jaxact.batch_norm(x)[1][:2], x)).all()


def test_masked_statistics_skip_whole_windows():
    x, where = np.float32(_noise((600, 3)) + 1e4), np.zeros((600, 3), bool)
    where[250:300, 0] = where[599, 1] = True
    hidden = np.where(where, x, np.nan)
    stats = run("gpu", lambda x: jaxact.batch_norm(x, where=where)[1], hidden, jit=jax.jit)
    kept = np.float64(x[250:300, 0])
    want = [kept.mean(), x[599, 1], 0], [kept.var(), 0, 0], [50, 1, 0]
    np.testing.assert_allclose(stats, want, rtol=1e-6)
