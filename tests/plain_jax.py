"""Compares `accelerate(fn)` with `fn` itself."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from harness import assert_close, quick_jit

import jaxact
from jaxact import accelerate

RNG = np.random.default_rng(0)


def reseed():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def struct(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def operators(fn, *args):
    return {record.operator for record in jaxact.explain(accelerate(fn), *args)}


def gradient(fn, argnums=0):
    return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), argnums)


def assert_same(fn, *args, outside=lambda fn: fn, tolerance=2e-5):
    """Compares `outside(accelerate(fn))` with `outside(fn)`."""
    got, want = (quick_jit(outside(f))(*args) for f in (accelerate(fn), fn))
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, tolerance)
    return got


def assert_same_with_gradients(fn, *args, tolerance=2e-5):
    """The gradients are taken both outside `accelerate` and inside it."""
    floats = tuple(i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating))
    assert_same(fn, *args, tolerance=tolerance)
    assert_same(fn, *args, outside=partial(gradient, argnums=floats), tolerance=tolerance)
    assert_same(gradient(fn, floats), *args, tolerance=tolerance)
