"""Times compilation, and measures how time and memory grow with ten times the batch."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from libraries import Jaxact
from timing import best_times, keep_freed_memory
from workloads import NAMED, Workload, conv, depthwise, pool

import jaxact

LARGE_WINDOWS = [
    conv(31, (1, 64, 64, 8), 8),
    depthwise(31, (1, 64, 64, 32)),
    conv(1024, (1, 4096, 8), 8),
    depthwise(1024, (1, 4096, 32)),
    pool("max_pool", 31, (1, 64, 64, 32)),
    pool("avg_pool", 31, (1, 64, 64, 32)),
]


def operands(row: Workload, batch_factor: int = 1) -> list[jax.Array]:
    (batch, *rest), *others = (operand.shape for operand in row.operands)
    return [jnp.full(shape, 0.5) for shape in ((batch * batch_factor, *rest), *others)]


def compile_with_gradients(row: Workload, arrays: list[jax.Array]) -> Any:
    def both(*arrays: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda *arrays: row.run(Jaxact(), *arrays), *arrays)
        return y, pullback(y)

    return jax.jit(both).lower(*arrays).compile()


def compile_seconds(row: Workload, setting: str) -> float:
    arrays, start = operands(row), time.perf_counter()
    with jaxact.implementation(setting):
        compile_with_gradients(row, arrays)
    return time.perf_counter() - start


def prepared(row: Workload, batch_factor: int) -> tuple[Callable[[], object], int]:
    arrays = operands(row, batch_factor)
    compiled = compile_with_gradients(row, arrays)
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*arrays)), total


def main() -> None:
    keep_freed_memory()
    for setting in ("auto", "xla", "portable"):
        seconds, name = max(
            (compile_seconds(row, setting), row.name) for row in NAMED + LARGE_WINDOWS
        )
        print(f"slowest to trace and compile with gradients, {setting}: {seconds:.2f} s ({name})")
    for row in NAMED:
        (usual, usual_bytes), (tenfold, tenfold_bytes) = prepared(row, 1), prepared(row, 10)
        times = best_times({"usual": usual, "tenfold": tenfold}, rounds=3)
        growth = times["tenfold"] / times["usual"]
        print(f"{row.name:48} time {growth:5.1f}×  memory {tenfold_bytes / usual_bytes:5.1f}×")


if __name__ == "__main__":
    main()
