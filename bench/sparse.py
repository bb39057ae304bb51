"""Times sparse products and message passing beside stock JAX and PyTorch.

Shapes are drawn from `--seed`. The kernels were tuned on seed 0.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.experimental.sparse import BCOO, BCSR
from products import ready, summary
from timing import best_times

import jaxact


class Problem(NamedTuple):
    """A square matrix as unsorted edges, and the dense operand."""

    weights: np.ndarray
    targets: np.ndarray
    sources: np.ndarray
    x: np.ndarray


def draws(seed: int, count: int) -> Iterator[Problem]:
    """In every other graph a few nodes have most of the edges."""
    rng = np.random.default_rng(seed)
    for i in range(count):
        nodes, degree, width = (
            int(np.exp(rng.uniform(np.log(low), np.log(high))))
            for low, high in ((1000, 50_000), (3, 40), (8, 300))
        )
        width = width if rng.random() < 0.3 else width // 8 * 8
        edges = min(nodes * degree, 2**25 // width)
        targets, sources = (rng.random((2, edges)) ** (1 + 2 * (i % 2)) * nodes).astype(np.int32)
        x = rng.standard_normal((nodes, width), np.float32)
        yield Problem(rng.standard_normal(edges, np.float32), targets, sources, x)


def messages(weights: Array, targets: Array, sources: Array, x: Array) -> Array:
    return jax.ops.segment_sum(weights[:, None] * x[sources], targets, len(x))


def with_gradient(fn: Callable[..., Array], *args: Any) -> Any:
    y, pullback = jax.vjp(partial(fn, *args[:-1]), args[-1])
    return y, pullback(y)


def contenders(problem: Problem) -> Iterator[tuple[str, dict[str, Callable[[], Any]]]]:
    shape, order = (len(problem.x),) * 2, np.lexsort((problem.sources, problem.targets))
    starts = np.searchsorted(problem.targets[order], np.arange(shape[0] + 1)).astype(np.int32)
    buffers = problem.weights[order], problem.sources[order], starts
    weights, targets, sources, x = map(jnp.array, problem)
    compressed = BCSR(tuple(map(jnp.array, buffers)), shape=shape)
    listed = BCOO((weights, jnp.stack([targets, sources], 1)), shape=shape)

    def pair(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any) -> dict[str, Any]:
        return {"jaxact": ready(ours, *args), "jax": ready(theirs, *args)}

    products = jaxact.dense, lambda a, b: a @ b
    matrix = torch.sparse_csr_tensor(*map(torch.tensor, buffers[::-1]), shape)
    in_torch = partial(torch.matmul, matrix, torch.tensor(problem.x))
    yield "BCSR", {**pair(*products, compressed, x), "torch": in_torch}
    yield "BCOO", pair(*products, listed, x)
    yield "x @ BCOO", pair(*products, x.T, listed)
    passing = jaxact.accelerate(messages), messages
    yield "messages", pair(*passing, weights, targets, sources, x)
    steps = (partial(with_gradient, fn) for fn in passing)
    yield "with gradient", pair(*steps, weights, targets, sources, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    ratios: dict[str, list[float]] = {}
    for problem in draws(args.seed, args.count):
        (nodes, width), parts = problem.x.shape, []
        for kind, calls in contenders(problem):
            want = jax.tree.leaves(calls["jax"]())[0]
            got = jax.tree.leaves(calls["jaxact"]())[0]
            np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())
            times = best_times(calls, args.rounds)
            ours = times.pop("jaxact")
            for peer, seconds in times.items():
                ratios.setdefault(f"{kind} against {peer}", []).append(seconds / ours)
            speeds = " ".join(f"{seconds / ours:.1f}×" for seconds in times.values())
            parts.append(f"{kind} {ours * 1e3:.2f} ms {speeds}")
        print(
            f"{nodes:6} × {width:3}, {len(problem.weights):7} edges:", ", ".join(parts), flush=True
        )
    for name, each in ratios.items():
        print(f"{name}: {summary(each)}")


if __name__ == "__main__":
    main()
