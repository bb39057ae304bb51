"""Times attention and cross-entropy beside PyTorch, stock JAX and Optax.

python bench/transformer_operators.py [--seed 0] [--count 40] [attention awkward decoding losses]
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from timing import best_times, keep_freed_memory

import jaxact

Contenders = dict[str, Callable[[], Any]]
Row = tuple[str, Contenders]

# Stock JAX holds several arrays of scores, so it sits out larger calls.
MOST_STOCK_SCORES = 2**26


def log_uniform(rng: np.random.Generator, low: int, high: int) -> int:
    """Half of the draws are rounded down to a multiple of 16."""
    size = round(np.exp(rng.uniform(np.log(low), np.log(high))))
    return size // 16 * 16 if size >= 16 and rng.random() < 0.5 else size


def in_jax(fn: Callable[..., Any], arrays: list[Any], dy: Any = None) -> Callable[[], Any]:
    """A call that gives the result, and with a cotangent `dy` also the gradients."""

    def run(arrays: list[Any], dy: Any) -> list[Any]:
        if dy is None:
            return [fn(*arrays)]
        y, pullback = jax.vjp(fn, *arrays)
        return [y, *pullback(dy)]

    data, compiled = jax.device_put((arrays, dy)), jax.jit(run)
    return lambda: jax.block_until_ready(compiled(*data))


def in_torch(fn: Callable[..., Any], tensors: list[Any], dy: Any = None) -> Callable[[], Any]:
    tensors = [x.requires_grad_(dy is not None) for x in tensors]

    def run() -> list[Any]:
        y = fn(*tensors)
        return [y] if dy is None else [y.detach(), *torch.autograd.grad(y, tensors, dy)]

    return run


def attention_contenders(arrays: list[np.ndarray], causal: bool, gradients: bool) -> Contenders:
    *heads, dy = arrays
    ours = partial(jaxact.dot_product_attention, is_causal=causal)
    contenders = {"jaxact": in_jax(ours, heads, dy if gradients else None)}
    if np.prod(dy.shape[:-1]) * heads[1].shape[1] <= MOST_STOCK_SCORES:
        stock = partial(jax.nn.dot_product_attention, is_causal=causal)
        contenders["jax"] = in_jax(stock, heads, dy if gradients else None)

    def fused(*tensors: Any) -> Any:
        heads_first = (x.transpose(1, 2) for x in tensors)
        grouped = dy.shape[2] != heads[1].shape[2]
        y = F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=grouped)
        return y.transpose(1, 2)

    for layout in ("positions first", "heads first"):
        *tensors, cotangent = (
            x if layout == "positions first" else x.transpose(1, 2).contiguous().transpose(1, 2)
            for x in map(torch.tensor, arrays)
        )
        contenders[f"torch, {layout}"] = in_torch(fused, tensors, cotangent if gradients else None)
    return contenders


def attention(rng: np.random.Generator, count: int) -> Iterator[Row]:
    for _ in range(count):
        length, width = log_uniform(rng, 64, 4096), log_uniform(rng, 32, 128)
        heads, causal = int(rng.choice([1, 2, 4, 6, 8, 12])), bool(rng.integers(2))
        batch = log_uniform(rng, 1, max(1, 2048 // length))
        shape = batch, length, heads, width
        arrays = list(rng.standard_normal((4, *shape), np.float32))
        yield f"{shape}{', causal' * causal}", attention_contenders(arrays, causal, True)


def awkward(rng: np.random.Generator, count: int) -> Iterator[Row]:
    """Lengths and widths that fill no tile."""
    for length, width, causal in itertools.product([257, 1500], [48, 80], [False, True]):
        shape = max(1, 1500 // length), length, 8, width
        arrays = list(rng.standard_normal((4, *shape), np.float32))
        yield f"{shape}{', causal' * causal}", attention_contenders(arrays, causal, True)


def decoding(rng: np.random.Generator, count: int) -> Iterator[Row]:
    for _ in range(count // 2):
        keys, width = log_uniform(rng, 256, 16384), int(rng.choice([32, 64, 80, 128]))
        batch, key_heads, group = (int(rng.choice(n)) for n in ([1, 4], [2, 8, 12], [1, 1, 4, 8]))
        query, key = (batch, 1, key_heads * group, width), (batch, keys, key_heads, width)
        arrays = [rng.standard_normal(shape, np.float32) for shape in (query, key, key, query)]
        yield f"{query} against {key}", attention_contenders(arrays, False, False)


def loss_contenders(logits: np.ndarray, labels: np.ndarray) -> Contenders:
    dy, theirs = np.ones(len(labels), np.float32), optax.softmax_cross_entropy_with_integer_labels
    in_pytorch = partial(F.cross_entropy, target=torch.tensor(labels), reduction="none")
    return {
        "jaxact": in_jax(partial(jaxact.cross_entropy, labels=jnp.asarray(labels)), [logits], dy),
        "jax": in_jax(partial(theirs, labels=jnp.asarray(labels)), [logits], dy),
        "torch": in_torch(in_pytorch, [torch.tensor(logits)], torch.tensor(dy)),
    }


def losses(rng: np.random.Generator, count: int) -> Iterator[Row]:
    drawn = [(log_uniform(rng, 64, 2048), log_uniform(rng, 10, 50_000)) for _ in range(count // 2)]
    for rows, classes in [(2048, 50257), *drawn]:
        logits = rng.standard_normal((rows, classes), np.float32)
        yield f"{rows}×{classes}", loss_contenders(logits, rng.integers(classes, size=rows))


def report(rows: Iterator[Row]) -> None:
    ratios: dict[str, list[float]] = {"torch": [], "jax": []}
    for name, contenders in rows:
        expected = contenders["jaxact"]()
        for label, call in contenders.items():
            for got, want in zip(call(), expected, strict=True):
                assert np.abs(np.asarray(got) - want).max() <= 1e-4 * np.abs(want).max(), label
        times = best_times(contenders, rounds=3)
        line = f"  {name:48}{times['jaxact'] * 1e3:9.3f} ms"
        for peer, each in ratios.items():
            if seconds := [
                t for label, t in times.items() if label.startswith(peer) and label != "jaxact"
            ]:
                each.append(min(seconds) / times["jaxact"])
                line += f"  {each[-1]:5.2f}× {peer}"
        print(line, flush=True)
    for peer, each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(f"  against {peer}: mean {mean:.2f}×, worst {min(each):.2f}×, of {len(each)}")


def main() -> None:
    sets = {"attention": attention, "awkward": awkward, "decoding": decoding, "losses": losses}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(sets))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--implementation", default="auto")
    args = parser.parse_args()
    keep_freed_memory()
    for name in args.sets:
        print(name)
        with jaxact.implementation(args.implementation):
            report(sets[name](np.random.default_rng(args.seed), args.count))


if __name__ == "__main__":
    main()
