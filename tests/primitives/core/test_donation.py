"""Operators on donated buffers: in place where they can be, and right where they cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    expected,
    quick_jit,
)
from operators import OPERATORS

import jaxact

ACTIVATIONS = [op.samples[-1] for op in OPERATORS.values() if op.elementwise]


@pytest.mark.parametrize("sample", ACTIVATIONS, ids=repr)
def test_an_activation_runs_in_place_on_a_donated_buffer(sample):
    x = jnp.array(np.tile(sample.arrays(np.float32)[0], 2**14))  # Enough for any kernel.
    address = x.unsafe_buffer_pointer()
    program = quick_jit(sample, donate_argnums=0).lower(x).compile()
    (y,) = program(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    assert " copy(" not in program.as_text()
    assert_close(y, np.tile(expected(sample)[0][0], 2**14))


@pytest.mark.parametrize(
    "shape, dtype",
    [((1024, 1024), np.float32), ((999, 1, 333), np.float32), ((1, 2**17 + 1), jnp.bfloat16)],
)
def test_a_kernel_copies_its_operand_neither_with_a_donation_nor_without(shape, dtype):
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    plain, donating = (quick_jit(jaxact.gelu, donate_argnums=i).lower(x).compile() for i in ((), 0))
    np.testing.assert_array_equal(donating(jnp.array(x)), plain(x))
    assert donating.memory_analysis().temp_size_in_bytes == 0
    beside = quick_jit(lambda y, x: y + jaxact.gelu(x), donate_argnums=0).lower(x, x).compile()
    assert " copy(" not in plain.as_text() + beside.as_text()


def test_a_donated_buffer_that_is_read_again_outlives_the_kernel():
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    y = quick_jit(lambda x: x - jaxact.gelu(x), donate_argnums=0)(jnp.array(x))
    assert_close(y, x - jax.nn.gelu(x))


@pytest.mark.parametrize("name", ["softmax", "lrn", "layer_norm", "batch_norm"])
def test_a_donated_buffer_is_not_overwritten_while_it_is_read(name):
    sample = OPERATORS[name].samples[0]
    x, *weights = map(jnp.array, sample.arrays(np.float32))
    assert_close(quick_jit(sample, donate_argnums=0)(x, *weights), expected(sample)[0])
    assert x.is_deleted()
