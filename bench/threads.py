"""Simulates how busy large calls would keep many threads, from the measured times of their tasks.

It shows whether a kernel's work is cut finely and evenly enough, and knows nothing of the memory's
bandwidth. `make threads` builds the program that times the tasks.
"""

import argparse
import heapq
import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from elsewhere import send_calls_to

import jaxact
from jaxact.lowering._native import machine

THREADS = (16, 64)
# A call is large if it has this much work for each thread, which dwarfs the time to wake one.
LARGE_SECONDS = 200e-6


class Call(NamedTuple):
    name: str
    fn: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    weights: Any = None  # The type of the last operand, if that has no gradient.


_conv = partial(jaxact.conv, padding="SAME")
_causal = partial(jaxact.dot_product_attention, is_causal=True)
CALLS = [
    Call("dense, square", jaxact.dense, [(1400, 1400)] * 2),
    Call("dense, tall", jaxact.dense, [(50_000, 200), (200, 136)]),
    Call("dense, 100 rows", jaxact.dense, [(100, 3000), (3000, 5000)]),
    Call("dense, 12 rows of int8", jaxact.dense, [(12, 4096), (4096, 14336)], np.int8),
    Call("dense, a row of bfloat16", jaxact.dense, [(1, 4096), (4096, 50_000)], jnp.bfloat16),
    Call("dense, a batch", jax.vmap(jaxact.dense), [(600, 100, 128), (600, 128, 200)]),
    Call("conv 3×3", _conv, [(32, 56, 56, 64), (3, 3, 64, 64)]),
    Call("conv 3×3, deep", _conv, [(64, 7, 7, 512), (3, 3, 512, 512)]),
    Call("conv 3×3, one image", _conv, [(1, 256, 256, 96), (3, 3, 96, 96)]),
    Call("conv 1×1", _conv, [(32, 28, 28, 512), (1, 1, 512, 128)]),
    Call("conv 7×7", partial(_conv, stride=2), [(32, 224, 224, 3), (7, 7, 3, 64)]),
    Call("depthwise", partial(_conv, groups=144), [(64, 56, 56, 144), (5, 5, 1, 144)]),
    Call("attention", _causal, [(4, 1024, 12, 64)] * 3),
    Call("attention, one example", _causal, [(1, 4096, 8, 64)] * 3),
    Call("max pool", partial(jaxact.max_pool, window=(3, 3), stride=2), [(64, 112, 112, 64)]),
    Call("batch norm", lambda x: jaxact.batch_norm(x)[0], [(64, 112, 112, 64)]),
    Call("layer norm", jaxact.layer_norm, [(65_536, 768), (768,)]),
    Call("softmax", jaxact.softmax, [(1024, 50_000)]),
    Call("gelu", jaxact.gelu, [(16_384, 3072)]),
]


def duration(order: str, tasks: Sequence[float], threads: int) -> float:
    """That of one stage. As in shares.h, a free thread takes the next task of its own share."""
    shares = [deque(share) for share in np.array_split(tasks, threads if order == "shares" else 1)]
    free_at = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        now, thread = free_at[0]
        share = next(share for share in (*shares[thread:], *shares) if share)
        heapq.heapreplace(free_at, (now + share.popleft(), thread))
    return max(free_at)[0]


def step(call: Call, *arrays: Any) -> Any:
    fixed = [] if call.weights is None else [arrays[-1].astype(call.weights)]
    y, pullback = jax.vjp(lambda *a: call.fn(*a, *fixed), *arrays[: len(arrays) - len(fixed)])
    return pullback(y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="a build of run_kernel.cc")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    args = parser.parse_args()
    timed: list[tuple[str, str]] = []
    send_calls_to([args.program, "--time"], lambda *call: timed.append(call))
    shares: dict[int, list[float]] = {threads: [] for threads in THREADS}
    for call in (call for call in CALLS if re.search(args.pattern, call.name)):
        rng = np.random.default_rng(0)
        arrays = [rng.standard_normal(shape, np.float32) for shape in call.shapes]
        for threads in THREADS:
            machine.cores = lambda threads=threads: threads
            jax.clear_caches()
            timed.clear()
            jax.block_until_ready(step(call, *arrays))
            parts = []
            for kernel, text in timed:
                lines = [line.split() for line in text.splitlines()]
                orders = [words[0] for words in lines]
                stages = [list(map(float, words[1:])) for words in lines]
                if (work := sum(map(sum, stages))) >= threads * LARGE_SECONDS:
                    seconds = sum(map(partial(duration, threads=threads), orders, stages))
                    shares[threads].append(work / threads / seconds)
                    tasks = "+".join(str(len(stage)) for stage in stages)
                    parts.append(
                        f"{kernel} {shares[threads][-1]:.0%} ({work * 1e3:.0f} ms in {tasks})"
                    )
            print(f"{call.name:26}{threads:3}:", ", ".join(parts), flush=True)
    for threads, each in shares.items():
        print(f"{threads} threads: {len(each)} large calls use {min(each, default=1):.0%} or more")


if __name__ == "__main__":
    main()
