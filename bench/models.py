"""Times convolutional networks in Flax, accelerated and not, beside PyTorch and onnxruntime."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from contenders import finished, to_torch
from libraries import StockJax
from networks import CLASSES, MODELS, FlaxModel, Layers, flax_variables, in_onnxruntime
from timing import best_times
from torch_library import Torch
from workloads import first_order

import jaxact

Array = Any
RATE = 1e-3
# Whether it is a training step, and the batch size.
TASKS = [(False, 8), (False, 1), (True, 8)]


def initial_parameters(model: Any, rng: np.random.Generator) -> list[np.ndarray]:
    parameters = []

    def take(kind: str, shape: tuple[int, ...]) -> np.ndarray:
        noise = rng.standard_normal(shape, np.float32)
        spread = np.prod(shape[:-1]) ** -0.5 if kind == "kernel" else 0.1
        parameters.append(noise * np.float32(spread) + (kind in ("var", "scale")))
        return parameters[-1]

    jax.eval_shape(
        lambda x: model(Layers(StockJax(), take, False), x), np.zeros((1, 32, 32, 3), np.float32)
    )
    return parameters


def apply(model: Any, library: Any, parameters: list[Array], x: Array, training: bool) -> Array:
    remaining = list(parameters)
    return model(Layers(library, lambda *_: remaining.pop(0), training), x)


def loss(model: Any, library: Any, parameters: list[Array], x: Array, targets: Array) -> Array:
    return -(
        library.log_softmax(apply(model, library, parameters, x, True), -1) * targets
    ).sum() / len(x)


def in_flax(
    model: Any, wrap: Callable[..., Any], training: bool, data: Any
) -> tuple[Callable[[], Array], int]:
    """A call that returns the logits, or the loss after updating the weights; and its memory."""
    module = FlaxModel(model, training)

    def flax_loss(weights: Any, statistics: Any, x: Array, targets: Array) -> Any:
        variables = {"params": weights, "batch_stats": statistics}
        logits, updates = module.apply(variables, x, mutable="batch_stats")
        return -(jax.nn.log_softmax(logits) * targets).sum() / len(x), updates

    def run(variables: Any, x: Array, targets: Array) -> Any:
        if not training:
            return (wrap(module.apply)(variables, x),)
        weights, step = variables["params"], jax.value_and_grad(wrap(flax_loss), has_aux=True)
        (value, updates), grads = step(weights, variables["batch_stats"], x, targets)
        return value, updates, jax.tree.map(lambda p, g: p - RATE * g, weights, grads)

    data = jax.tree.map(jnp.asarray, (flax_variables(data[0]), *data[1:]))
    compiled = jax.jit(run).lower(*data).compile()
    memory = compiled.memory_analysis().temp_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*data))[0], memory


def with_constant_weights(model: Any, data: Any) -> Callable[[], Array]:
    """Inference that closes over the weights, as onnxruntime's does."""
    variables, x = jax.tree.map(jnp.asarray, (flax_variables(data[0]), data[1]))
    run = jax.jit(partial(jaxact.accelerate(FlaxModel(model, False).apply), variables))
    return lambda: run(x).block_until_ready()


def in_torch(
    model: Any, training: bool, data: Any, channels_last: bool, compiled: bool
) -> Callable[[], Array]:
    def moved(x: np.ndarray, kind: str) -> torch.Tensor:
        return to_torch(x.transpose(first_order(kind, x.ndim)), "float32", channels_last)

    parameters = [
        moved(p, "kernel" if p.ndim > 1 else "plain").requires_grad_(training) for p in data[0]
    ]
    x, targets, library = moved(data[1], "image"), moved(data[2], "plain"), Torch()

    def forward() -> torch.Tensor:
        return (
            loss(model, library, parameters, x, targets)
            if training
            else apply(model, library, parameters, x, False)
        )

    function = torch.compile(forward) if compiled else forward

    def run() -> Any:
        value = function()
        if training:
            grads = torch.autograd.grad(value, parameters, allow_unused=True)
            with torch.no_grad():
                [
                    p.add(g, alpha=-RATE)
                    for p, g in zip(parameters, grads, strict=True)
                    if g is not None
                ]
        return finished(value.detach()).cpu()

    return run


def compare(name: str, peers: list[str], side: int, trains: bool, rounds: int) -> Iterator[str]:
    model, rng = MODELS[name], np.random.default_rng(0)
    parameters = initial_parameters(model, rng)
    for training, batch in (task for task in TASKS if trains or not task[0]):
        targets = np.eye(CLASSES, dtype=np.float32)[rng.integers(CLASSES, size=batch)]
        data = parameters, rng.standard_normal((batch, side, side, 3), np.float32), targets
        calls, memory = {}, {}
        for label, wrap in (("jaxact", jaxact.accelerate), ("jax", lambda fn: fn)):
            if label in ("jaxact", *peers):
                calls[label], memory[label] = in_flax(model, wrap, training, data)
        if not training:
            calls["jaxact, constants"] = with_constant_weights(model, data)
        if "onnxruntime" in peers and not training:
            calls["onnxruntime"] = in_onnxruntime(model, *data[:2])
        if "torch" in peers:
            calls["torch"] = in_torch(model, training, data, False, False)
            calls["torch, channels-last"] = in_torch(model, training, data, True, False)
        if "compiled" in peers:
            calls["torch, compiled"] = in_torch(model, training, data, True, True)
        expected = np.asarray(calls["jaxact"]())
        for label, call in calls.items():
            np.testing.assert_allclose(
                call(), expected, atol=1e-2 * np.abs(expected).max(), err_msg=label
            )
        yield f"{name}, {'training step' if training else 'inference'}, batch {batch}"
        times = best_times(calls, rounds, turn=0.2)
        for label, seconds in times.items():
            temporaries = (
                f", {memory[label] / 2**20:.0f} MiB of temporaries" if label in memory else ""
            )
            ratio = seconds / times["jaxact"]
            yield f"  {label:22}{seconds * 1e3:9.2f} ms ({ratio:.2f}×){temporaries}"


def main() -> None:
    peers = ["jax", "torch", "compiled", "onnxruntime"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--side", type=int, default=224, help="of the images")
    parser.add_argument("--inference", action="store_true", help="no training steps")
    args = parser.parse_args()
    for name in args.models:
        for line in compare(name, args.peers, args.side, not args.inference, args.rounds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
