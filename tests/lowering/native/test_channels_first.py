"""Channels-first convolutions, which the kernels take as they come."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close

import jaxact


def large_transpositions(fn, *args):
    """Those of the compiled program, by XLA or by the kernel."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    found = re.findall(r"= f32\[([\d,]+)\]\S* (?:transpose\(|copy\(|.*\"jaxact_transpose\")", text)
    return [shape for shape in found if np.prod([*map(int, shape.split(","))]) > 1000]


@pytest.mark.parametrize(
    "window, stride, groups", [(3, 1, 1), (1, 1, 1), (5, 1, 2), (3, (2, 1), 1)]
)
def test_nothing_is_transposed_in_either_pass(window, stride, groups):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 70, 19, 22), np.float32)
    kernel = rng.standard_normal((90, 70 // groups, window, window), np.float32) / 30
    options = {"stride": stride, "padding": "SAME", "groups": groups}

    def first(x, kernel):
        return jaxact.conv(x, kernel, layout="channels_first", **options)

    def last(x, kernel):
        y = jaxact.conv(jnp.moveaxis(x, 1, -1), kernel.transpose(2, 3, 1, 0), **options)
        return jnp.moveaxis(y, -1, 1)

    def both_passes(fn):
        gradients = jax.grad(lambda *a: jnp.sin(fn(*a)).sum(), (0, 1))
        # XLA copies a program's result if it has chosen another place for its unit axes.
        return lambda *a: [gradient.ravel() for gradient in gradients(*a)]

    assert not large_transpositions(both_passes(first), x, kernel)
    assert large_transpositions(both_passes(last), x, kernel)
    assert_close(*(jax.jit(both_passes(fn))(x, kernel) for fn in (first, last)), 2e-5)


@pytest.mark.parametrize("pool", [eqx.nn.MaxPool2d(3, 2, 1), eqx.nn.AvgPool2d(2, 2)])
def test_equinox_s_pools_lose_their_transpositions(pool):
    x = np.random.default_rng(0).standard_normal((2, 16, 40, 40), np.float32)
    fn = jax.vmap(pool)
    assert not large_transpositions(jaxact.accelerate(fn), x)
    assert_close(jax.jit(jaxact.accelerate(fn))(x), fn(x), 1e-6)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_winograd_s_form_mends_what_is_not_finite(bad):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 70, 12, 13), np.float32)
    kernel = rng.standard_normal((66, 70, 3, 3), np.float32)
    x[1, 68, 5, 11] = bad

    def both_passes(x, kernel):
        y, pullback = jax.vjp(
            lambda *a: jaxact.conv(*a, padding=1, layout="channels_first"), x, kernel
        )
        return y, pullback(x[:, 4:])

    assert jaxact.explain(both_passes, x, kernel)[0].form == "winograd_kernel"
    with jaxact.implementation("portable"):
        expected = both_passes(x, kernel)
    assert_close(both_passes(x, kernel), expected, 2e-5)
