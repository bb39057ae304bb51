"""Times Equinox's networks, which are channels-first, beside their channels-last twins."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from timing import best_times

import jaxact

Array = Any
RATE = 1e-3


class ConvNorm(eqx.Module):
    """A convolution and a norm with fixed statistics, on one image in either layout."""

    conv: eqx.nn.Conv2d
    scale: Array
    shift: Array
    channels_last: bool = eqx.field(static=True)

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, channels_last: bool, key: Array
    ) -> None:
        conv = eqx.nn.Conv2d(inputs, outputs, size, stride, size // 2, use_bias=False, key=key)
        weight = 2 * (conv.weight.transpose(2, 3, 1, 0) if channels_last else conv.weight)
        self.conv = eqx.tree_at(lambda layer: layer.weight, conv, weight)
        self.scale, self.shift = jnp.ones(outputs), jnp.full(outputs, 0.01)
        self.channels_last = channels_last

    def __call__(self, x: Array) -> Array:
        conv = self.conv
        if not self.channels_last:
            return conv(x) * self.scale[:, None, None] + self.shift[:, None, None]
        numbers = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x[None], conv.weight, conv.stride, conv.padding, dimension_numbers=numbers
        )
        return y[0] * self.scale + self.shift


class ResNet(eqx.Module):
    stem: ConvNorm
    blocks: list[tuple[list[ConvNorm], ConvNorm | None]]
    head: eqx.nn.Linear

    def __init__(self, depth: int, channels_last: bool) -> None:
        keys = iter(jax.random.split(jax.random.key(0), 2 * depth))

        def layer(inputs: int, outputs: int, size: int, stride: int = 1) -> ConvNorm:
            return ConvNorm(inputs, outputs, size, stride, channels_last, next(keys))

        self.stem, self.blocks, inputs = layer(3, 64, 7, 2), [], 64
        for stage, count in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
            width = 64 << stage
            for stride in [1 + (stage > 0)] + [1] * (count - 1):
                if depth == 50:
                    outputs = 4 * width
                    middle = layer(width, width, 3, stride)
                    layers = [layer(inputs, width, 1), middle, layer(width, outputs, 1)]
                else:
                    outputs = width
                    layers = [layer(inputs, width, 3, stride), layer(width, width, 3)]
                shortcut = None if inputs == outputs else layer(inputs, outputs, 1, stride)
                self.blocks.append((layers, shortcut))
                inputs = outputs
        self.head = eqx.nn.Linear(inputs, 1000, key=next(keys))

    def __call__(self, x: Array) -> Array:
        x, channels_last = jax.nn.relu(self.stem(x)), self.stem.channels_last
        if channels_last:
            padding = ((1, 1), (1, 1), (0, 0))
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (3, 3, 1), (2, 2, 1), padding)
        else:
            x = eqx.nn.MaxPool2d(3, 2, 1)(x)
        for (*layers, last), shortcut in self.blocks:
            y = x
            for layer in layers:
                y = jax.nn.relu(layer(y))
            x = jax.nn.relu(last(y) + (x if shortcut is None else shortcut(x)))
        return self.head(x.mean((0, 1) if channels_last else (1, 2)))


def logits(model: ResNet, x: Array) -> Array:
    return jax.vmap(model)(x)


def loss(model: ResNet, x: Array) -> Array:
    return -jax.nn.log_softmax(logits(model, x))[:, 0].mean()


def training_step(model: ResNet, x: Array) -> tuple[Array, ResNet]:
    value, grads = jax.value_and_grad(jaxact.accelerate(loss))(model, x)
    return value, jax.tree.map(lambda p, g: p - RATE * g, model, grads)


def compiled(
    depth: int, training: bool, x: Array, channels_last: bool
) -> tuple[Any, Callable[[], Any]]:
    model = ResNet(depth, channels_last)
    x = jnp.asarray(x.transpose(0, 2, 3, 1) if channels_last else x)
    fn = training_step if training else jaxact.accelerate(logits)
    run = jax.jit(fn).lower(model, x).compile()
    return run, lambda: jax.tree.leaves(jax.block_until_ready(run(model, x)))[0]


def compare(depth: int, side: int, rounds: int) -> Iterator[str]:
    for training, batch in [(False, 1), (False, 8), (True, 8)]:
        x = np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)
        calls = {
            name: compiled(depth, training, x, name == "last")[1] for name in ("first", "last")
        }
        np.testing.assert_allclose(calls["first"](), calls["last"](), rtol=1e-3, atol=1e-4)
        first, last = best_times(calls, rounds, turn=0.3).values()
        yield (
            f"ResNet-{depth}, {side}×{side}, {'training step' if training else 'inference'}, batch "
            f"{batch}: {first * 1e3:.1f} ms, {first / last:.2f} times its twin's {last * 1e3:.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", nargs="+", type=int, choices=[18, 34, 50], default=[18, 50])
    parser.add_argument("--sides", nargs="+", type=int, default=[224])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for depth in args.depths:
        for side in args.sides:
            for line in compare(depth, side, args.rounds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
