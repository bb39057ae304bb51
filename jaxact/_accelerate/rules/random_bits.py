"""JAX's random bits and new keys, bit for bit, in one pass. Dropout is mostly made of these.

On a CPU, JAX lowers the Threefry cipher as a loop of five steps, each of which reads and writes
several arrays. Unrolled, it is one fused loop with no temporaries.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact import _compat
from jaxact._accelerate.graph import Graph, Way
from jaxact._accelerate.matches import Read, Swap, is_static_and_whole
from jaxact.primitives._core.avals import vary_together
from jaxact.shapes._core.sizes import Shape

_CIPHER = "threefry2x32"
# Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def random_bits(way: Way, graph: Graph) -> Swap | None:
    (equation,) = way
    name, params = equation.primitive.name, equation.params
    keys: Any = equation.invars[0].aval
    if (
        not _compat.counts_each_random_entry(equation)
        or keys.dtype != jax.random.key_dtype(_CIPHER)
        or not is_static_and_whole(*equation.invars, *equation.outvars)
        or math.prod(params.get("shape", ())) >= 2**32
        or (params.get("bit_width") == 64 and not jax.enable_x64.value)
    ):
        return None

    def run(read: Read) -> list[Array]:
        words = jax.random.key_data(read(equation.invars[0]))
        if name == "random_bits":
            return [_bits(words, params["shape"], params["bit_width"])]
        if name == "random_split":
            new = _split(words, params["shape"])
        else:
            new = _fold_in(words, read(equation.invars[1]))
        return [jax.random.wrap_key_data(new, impl=_CIPHER)]

    return Swap(equation.invars, equation.outvars, run)


# `words` are the data of some keys, with a last axis of 2.


@partial(jax.jit, static_argnums=(1, 2))
def _bits(words: Array, shape: Shape, width: int) -> Array:
    first, second = _encrypted(*_with_counters(words, shape))
    if width == 64:
        return _fenced(first.astype(np.uint64) << 32 | second.astype(np.uint64))
    return _fenced(first ^ second).astype(f"uint{width}")


@partial(jax.jit, static_argnums=1)
def _split(words: Array, shape: Shape) -> Array:
    return _fold_in(*_with_counters(words, shape))


@jax.jit
def _fold_in(words: Array, counters: Array) -> Array:
    """Each word of a new key has a lane of its own, since a concatenation would not fuse."""
    first, second = _encrypted(words[..., None, :], jnp.repeat(counters[..., None], 2, -1))
    return _fenced(jnp.where(lax.broadcasted_iota(int, first.shape, first.ndim - 1), second, first))


def _with_counters(words: Array, shape: Shape) -> tuple[Array, Array]:
    """The keys with axes for that shape, and the index of each entry in it."""
    counters = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        counters = counters * np.uint32(size) + lax.broadcasted_iota(np.uint32, shape, axis)
    return jnp.expand_dims(words, range(-1 - len(shape), -1)), counters


def _encrypted(words: Array, counters: Array) -> tuple[Array, Array]:
    """The block `(0, counter)`."""
    shape = jnp.broadcast_shapes(words.shape[:-1], counters.shape)
    first, second, counters = (
        jnp.broadcast_to(x, shape) for x in vary_together(words[..., 0], words[..., 1], counters)
    )
    schedule = first, second, first ^ second ^ _PARITY
    a, b = first, second + counters
    for step in range(1, 6):
        for bits in _ROTATIONS[1 - step % 2]:
            a += b
            b = a ^ (b << bits | b >> (32 - bits))
        a += schedule[step % 3]
        b += schedule[(step + 1) % 3] + np.uint32(step)
    return a, b


def _fenced(x: Array) -> Array:
    """XLA would compute it anew for each reader, but not past a division. LLVM removes this one."""
    return lax.div(x, (x | 1) & 1)
