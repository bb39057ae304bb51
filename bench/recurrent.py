"""Times the loss and gradient of Flax's and Equinox's LSTMs and GRUs, only wrapped.

Sizes are drawn from `--seed`. The rewrites were tuned on seed 0.
"""

import argparse
import importlib.util
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from products import summary
from programs.common import Function, normal
from timing import best_times

import jaxact


class Sizes(NamedTuple):
    batch: int
    steps: int
    inputs: int
    width: int


def in_flax(cell: Any, sizes: Sizes) -> tuple[Function, Any]:
    model = nn.RNN(cell(sizes.width))
    return model.apply, jax.jit(model.init)(jax.random.key(0), normal(*sizes[:3]))


def in_equinox(kind: Any, sizes: Sizes) -> tuple[Function, Any]:
    def run(cell: Any, xs: Array) -> Array:
        def step(state: Any, x: Array) -> tuple[Any, Array]:
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        zeros = jnp.zeros(sizes.width)
        return lax.scan(step, (zeros, zeros) if kind is eqx.nn.LSTMCell else zeros, xs)[1]

    return jax.vmap(run, (None, 0)), kind(sizes.inputs, sizes.width, key=jax.random.key(0))


MODELS = {
    "Flax's LSTM": partial(in_flax, nn.LSTMCell),
    "Flax's optimised LSTM": partial(in_flax, nn.OptimizedLSTMCell),
    "Flax's GRU": partial(in_flax, nn.GRUCell),
    "Equinox's LSTM": partial(in_equinox, eqx.nn.LSTMCell),
    "Equinox's GRU": partial(in_equinox, eqx.nn.GRUCell),
}


def in_torch(name: str, sizes: Sizes) -> Callable[[], object]:
    import torch

    kind = torch.nn.LSTM if "LSTM" in name else torch.nn.GRU
    model, x = kind(sizes.inputs, sizes.width, batch_first=True), torch.randn(*sizes[:3])
    return lambda: torch.autograd.grad((model(x)[0] ** 2).mean(), list(model.parameters()))


def measure(name: str, sizes: Sizes, rounds: int) -> dict[str, float]:
    (model, params), x = MODELS[name](sizes), normal(*sizes[:3])

    def loss(params: Any, x: Array) -> Array:
        return jnp.mean(model(params, x) ** 2)

    steps = {
        "jax": jax.value_and_grad(loss),
        "grad outside": jax.value_and_grad(jaxact.accelerate(loss)),
        "grad inside": jaxact.accelerate(jax.value_and_grad(loss)),
    }
    compiled: Any = {key: jax.jit(fn).lower(params, x).compile() for key, fn in steps.items()}
    calls: dict[str, Callable[[], object]] = {
        key: partial(lambda fn: jax.block_until_ready(fn(params, x)), fn)
        for key, fn in compiled.items()
    }
    for call in calls.values():
        for got, want in zip(*map(jax.tree.leaves, (call(), calls["jax"]())), strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())
    if importlib.util.find_spec("torch"):  # Not every JAX's Python has it.
        calls["torch"] = in_torch(name, sizes)
    times = best_times(calls, rounds, turn=0.1)
    memory = [fn.memory_analysis().temp_size_in_bytes for fn in compiled.values()]
    ratios = {key: times["jax"] / times[key] for key in ("grad outside", "grad inside")}
    if "torch" in times:
        ratios["outside, over PyTorch"] = times["torch"] / times["grad outside"]
    return {**ratios, "memory": max(memory[1:]) / memory[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "accelerate cannot swap")
    rng, found = np.random.default_rng(args.seed), dict[tuple[str, str], list[float]]()
    for _ in range(args.count):
        ranges = (8, 128), (20, 120), (16, 256), (64, 512)
        drawn = (int(np.exp(rng.uniform(*np.log(limits)))) for limits in ranges)
        sizes = Sizes(*(size // 8 * 8 for size in drawn))
        for name in MODELS:
            ratios = measure(name, sizes, args.rounds)
            parts = (f"{key} {ratio:.2f}×" for key, ratio in ratios.items())
            print(f"{name:22}{tuple(sizes)!s:20}", ", ".join(parts), flush=True)
            for key, ratio in ratios.items():
                found.setdefault((name, key), []).append(ratio)
    for (name, key), each in found.items():
        print(f"{name}, {key}: {f'at most {max(each):.2f}' if key == 'memory' else summary(each)}")


if __name__ == "__main__":
    main()
