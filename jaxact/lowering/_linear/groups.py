"""Rearranges the channels of grouped data and kernels."""

import math

import jax.numpy as jnp
from jax import Array


def split_groups(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def merge_groups(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def flatten_taps(kernel: Array) -> Array:
    return kernel.reshape(math.prod(kernel.shape[:-2]), *kernel.shape[-2:])


def swap_channels(kernel: Array, groups: int) -> Array:
    """The kernel that maps each group's outputs back to its inputs."""
    return merge_groups(jnp.swapaxes(split_groups(kernel, groups), -3, -1))


def repeat_channels(x: Array, channels: int) -> Array:
    """Reduces a channel multiplier to 1: output channel j reads input channel j // multiplier."""
    return x if x.shape[-1] == channels else jnp.repeat(x, channels // x.shape[-1], axis=-1)


def sum_channels(dx: Array, channels: int) -> Array:
    """The transpose of `repeat_channels`."""
    return split_groups(dx, channels).sum(-1, promote_integers=False)
