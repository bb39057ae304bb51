"""Times a training step of DistilBERT with dropout: transformers' Flax class, and its PyTorch one.

python bench/distilbert.py [--sizes 8 128]

The Flax step is only wrapped. Both have random weights, and take a step of AdamW.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch
from jax import Array
from programs.common import random_like
from timing import best_times

import jaxact

os.environ["USE_TF"] = "0"
import transformers  # noqa: E402

CONFIG = transformers.DistilBertConfig()


def in_jax(wrap: Callable[..., Any], *data: np.ndarray) -> Callable[[], object]:
    model = transformers.FlaxDistilBertForSequenceClassification(CONFIG, _do_init=False)
    params, optimizer = random_like(model.params_shape_tree), optax.adamw(1e-5)

    def loss(params: Any, key: Array, tokens: Array, mask: Array, labels: Array) -> Array:
        logits = model(tokens, mask, params=params, dropout_rng=key, train=True)[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: Any, *data: Array) -> Any:
        params, moments, key = state
        key, own = jax.random.split(key)
        updates, moments = optimizer.update(jax.grad(loss)(params, own, *data), moments, params)
        return optax.apply_updates(params, updates), moments, key

    compiled = jax.jit(wrap(step), donate_argnums=0)
    state = params, optimizer.init(params), jax.random.key(0)

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, *data))

    return run


def in_torch(*data: np.ndarray) -> Callable[[], object]:
    model = transformers.DistilBertForSequenceClassification(CONFIG).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    tokens, mask, labels = map(torch.tensor, data)

    def run() -> None:
        optimizer.zero_grad()
        model(tokens, mask, labels=labels).loss.backward()
        optimizer.step()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, action="append", help="a batch and a length")
    rng = np.random.default_rng(0)
    for batch, length in parser.parse_args().sizes or [(8, 128), (2, 512)]:
        tokens = rng.integers(CONFIG.vocab_size, size=(batch, length))
        data = tokens, np.ones_like(tokens), rng.integers(2, size=batch)
        calls = {
            "jaxact": in_jax(jaxact.accelerate, *data),
            "JAX": in_jax(lambda step: step, *data),
            "torch": in_torch(*data),
        }
        for call in calls.values():
            call()
        times = best_times(calls, turn=3)
        seconds = times.pop("jaxact")
        ratios = (f"{other / seconds:5.2f}× {peer}" for peer, other in times.items())
        print(f"{batch:3} × {length:3} tokens {seconds * 1e3:7.0f} ms", *ratios, flush=True)


if __name__ == "__main__":
    main()
