"""U-Nets, and Keras's applications."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from programs.common import (
    Job,
    Wrap,
    integers,
    normal,
    program,
    training,
    training_by_recipe,
    whole,
)


@program("U-Net's training, by the recipe (Equinox)")
def _segmentation() -> Job:
    import equinox as eqx

    key = jax.random.key(0)

    def block(inputs: int, outputs: int) -> Any:
        convolution = partial(eqx.nn.Conv2d, kernel_size=3, padding=1, key=key)
        relu = eqx.nn.Lambda(jax.nn.relu)
        layers = [convolution(inputs, outputs), relu, convolution(outputs, outputs), relu]
        return eqx.nn.Sequential(layers)

    model = {
        "down": [block(3, 16), block(16, 32), block(32, 64)],
        "spread": [eqx.nn.ConvTranspose2d(2 * n, n, 2, 2, key=key) for n in (32, 16)],
        "up": [block(64, 32), block(32, 16)],
        "head": eqx.nn.Conv2d(16, 1, 1, key=key),
    }
    params, static = eqx.partition(model, eqx.is_array)

    def forward(model: Any, x: Array) -> Array:
        skips = []
        for down in model["down"][:-1]:
            skips.append(down(x))
            x = eqx.nn.MaxPool2d(2, 2)(skips[-1])
        x = model["down"][-1](x)
        for spread, up in zip(model["spread"], model["up"], strict=True):
            x = up(jnp.concatenate([spread(x), skips.pop()]))
        return model["head"](x)

    def loss(params: Any, x: Array) -> Array:
        y = jax.vmap(partial(forward, eqx.combine(params, static)))(x)
        return jnp.mean((y - x[:, :1]) ** 2)

    return training_by_recipe(lambda wrap: wrap(loss), params, normal(4, 3, 64, 64))


@program("diffusion U-Net's training (Flax)", held_out=True)
def _diffusion() -> Job:
    import flax.linen as nn

    def block(x: Array, width: int) -> Array:
        y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(8)(x)))
        return nn.Dense(width)(x) + nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(8)(y)))

    class UNet(nn.Module):
        @nn.compact
        def __call__(self, x: Array) -> Array:
            skip = block(nn.Conv(32, (3, 3))(x), 32)
            x = block(nn.avg_pool(skip, (2, 2), (2, 2)), 64)
            tokens = nn.GroupNorm(8)(x).reshape(len(x), -1, 64)
            x = x + nn.MultiHeadDotProductAttention(4)(tokens).reshape(x.shape)
            x = jax.image.resize(x, (*skip.shape[:3], 64), "nearest")
            return nn.Conv(3, (3, 3))(block(jnp.concatenate([x, skip], -1), 32))

    def loss(params: Any, x: Array) -> Array:
        return jnp.mean((UNet().apply(params, x) - x) ** 2)

    x = normal(4, 32, 32, 3)
    return training(loss, jax.jit(UNet().init)(jax.random.key(0), x), x)


def _values(variables: Any) -> list[Array]:
    return [variable.value for variable in variables]


def _keras_inference(name: str, batch: int, size: int) -> Job:
    import keras

    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3))
    state = _values(model.trainable_variables), _values(model.non_trainable_variables)
    return whole(
        lambda state, x: model.stateless_call(*state, x)[0], state, normal(batch, size, size, 3)
    )


@program("MobileNetV2 (Keras)")
def _mobilenet() -> Job:
    return _keras_inference("MobileNetV2", 4, 160)


@program("ConvNeXt (Keras)", held_out=True)
def _convnext() -> Job:
    return _keras_inference("ConvNeXtTiny", 2, 128)


@program("MobileNetV3's training, by the recipe (Keras)")
def _keras_training() -> Job:
    import keras

    model = keras.applications.MobileNetV3Small(weights=None, input_shape=(96, 96, 3), classes=10)
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    batch = 128 + 64 * normal(8, 96, 96, 3), integers(10, 8)
    model._symbolic_build(data_batch=batch)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state, method = (
        tuple(map(_values, (*groups, model.metrics_variables))),
        model.compute_loss_and_updates,
    )

    def step(wrap: Wrap, state: Any, batch: Any) -> Any:
        model.compute_loss_and_updates = wrap(method)
        return model.train_step(state, batch)

    return Job(lambda wrap: partial(step, wrap), (state, batch))
