"""Times matrix products: few rows against the machine's limit, and gradients against PyTorch.

Shapes are drawn from `--seed`. The kernels were tuned on seed 0.
"""

import argparse
import ctypes
import itertools
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from timing import best_times

import jaxact

CORES = len(os.sched_getaffinity(0))
# Several times the shared cache of a desktop CPU.
WEIGHT_BYTES = 160 * 2**20
ROWS = (1, 2, 4, 8, 16, 32, 64, 128)


class Format(NamedTuple):
    dtype: Any
    block: int | None = None  # The inputs that share a scale, 0 for all, or None without scales.
    has_zero_point: bool = False


FORMATS = {
    "float32": Format(np.float32),
    "bfloat16": Format(jnp.bfloat16),
    "float16": Format(np.float16),
    "float8": Format(jnp.float8_e4m3fn, 0),
    "int8": Format(np.int8, 0),
    "uint8/128": Format(np.uint8, 128, has_zero_point=True),
    "int4/32": Format(jnp.int4, 32),
}


class Limits:
    """Contenders that run limits.cc on all cores."""

    PRODUCTS = 2**30

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("limits.cc"), f"{folder}/limits.so"
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
            subprocess.run(["c++", *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        self._pool = ThreadPoolExecutor(CORES)
        self._data = jnp.ones(WEIGHT_BYTES // 4)

    def _read(self, ahead: int) -> None:
        share, start = WEIGHT_BYTES // CORES // 256 * 256, self._data.unsafe_buffer_pointer()

        def run(core: int) -> None:
            self._library.read_memory(*map(ctypes.c_size_t, (start + core * share, share, ahead)))

        list(self._pool.map(run, range(CORES)))

    def _multiply(self) -> None:
        arguments = ctypes.c_size_t(self.PRODUCTS // CORES), ctypes.c_float(0.5)
        list(self._pool.map(lambda _: self._library.multiply_add(*arguments), range(CORES)))

    def contenders(self) -> dict[str, Callable[[], None]]:
        reads = {f"read {ahead}": partial(self._read, ahead) for ahead in (0, 8192)}
        return {**reads, "multiply": self._multiply}

    def seconds(self, times: dict[str, float], size: int, products: int) -> float:
        """The longer of reading so many bytes and doing so many multiply-adds."""
        read = min(seconds for name, seconds in times.items() if name.startswith("read"))
        return max(read * size / WEIGHT_BYTES, times["multiply"] * products / self.PRODUCTS)


def layer(rng: np.random.Generator, kind: Format, inputs: int, outputs: int, layout: str) -> Any:
    """Weights that keep the size of x, with any scale and zero point, laid out as stored."""
    kernel = rng.integers(0, 15, (inputs, outputs), np.int8) - (0 if kind.has_zero_point else 7)
    size = 1 / (4.3 * inputs**0.5)
    if kind.block is None:
        arrays = [(kernel * np.float32(size)).astype(kind.dtype)]
    else:
        scale = np.full((inputs // (kind.block or inputs), outputs), size, np.float32)
        arrays = [kernel.astype(kind.dtype), scale, *[np.full_like(scale, 7)] * kind.has_zero_point]
    return [np.ascontiguousarray(x.T if layout == "out,in" else x) for x in arrays]


def plain_layers(layout: str, x: Array, layers: Any) -> Array:
    """As people write them in JAX."""
    for arrays in layers:
        kernel, *numbers = (a.T if layout == "out,in" else a for a in arrays)
        weights = kernel.astype(x.dtype)
        if numbers:
            scale, *zero_point = (a[:, None] for a in numbers)
            blocks = weights.reshape(len(scale), -1, weights.shape[1])
            weights = ((blocks - zero_point[0] if zero_point else blocks) * scale).reshape(
                kernel.shape
            )
        x = x @ weights
    return x


def ready(fn: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    compiled = jax.jit(fn).lower(*args).compile()
    jax.block_until_ready(compiled(*args))
    return lambda: jax.block_until_ready(compiled(*args))


def few_rows(args: argparse.Namespace) -> None:
    """A chain of layers whose weights outgrow the cache, wrapped in `accelerate`."""
    rng, limits = np.random.default_rng(args.seed), Limits()
    shares, gains = [], {}
    print(f"{'% of the limit, by rows':36}", *(f"{rows:4}" for rows in args.rows))
    for (name, kind), layout in itertools.product(FORMATS.items(), args.layouts):
        sizes = [int(128 * rng.integers(low, high)) for low, high in ((5, 17), (12, 45))]
        if args.formats and name not in args.formats:
            continue
        pair = [layer(rng, kind, *shape, layout) for shape in (sizes, sizes[::-1])]
        size = sum(x.nbytes // (2 if x.dtype == jnp.int4 else 1) for x in jax.tree.leaves(pair))
        count = -(-WEIGHT_BYTES // size)
        layers = [[jnp.array(x) for x in arrays] for arrays in pair * count]
        plain, line = partial(plain_layers, layout), []
        for rows in args.rows:
            x = jnp.asarray(rng.normal(size=(rows, sizes[0])), np.float32)
            calls = {"jaxact": ready(jaxact.accelerate(plain), x, layers), **limits.contenders()}
            times = best_times(calls, args.rounds)
            products = rows * sizes[0] * sizes[1] * len(layers)
            line.append(limits.seconds(times, size * count, products) / times["jaxact"])
            if args.stock:  # Widened weights would take up the time and the memory of a whole run.
                few = layers[:4]
                both = {"jax": plain, "jaxact": jaxact.accelerate(plain)}
                times = best_times({key: ready(fn, x, few) for key, fn in both.items()}, 2)
                gains[f"{name}, ({layout}), {rows} rows"] = times["jax"] / times["jaxact"]
        shares += line
        title = f"{name}, ({layout}), {sizes[0]}×{sizes[1]}"
        print(f"{title:36}", *(f"{share:4.0%}" for share in line), flush=True)
    print(f"of the limit: {summary(shares)}")
    if gains:
        print(f"against stock JAX: {summary([*gains.values()])}, at {min(gains, key=gains.get)}")


def summary(ratios: list[float]) -> str:
    return f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}"


def draws(seed: int, count: int) -> Iterator[tuple[int, ...]]:
    """The batch, the rows, the inputs and the outputs. Every other product has a batch."""
    rng = np.random.default_rng(seed)

    def size(low: int, high: int) -> int:
        drawn = int(np.exp(rng.uniform(np.log(low), np.log(high))))
        return drawn if rng.random() < 0.3 else max(drawn // 16, 1) * 16

    for i in range(count):
        if i % 2:
            yield size(4, 128), size(8, 256), size(16, 256), size(16, 256)
        else:
            yield 1, size(32, 4096), size(64, 2048), size(64, 2048)


def with_gradients(args: argparse.Namespace) -> None:
    """A float32 product and both of its gradients."""
    try:
        import torch
    except ImportError:  # Not every JAX's Python has it.
        torch = None  # type: ignore[assignment]

    def step(product: Callable[..., Array], x: Array, kernel: Array, dy: Array) -> Any:
        y, pullback = jax.vjp(jax.vmap(product) if x.ndim == 3 else product, x, kernel)
        return y, *pullback(dy)

    def torch_step(x: Any, kernel: Any, dy: Any) -> Any:
        return x @ kernel, dy @ kernel.mT, x.mT @ dy

    ratios: dict[str, list[float]] = {}
    for batch, rows, inputs, outputs in draws(args.seed, args.count):
        shapes = (rows, inputs), (inputs, outputs), (rows, outputs)
        rng = np.random.default_rng(0)
        arrays = [rng.standard_normal((batch,) * (batch > 1) + s, np.float32) for s in shapes]
        products = {"jaxact": jaxact.dense, "jax": jnp.matmul}
        operands = list(map(jnp.array, arrays))
        calls = {name: ready(partial(step, fn), *operands) for name, fn in products.items()}
        if torch is not None:
            calls["torch"] = partial(torch_step, *map(torch.tensor, arrays))
        times = best_times(calls, args.rounds)
        ours = times.pop("jaxact")
        for name, seconds in times.items():
            ratios.setdefault(name, []).append(seconds / ours)
        rate = 6 * batch * rows * inputs * outputs / ours / 1e9
        print(
            f"{batch:4} × {rows:4} × {inputs:4} × {outputs:4}",
            f"{ours * 1e3:8.3f} ms {rate:4.0f} GFLOP/s",
            *(f"{each[-1]:5.2f}× {name}" for name, each in ratios.items()),
            flush=True,
        )
    for name, each in ratios.items():
        print(f"against {name}: {summary(each)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["rows", "gradients"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS)
    parser.add_argument("--layouts", nargs="+", default=["in,out", "out,in"])
    parser.add_argument("--stock", action="store_true", help="also time stock JAX on few rows")
    parser.add_argument("--count", type=int, default=24, help="of products with gradients")
    args = parser.parse_args()
    (few_rows if args.part == "rows" else with_gradients)(args)


if __name__ == "__main__":
    main()
