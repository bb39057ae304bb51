"""Times each family that `accelerate` can swap on a GPU, beside the unchanged program.

The families that a GPU keeps in JAX come first, since these timings decide whether it should.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxact

QUEUED, TURNS = 10, 5


class Row(NamedTuple):
    name: str
    family: str
    fn: Callable[..., Array]
    shapes: list[tuple[int, ...]]


def class_loss(logits: Array) -> Array:
    labels = jnp.arange(len(logits))[:, None] % logits.shape[-1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits.astype(np.float32)), labels, -1)


def pool(combine: Callable[..., Array], start: float, size: int, x: Array) -> Array:
    return lax.reduce_window(x, start, combine, (1, size, size, 1), (1, 2, 2, 1), "VALID")


def depthwise(x: Array, kernel: Array) -> Array:
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, x.shape[-1])


def rows(batch: int) -> list[Row]:
    causal = partial(jax.nn.dot_product_attention, is_causal=True)
    images, tokens = (4 * batch, 112, 112, 64), (4 * batch, 1024, 768)
    return [
        Row("causal attention", "attention", causal, [(batch, 1024, 12, 64)] * 3),
        Row("attention", "attention", jax.nn.dot_product_attention, [(batch, 576, 8, 128)] * 3),
        Row("cross-entropy", "loss", class_loss, [(128 * batch, 50257)]),
        Row("average pool 3×3", "pool", lambda x: pool(lax.add, 0.0, 3, x) / 9, [images]),
        Row("softmax", "softmax", jax.nn.softmax, [tokens]),
        Row("layer norm", "norm", jax.nn.standardize, [tokens]),
        Row("batch norm", "norm", partial(jax.nn.standardize, axis=(0, 1, 2)), [images]),
        Row("max pool 2×2", "pool", partial(pool, lax.max, -np.inf, 2), [images]),
        Row("gelu", "activation", jax.nn.gelu, [tokens]),
        Row("silu", "activation", jax.nn.silu, [tokens]),
        Row("depthwise 3×3", "conv", depthwise, [images, (3, 3, 1, 64)]),
    ]


def with_gradients(fn: Callable[..., Array], dy: Array, *operands: Array) -> list[Array]:
    y, pullback = jax.vjp(fn, *operands)
    return [y, *pullback(dy)]


def best_times(programs: list[Callable[..., Any]], arrays: list[Array]) -> list[float]:
    """Seconds a call. Calls are queued back to back, and the programs take turns."""
    times = np.empty((TURNS, len(programs)))
    for turn, index in np.ndindex(times.shape):
        start = time.perf_counter()
        for _ in range(QUEUED):
            results = programs[index](*arrays)
        jax.block_until_ready(results)
        times[turn, index] = (time.perf_counter() - start) / QUEUED
    return list(times.min(0))


def measure(row: Row, dtype: str, gradients: bool) -> str:
    """Stock JAX's microseconds, and the swap's speed over that. Both must give the same."""
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in row.shapes]
    functions = [row.fn, jaxact.accelerate(row.fn, only=row.family)]
    if gradients:
        shapes.insert(0, jax.eval_shape(row.fn, *shapes))
        functions = [partial(with_gradients, fn) for fn in functions]
    arrays = [jax.random.normal(jax.random.key(i), x.shape, x.dtype) for i, x in enumerate(shapes)]
    programs = list(map(jax.jit, functions))
    results = (jax.tree.leaves(program(*arrays)) for program in programs)
    for want, got in zip(*results, strict=True):
        want, got = (x.astype(np.float32).ravel() for x in (want, got))
        # Ties in a maximum may go either way, so the comparison is of norms.
        if not jnp.linalg.norm(got - want) <= 0.1 * jnp.linalg.norm(want):
            raise AssertionError(f"{row.name} in {dtype}: jaxact and JAX disagree")
    stock, swapped = best_times(programs, arrays)
    return f"{stock * 1e6:.0f} | {stock / swapped:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16, help="1 suits a trial on a CPU")
    batch = parser.parse_args().batch
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| row | type | stock JAX, µs | speed over it | with gradients, µs | speed over it |")
    print("|---|---|---|---|---|---|")
    for dtype in ("bfloat16", "float32"):
        for row in rows(batch):
            cells = (measure(row, dtype, gradients) for gradients in (False, True))
            print(f"| {row.name} | {dtype} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
