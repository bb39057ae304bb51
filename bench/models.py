"""Times ResNet-18 and MobileNetV2, with random weights, in jaxact, stock JAX and PyTorch."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from contenders import finished, first_order, to_torch
from libraries import Jaxact, StockJax, Torch
from timing import best_times, keep_freed_memory

Array = Any
IMAGES, CLASSES, RATE = (8, 224, 224, 3), 1000, 1e-3


class Layers:
    """Applies a library's layers, taking parameters from `take(kind, shape)` in order."""

    def __init__(self, library: Any, take: Callable[..., Array], training: bool) -> None:
        self.lib, self.take, self.training = library, take, training

    def conv_norm(
        self, x: Array, size: int, inputs: int, outputs: int, stride: int = 1, groups: int = 1
    ) -> Array:
        x = self.lib.conv(
            x, self.take("kernel", (size, size, inputs // groups, outputs)), stride, groups
        )
        mean, var, scale, bias = (
            self.take(kind, (outputs,)) for kind in ("mean", "var", "scale", "bias")
        )
        if self.training:
            return self.lib.batch_norm(x, scale, bias)
        return self.lib.batch_norm_inference(x, mean, var, scale, bias)

    def classify(self, x: Array, channels: int) -> Array:
        kernel, bias = self.take("kernel", (channels, CLASSES)), self.take("bias", (CLASSES,))
        return self.lib.dense(self.lib.spatial_mean(x), kernel, bias)


def resnet18(net: Layers, x: Array) -> Array:
    relu, inputs = net.lib.relu, 64
    x = net.lib.max_pool(relu(net.conv_norm(x, 7, 3, 64, 2)), 3, 2)
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // inputs
        y = net.conv_norm(relu(net.conv_norm(x, 3, inputs, outputs, stride)), 3, outputs, outputs)
        x = relu(y + (x if stride == 1 else net.conv_norm(x, 1, inputs, outputs, stride)))
        inputs = outputs
    return net.classify(x, inputs)


def mobilenet_v2(net: Layers, x: Array) -> Array:
    relu6, inputs = net.lib.relu6, 32
    x = relu6(net.conv_norm(x, 3, 3, 32, 2))
    stages = [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]
    for expansion, outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = inputs * expansion
            y = x if expansion == 1 else relu6(net.conv_norm(x, 1, inputs, wide))
            y = net.conv_norm(
                relu6(net.conv_norm(y, 3, wide, wide, stride, wide)), 1, wide, outputs
            )
            x, inputs = x + y if inputs == outputs else y, outputs
    return net.classify(relu6(net.conv_norm(x, 1, inputs, 1280)), 1280)


MODELS = {"resnet18": resnet18, "mobilenet_v2": mobilenet_v2}


def initial_parameters(model: Any, rng: np.random.Generator) -> list[np.ndarray]:
    parameters = []

    def take(kind: str, shape: tuple[int, ...]) -> np.ndarray:
        noise = rng.standard_normal(shape, np.float32)
        spread = np.prod(shape[:-1]) ** -0.5 if kind == "kernel" else 0.1
        parameters.append(noise * np.float32(spread) + (kind in ("var", "scale")))
        return parameters[-1]

    jax.eval_shape(
        lambda x: model(Layers(StockJax(), take, False), x), np.zeros(IMAGES, np.float32)
    )
    return parameters


def apply(model: Any, library: Any, parameters: list[Array], x: Array, training: bool) -> Array:
    remaining = list(parameters)
    return model(Layers(library, lambda *_: remaining.pop(0), training), x)


def loss(model: Any, library: Any, parameters: list[Array], x: Array, targets: Array) -> Array:
    return -(
        library.log_softmax(apply(model, library, parameters, x, True), -1) * targets
    ).sum() / len(x)


def in_jax(model: Any, library: Any, training: bool, data: Any) -> tuple[Callable[[], Array], int]:
    """A call that returns the logits, or the loss after updating the weights; and its memory."""

    def run(parameters: list[Array], x: Array, targets: Array) -> Any:
        if not training:
            return (apply(model, library, parameters, x, False),)
        value, grads = jax.value_and_grad(loss, 2)(model, library, parameters, x, targets)
        return value, [p - RATE * g for p, g in zip(parameters, grads, strict=True)]

    data = jax.tree.map(jnp.asarray, data)
    compiled = jax.jit(run).lower(*data).compile()
    return lambda: jax.block_until_ready(compiled(*data))[
        0
    ], compiled.memory_analysis().temp_size_in_bytes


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


def compare(name: str, peers: list[str], rounds: int) -> Iterator[str]:
    model, rng = MODELS[name], np.random.default_rng(0)
    targets = np.eye(CLASSES, dtype=np.float32)[rng.integers(CLASSES, size=IMAGES[0])]
    data = initial_parameters(model, rng), rng.standard_normal(IMAGES, np.float32), targets
    for training in (False, True):
        calls, memory = {}, {}
        for label, library in (("jaxact", Jaxact()), ("jax", StockJax())):
            if label in ("jaxact", *peers):
                calls[label], memory[label] = in_jax(model, library, training, data)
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
        yield f"{name}, {'training step' if training else 'inference'}"
        times = best_times(calls, rounds)
        for label, seconds in times.items():
            temporaries = (
                f", {memory[label] / 2**20:.0f} MiB of temporaries" if label in memory else ""
            )
            ratio = seconds / times["jaxact"]
            yield f"  {label:22}{seconds * 1e3:9.1f} ms ({ratio:.2f}×){temporaries}"


def main() -> None:
    peers = ["jax", "torch", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    keep_freed_memory()
    for name in args.models:
        for line in compare(name, args.peers, args.rounds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
