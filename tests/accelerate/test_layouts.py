"""A chain of channels-first layers runs channels-last inside, and a lone one as it comes."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import on_cpu, uses_of
from jax import lax
from plain_jax import assert_same_with_gradients, normal

from jaxact import accelerate

WIDTH = 16
KERNELS = [normal(WIDTH, WIDTH, 3, 3) / (10 + i) for i in range(5)]
X = normal(2, WIDTH, 10, 12)


@pytest.fixture(autouse=True)
def cpu():
    with on_cpu():
        yield


def layer(x, kernel, residual=0, **options):
    return jnp.tanh(lax.conv_general_dilated(x, kernel, (1, 1), [(1, 1)] * 2, **options) + residual)


def chain(x, kernels):
    for kernel in kernels:
        x = layer(x, kernel)
    return x


def with_all_kinds(x, kernels):
    """A residual, both pools, a depthwise layer and a transposed one."""
    x = layer(x, kernels[0])
    x = layer(layer(x, kernels[1]), kernels[2], x)
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME")
    x = layer(x, kernels[3][:, :1], feature_group_count=WIDTH)
    x = layer(layer(x, kernels[3], lhs_dilation=(2, 2)), kernels[4])
    return lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 3), (1, 1, 3, 3), "VALID") / 9


def in_equinox(x, kernels):
    def one_image(x):
        for kernel in kernels:
            conv = eqx.nn.Conv2d(WIDTH, WIDTH, 3, padding=1, key=jax.random.key(0))
            x = jnp.tanh(eqx.tree_at(lambda conv: conv.weight, conv, kernel)(x))
        return eqx.nn.MaxPool2d(2, 2)(x)

    return jax.vmap(one_image)(x)


def channels_first(fn, *args):
    uses = uses_of(accelerate(fn), *args)
    return {use.params["layer"].channels_first for use in uses if "layer" in use.params}


@pytest.mark.parametrize("fn", [chain, with_all_kinds, in_equinox])
def test_a_chain_gives_the_same_in_its_other_layout(fn):
    assert channels_first(fn, X, KERNELS) == {False}
    assert_same_with_gradients(lambda x, *kernels: fn(x, kernels), X, *KERNELS, tolerance=1e-4)


@pytest.mark.parametrize("fn", [chain, with_all_kinds, in_equinox])
def test_only_its_ends_are_transposed(fn):
    text = jax.jit(accelerate(fn)).lower(X, KERNELS).compile().as_text()
    assert len(re.findall(r"= f32\[2,\S+ transpose\(", text)) <= 2


def test_layers_keep_their_layout_where_whole_arrays_would_be_transposed():
    def with_sines_between(x, kernels):
        for kernel in kernels:
            x = jnp.sin(layer(x, kernel))
        return x

    def all_results(x, kernels):
        return [x := layer(x, kernel) for kernel in kernels]

    assert channels_first(chain, X, KERNELS[:2]) == {True}
    assert channels_first(with_sines_between, X, KERNELS) == {True}
    assert channels_first(all_results, X, KERNELS) == {True}
    assert channels_first(chain, X[:, :4], [kernel[:4, :4] for kernel in KERNELS]) == {True}
