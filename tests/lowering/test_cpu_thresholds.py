"""Which form a call gets on the CPU, by its work; and that kernels take data as it comes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import on_cpu

import jaxact
from jaxact.lowering._native import machine

FIRST = {"layout": "channels_first"}


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    with on_cpu(), jax.default_matmul_precision("default"):
        yield


def arrays(shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def forms(fn, *shapes):
    return [record.form for record in jaxact.explain(fn, *arrays(shapes))]


def compiled_step(fn, *shapes):
    def step(*operands):
        y, pullback = jax.vjp(fn, *operands)
        return y, pullback(y)

    return jax.jit(step).lower(*arrays(shapes)).compile()


@pytest.mark.parametrize(
    "fn, tiny, large",
    [
        (jaxact.softmax, [(8,)], [(64, 8)]),
        (jaxact.layer_norm, [(16,)], [(64, 16)]),
        (partial(jaxact.max_pool, window=(2, 2)), [(1, 8, 8, 2)], [(4, 8, 8, 16)]),
        (partial(jaxact.avg_pool, window=(2, 2)), [(1, 8, 8, 2)], [(4, 8, 8, 16)]),
        (jaxact.dense, [(32, 4), (4, 4)], [(1600, 40), (40, 40)]),
    ],
)
def test_a_tiny_call_gets_no_kernel(fn, tiny, large):
    assert not any(form.endswith("_kernel") for form in forms(fn, *tiny))
    assert all(form.endswith("_kernel") for form in forms(fn, *large))


@pytest.mark.parametrize("fn", [jaxact.relu, jaxact.leaky_relu, jaxact.hard_swish])
def test_a_short_formula_is_left_to_xla_unless_its_threads_would_split_a_row_unevenly(
    fn, monkeypatch
):
    monkeypatch.setattr(machine, "cores", lambda: 4)
    has_kernels = forms(jaxact.mish, (2**20,)) == ["elementwise_kernel"]
    for shape in (2**20,), (2, 2**20 + 2), (8, 2**20 + 1), (2**10 + 1,):
        assert forms(fn, shape) != ["elementwise_kernel"]
    for shape in (2**20 + 2,), (2, 2**20 + 1):
        assert (forms(fn, shape) == ["elementwise_kernel"]) == has_kernels


@pytest.mark.parametrize("inputs, outputs", [(300, 20), (256, 63), (40, 3)])
def test_the_kernel_gradient_of_a_thin_layer(inputs, outputs):
    rng = np.random.default_rng(0)
    x, dy = (rng.integers(-3, 4, (70, n)).astype(np.float32) for n in (inputs, outputs))
    _, pullback = jax.vjp(partial(jaxact.dense, x), jnp.zeros((inputs, outputs)))
    np.testing.assert_array_equal(pullback(dy)[0], x.T @ dy)


@pytest.mark.parametrize(
    "kernel, options",
    [
        ((3, 3, 64, 64), {}),
        ((3, 3, 2, 2), {}),
        ((1, 1, 24, 8), {}),
        ((5, 5, 1, 3), {"groups": 3}),
    ],
)
@pytest.mark.parametrize("side", [5, 24])
def test_a_convolution_s_form_does_not_depend_on_the_batch(side, kernel, options):
    channels = kernel[2] * options.get("groups", 1)
    fn = partial(jaxact.conv, **options)
    assert len({tuple(forms(fn, (n, side, side, channels), kernel)) for n in (1, 7, 4096)}) == 1


@pytest.mark.parametrize(
    "fn, shapes",
    [
        (partial(jaxact.conv, groups=24, **FIRST), [(24, 1, 3, 3)]),
        (partial(jaxact.max_pool, window=(3, 3), **FIRST), []),
        (partial(jaxact.avg_pool, window=(2, 2), **FIRST), []),
        (lambda *a: jaxact.batch_norm(*a, axis=1)[0], [(24,), (24,)]),
        (partial(jaxact.group_norm, groups=3, **FIRST), []),
        (partial(jaxact.softmax, axis=1), []),
    ],
)
def test_channels_first_data_is_not_transposed(fn, shapes):
    text = compiled_step(fn, (2, 24, 40, 50), *shapes).as_text()
    assert "jaxact_" in text and '"jaxact_transpose"' not in text
    moved = re.findall(r"f32\[([\d,]+)\]\S* (?:transpose|copy)\(", text)
    assert all(np.prod(list(map(int, shape.split(",")))) < 1000 for shape in moved)


@pytest.mark.parametrize(
    "fn, shapes",
    [
        (jaxact.dense, [(512, 64), (64, 64)]),
        (jaxact.conv, [(2, 20, 20, 1), (3, 3, 1, 1)]),
        (jaxact.layer_norm, [(64, 32), (32,)]),
    ],
)
def test_a_vmap_over_weights_is_one_call(fn, shapes):
    def kernel_calls(fn, shapes):
        text = compiled_step(fn, *shapes).as_text()
        assert " while(" not in text
        return re.findall(r'custom_call_target="(jaxact_\w+)"', text)

    mapped = kernel_calls(jax.vmap(jax.vmap(fn)), [(3, 5, *shape) for shape in shapes])
    assert sorted(mapped) == sorted(kernel_calls(fn, shapes)) != []


@pytest.mark.parametrize("multiplies, form", [(True, "bfloat16_kernel"), (False, "matrix_kernel")])
def test_bfloat16_is_widened_first_unless_the_cpu_multiplies_it(multiplies, form, monkeypatch):
    mock = machine.current()._replace(multiplies_bfloat16=multiplies)
    monkeypatch.setattr(machine, "current", lambda: mock)
    x, kernel = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(96, 96), (1, 96, 96)])
    assert [record.form for record in jaxact.explain(jaxact.conv, x, kernel)] == [form]


def test_bfloat16_products_are_summed_in_float32():
    x, kernel = jnp.ones((64, 4096), jnp.bfloat16), jnp.full((4096, 32), 3, jnp.bfloat16)
    np.testing.assert_array_equal(jaxact.dense(x, kernel).astype(np.float32), 3 * 4096)
