"""Times a training step of unchanged Flax and Equinox models, with and without `accelerate`.

    python bench/accelerate.py [linen] [nnx] [equinox] [nothing]

The first three are a stem and six inverted residual blocks as in MobileNetV2, with batch norm, on 8
images of 96×96. "nothing" is a perceptron with nothing to swap. A step computes the loss, its
gradient and the new batch statistics, and applies the gradient. `accelerate` wraps either the model
or the whole step.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from timing import best_times, keep_freed_memory

import jaxact

BATCH, SIZE, CLASSES = 8, 96, 10
# Each block's expansion, output channels and stride.
BLOCKS = [(1, 16, 1), (6, 24, 2), (6, 24, 1), (6, 32, 2), (6, 32, 1), (6, 32, 1)]

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
# `apply(wrap, params, state, images) -> (logits, state)`, the parameters, the state and the images.
Model = tuple[Callable[..., Any], Any, Any, Array]


def convolutions() -> Iterator[tuple[int, int, int, int, int]]:
    """Each convolution's input and output channels, window, stride and groups."""
    channels = 32
    yield 3, channels, 3, 2, 1
    for expansion, out, stride in BLOCKS:
        wide = channels * expansion
        if expansion > 1:
            yield channels, wide, 1, 1, 1
        yield wide, wide, 3, stride, wide
        yield wide, out, 1, 1, 1
        channels = out


def backbone(layer: Callable[[int, Array], Array], x: Array) -> Array:
    """`layer(i, x)` applies the i-th convolution and its batch norm."""
    indices = iter(range(len(list(convolutions()))))
    x = jax.nn.relu6(layer(next(indices), x))
    for expansion, _, _ in BLOCKS:
        y = jax.nn.relu6(layer(next(indices), x)) if expansion > 1 else x
        y = jax.nn.relu6(layer(next(indices), y))
        y = layer(next(indices), y)
        x = x + y if x.shape == y.shape else y
    return x


def images() -> Array:
    return jax.random.normal(jax.random.key(0), (BATCH, SIZE, SIZE, 3))


def in_linen() -> Model:
    class MobileNet(nn.Module):
        @nn.compact
        def __call__(self, x: Array, train: bool) -> Array:
            def layer(i: int, x: Array) -> Array:
                _, out, k, stride, groups = list(convolutions())[i]
                x = nn.Conv(out, (k, k), stride, feature_group_count=groups, use_bias=False)(x)
                return nn.BatchNorm(use_running_average=not train)(x)

            return nn.Dense(CLASSES)(backbone(layer, x).mean((1, 2)))

    def apply(wrap: Wrap, params: Any, state: Any, x: Array) -> Any:
        variables = {"params": params, **state}
        return wrap(MobileNet().apply)(variables, x, train=True, mutable=["batch_stats"])

    state = jax.jit(partial(MobileNet().init, train=False))(jax.random.key(0), images())
    return apply, state.pop("params"), state, images()


def in_nnx() -> Model:
    from flax import nnx

    class MobileNet(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            conv = partial(nnx.Conv, use_bias=False, rngs=rngs)
            self.layers = nnx.List(
                nnx.Sequential(
                    conv(channels, out, (k, k), stride, feature_group_count=groups),
                    nnx.BatchNorm(out, rngs=rngs),
                )
                for channels, out, k, stride, groups in convolutions()
            )
            self.head = nnx.Linear(BLOCKS[-1][1], CLASSES, rngs=rngs)

        def __call__(self, x: Array) -> Array:
            return self.head(backbone(lambda i, x: self.layers[i](x), x).mean((1, 2)))

    graph, params, state = nnx.split(MobileNet(nnx.Rngs(0)), nnx.Param, nnx.BatchStat)

    def apply(wrap: Wrap, params: Any, state: Any, x: Array) -> Any:
        model = nnx.merge(graph, params, state, copy=True)
        return wrap(model)(x), nnx.state(model, nnx.BatchStat)

    return apply, params, state, images()


def in_equinox() -> Model:
    class MobileNet(eqx.Module):
        layers: list[eqx.nn.Sequential]
        head: eqx.nn.Linear

        def __init__(self, key: Array) -> None:
            conv = partial(eqx.nn.Conv2d, use_bias=False, key=key)
            self.layers = [
                eqx.nn.Sequential(
                    [
                        conv(channels, out, k, stride, k // 2, groups=groups),
                        eqx.nn.BatchNorm(out, "batch", mode="batch"),
                    ]
                )
                for channels, out, k, stride, groups in convolutions()
            ]
            self.head = eqx.nn.Linear(BLOCKS[-1][1], CLASSES, key=key)

        def __call__(self, x: Array, state: eqx.nn.State) -> tuple[Array, eqx.nn.State]:
            def layer(i: int, x: Array) -> Array:
                nonlocal state
                x, state = self.layers[i](x, state)
                return x

            return self.head(backbone(layer, x).mean((1, 2))), state

    model, state = eqx.nn.make_with_state(MobileNet)(jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)

    def apply(wrap: Wrap, params: Any, state: Any, x: Array) -> Any:
        model = eqx.combine(params, static)
        return wrap(jax.vmap(model, (0, None), (0, None), axis_name="batch"))(x, state)

    return apply, params, state, jnp.moveaxis(images(), -1, 1)


def with_nothing_to_swap() -> Model:
    hidden = [layer for _ in range(3) for layer in (nn.Dense(256), jax.nn.squareplus)]
    model = nn.Sequential([*hidden, partial(jnp.mean, axis=1), nn.Dense(CLASSES)])
    x = images().reshape(BATCH, SIZE, -1)

    def apply(wrap: Wrap, params: Any, state: None, x: Array) -> Any:
        return wrap(model.apply)(params, x), state

    return apply, jax.jit(model.init)(jax.random.key(0), x), None, x


MODELS = {"linen": in_linen, "nnx": in_nnx, "equinox": in_equinox, "nothing": with_nothing_to_swap}


def unwrapped(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def training_step(
    model: Model, wrap: Wrap = unwrapped, wrap_step: Wrap = unwrapped
) -> tuple[Callable[[], Any], str]:
    """A function that runs one step, and its program."""
    apply, *arguments = model

    def loss(params: Any, state: Any, x: Array) -> Any:
        logits, state = apply(wrap, params, state, x)
        return -jnp.mean(jax.nn.log_softmax(logits) * jnp.eye(BATCH, CLASSES)), state

    @jax.jit
    @wrap_step
    def step(params: Any, state: Any, x: Array) -> Any:
        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(params, state, x)
        return value, jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient), state

    return lambda: jax.block_until_ready(step(*arguments)), step.lower(*arguments).as_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    names = parser.parse_args().models
    if not set(names) <= set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    keep_freed_memory()

    print(f"Milliseconds a step; jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print("| model | as it is | model wrapped | step wrapped | speed-up |\n|---|---|---|---|---|")
    for name in names:
        model = MODELS[name]()
        stock, stock_program = training_step(model)
        fast, fast_program = training_step(model, wrap=jaxact.accelerate)
        whole, _ = training_step(model, wrap_step=jaxact.accelerate)
        for step in (fast, whole):
            for ours, theirs in zip(jax.tree.leaves(step()), jax.tree.leaves(stock()), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
        times = best_times({"stock": stock, "fast": fast, "whole": whole}, rounds=8)
        row = " | ".join(f"{seconds * 1e3:.1f}" for seconds in times.values())
        note = " (the same program)" if fast_program == stock_program else ""
        print(f"| {name} | {row} | {times['stock'] / times['fast']:.2f}{note} |", flush=True)


if __name__ == "__main__":
    main()
