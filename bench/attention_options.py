"""Times attention's options against plain attention, and decoding against the cache's length.

python bench/attention_options.py [training decoding] [--length 4096] [--width 64]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from timing import best_times

import jaxact

LOWEST = np.finfo(np.float32).min
HEADS, SEEN = 4, 300


def normal(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def compiled(fn: Callable[..., Any], *args: Any) -> tuple[Callable[[], Any], float]:
    """A call, and the MiB of its temporaries."""
    program = jax.jit(fn).lower(*args).compile()
    space = program.memory_analysis().temp_size_in_bytes / 2**20
    return lambda: jax.block_until_ready(program(*args)), space


def training(args: argparse.Namespace) -> None:
    def step(heads: list[Array], arrays: dict[str, Array], **options: Any) -> Any:
        fn = partial(jaxact.dot_product_attention, **arrays, **options)
        y, pullback = jax.vjp(fn, *heads)
        return pullback(y)

    length = args.length
    heads, causal = list(normal(3, 1, length, HEADS, args.width)), jnp.tri(length, dtype=bool)
    cases: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "plain": ({}, {}),
        "soft_cap": ({}, {"soft_cap": 50.0}),
        "soft_cap, saturated": ({}, {"soft_cap": 1.0}),
        "sinks": ({"sinks": normal(HEADS)}, {}),
        "dropout": ({"dropout_key": jax.random.key(0)}, {"dropout_rate": 0.1}),
        "a bias for each score": ({"bias": normal(HEADS, length, length)}, {}),
        "is_causal": ({}, {"is_causal": True}),
        "is_causal, query_offset": ({"query_offset": jnp.array(0)}, {"is_causal": True}),
        "causal by a mask": ({"mask": causal}, {}),
        "causal by a finfo.min bias": ({"bias": jnp.where(causal, 0, LOWEST)}, {}),
    }
    calls = {
        n: compiled(partial(step, **known), heads, traced) for n, (traced, known) in cases.items()
    }
    times = best_times({name: call for name, (call, _) in calls.items()}, args.rounds, turn=0.3)
    for name, seconds in times.items():
        ratio, space = seconds / times["plain"], calls[name][1]
        print(f"  {name:28}{seconds * 1e3:8.1f} ms {ratio:5.2f} of plain {space:6.1f} MiB")


def decoding(args: argparse.Namespace) -> None:
    def step(way: str, query: Array, key: Array, value: Array, seen: Array) -> Array:
        mask = jnp.arange(key.shape[1]) < seen
        options = {
            "offset": {"is_causal": True, "query_offset": seen - 1},
            "lengths": {"key_value_seq_lengths": seen},
            "mask": {"mask": mask},
            "bias": {"bias": jnp.where(mask, 0, LOWEST)},
        }
        if way == "wrapped":
            return jaxact.accelerate(jax.nn.dot_product_attention)(query, key, value, mask=mask)
        return jaxact.dot_product_attention(query, key, value, **options[way])

    print(f"  microseconds with {SEEN} keys seen, in caches of 512 and of 32,768")
    for key_heads in 8, 1:
        query = normal(1, 1, 8, args.width)
        caches = [list(normal(2, 1, length, key_heads, args.width)) for length in (512, 32_768)]
        for way in "offset", "lengths", "mask", "bias", "wrapped":
            calls = {
                str(i): compiled(partial(step, way), query, *cache, jnp.array(SEEN))[0]
                for i, cache in enumerate(caches)
            }
            times = (f"{seconds * 1e6:7.0f}" for seconds in best_times(calls, args.rounds).values())
            print(f"  {key_heads} key heads, {way:8}", *times, flush=True)


def main() -> None:
    sets = {"training": training, "decoding": decoding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(sets))
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    for name in args.sets:
        print(name)
        sets[name](args)


if __name__ == "__main__":
    main()
