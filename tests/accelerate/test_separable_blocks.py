"""A depthwise convolution and the pointwise ones around it, which `accelerate` joins."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, quick_jit, uses_of
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxact
from jaxact import accelerate
from jaxact.lowering._native import machine

NARROW, WIDE = 20, 72


def conv(x, kernel, stride=1, padding="SAME"):
    numbers, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // kernel.shape[-2]
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, numbers, groups)


def operands(batch=4, height=11, width=9):
    rng = np.random.default_rng(0)
    shapes = {
        "up": (1, 1, NARROW, WIDE),
        "filters": (3, 3, 1, WIDE),
        "down": (1, 1, WIDE, NARROW),
        "scale": (WIDE,),
    }
    weights = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    return rng.standard_normal((batch, height, width, NARROW), np.float32), weights


def expanded(x, w):
    return jax.nn.relu6(conv(x, w["up"]) * w["scale"] + 1)


def middle(x, w, stride=1):
    return jax.nn.silu(conv(expanded(x, w), w["filters"], stride) + w["scale"])


def inverted_residual(x, w):
    return x + conv(middle(x, w), w["down"])


def squeezed_and_excited(x, w):
    y = middle(x, w)
    return x + conv(y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True)), w["down"])


def padded_as_in_keras(x, w):
    y = jnp.pad(expanded(x, w), [(0, 0), (0, 1), (0, 1), (0, 0)])
    return conv(conv(y, w["filters"], 2, "VALID"), w["down"])


def in_a_row(x, w):
    y = jnp.tile(x, 4)[..., :WIDE]
    for _ in range(2):
        y = jax.nn.relu(conv(conv(y, w["filters"]), w["down"] @ w["up"]))
    return y


def wide_array_is_needed(x, w):
    y = expanded(x, w)
    return conv(conv(y, w["filters"]), w["down"]), y


def middle_is_its_own_residual(x, w):
    y = middle(x, w)
    return conv(y, w["down"] @ w["up"]) + y


def gated_array_is_needed(x, w):
    y = expanded(x, w) * x.max((1, 2, 3), keepdims=True) ** w["scale"]
    return conv(y, w["down"]), y


# With the number of layers in each call.
BLOCKS = {
    inverted_residual: [3],
    partial(middle, stride=2): [2],
    squeezed_and_excited: [2, 2],
    padded_as_in_keras: [3],
    in_a_row: [2, 2],
    wide_array_is_needed: [1, 2],
    middle_is_its_own_residual: [2, 1],
    gated_array_is_needed: [1, 1],
}
JOINED = pytest.mark.parametrize("fn", [inverted_residual, squeezed_and_excited])


def layers_by_call(fn, *args):
    uses = (use for use in uses_of(fn, *args) if use.operator.name.endswith("conv"))
    return [len(use.params.get("links", [use])) for use in uses]


def assert_same(transform, fn, *args):
    assert_close(*(quick_jit(transform(f))(*args) for f in (accelerate(fn), fn)), 2e-5)


@pytest.mark.parametrize("fn", BLOCKS)
def test_which_layers_are_joined(fn):
    assert layers_by_call(accelerate(fn), *operands()) == BLOCKS[fn]
    assert_same(lambda f: f, fn, *operands())


@JOINED
@pytest.mark.parametrize("shape", [(1, 7, 7), (3, 60, 45), (1, 2, 700)])
def test_any_number_of_threads_gives_the_same_bits_as_one_image_at_a_time(fn, shape, monkeypatch):
    (x, w), real = operands(*shape), machine.current()
    first = jax.jit(accelerate(fn))(x[:1], w)
    assert_close(first, fn(x[:1], w), 2e-5)
    for cores in 1, 7:
        monkeypatch.setattr(machine, "current", lambda cores=cores: real._replace(cores=cores))
        jax.clear_caches()
        np.testing.assert_array_equal(jax.jit(accelerate(fn))(x, w)[:1], first)


@JOINED
def test_derivatives(fn):
    def with_derivatives(f):
        def run(*args):
            return jax.jvp(f, args, args), jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1))(*args)

        return run

    assert_close(*(quick_jit(with_derivatives(f))(*operands()) for f in (accelerate(fn), fn)), 2e-4)


def test_a_linear_block_is_transposed():
    x, w = operands()

    def fn(x):
        y = conv(conv(x, w["up"]), w["filters"])
        return conv(y, w["down"]), conv(conv(x, w["up"]), w["filters"]).sum((1, 2))

    assert layers_by_call(accelerate(fn), x) == [3, 2]
    assert_same(lambda f: lambda x: jax.linear_transpose(f, x)(fn(x)), fn, x)


@JOINED
def test_a_gradient_inside_keeps_the_layers_apart(fn):
    step = jax.grad(lambda w, x: fn(x, w).sum())
    assert set(layers_by_call(accelerate(step), *operands()[::-1])) == {1}


@JOINED
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_under_vmap(fn, in_axes):
    stacked = jax.tree.map(lambda a: np.stack([a, -a]), operands())
    args = [
        own if axis is None else many
        for own, many, axis in zip(operands(), stacked, in_axes, strict=True)
    ]
    assert_same(partial(jax.vmap, in_axes=in_axes), fn, *args)


@JOINED
def test_stablehlo_stands_in_for_the_kernel(fn):
    x, w = operands()
    fast = jax.jit(accelerate(fn))
    assert {record.form for record in jaxact.explain(fast, x, w) if "conv" in record.operator} == {
        "separable_kernel"
    }
    assert_close(jax.export.export(fast)(x, w).call(x, w), fn(x, w), 2e-5)
    mesh = jax.make_mesh((2,), ("images",), (jax.sharding.AxisType.Auto,))
    assert_close(fast(jax.device_put(x, NamedSharding(mesh, P("images"))), w), fn(x, w), 2e-5)


@JOINED
def test_a_nan_reaches_only_what_depends_on_it(fn):
    x, w = operands()
    x[1, 4, 3, 5] = np.nan
    with jaxact.implementation("portable"):
        expected = jax.jit(accelerate(fn))(x, w)
    assert np.isfinite(expected[0]).all()
    assert_close(jax.jit(accelerate(lambda *a: fn(*a)))(x, w), expected, 2e-5)


@JOINED
def test_the_wide_arrays_take_no_memory(fn):
    x, w = operands(16, 64, 64)
    temporaries = jax.jit(accelerate(fn)).lower(x, w).compile().memory_analysis().temp_size_in_bytes
    kept = fn is squeezed_and_excited
    assert temporaries < (kept + 0.5) * x.nbytes * WIDE / NARROW
