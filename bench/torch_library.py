"""The benchmark's operators in PyTorch, behind the interface of libraries.py."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from libraries import Array


class Torch:
    softrelu, tanh, log_sigmoid = map(staticmethod, (F.softplus, torch.tanh, F.logsigmoid))
    hard_swish, dense = map(staticmethod, (F.hardswish, F.linear))
    gelu_tanh = staticmethod(partial(F.gelu, approximate="tanh"))

    def __getattr__(self, name: str) -> Callable[..., Array]:
        return getattr(F, name)

    def vmap(self, fn: Callable[..., Array], x: Array, parts: int, *weights: Array) -> Array:
        if not weights:
            return fn(x)
        return torch.vmap(fn)(x.unflatten(0, (parts, -1)), *weights).flatten(0, 1)

    def scan(self, fn: Callable[[Array], Array], x: Array, parts: int) -> Array:
        return torch.cat([fn(part) for part in x.chunk(parts)])

    def spatial_mean(self, x: Array) -> Array:
        return F.adaptive_avg_pool2d(x, 1).flatten(1)

    def scale_channels(self, x: Array, scale: Array) -> Array:
        return x * scale[..., None, None]

    def conv(self, x: Array, w: Array, stride: int = 1, groups: int = 1) -> Array:
        conv = (F.conv1d, F.conv2d, F.conv3d)[w.ndim - 3]
        return conv(x, w, None, stride, [k // 2 for k in w.shape[2:]], 1, groups)

    def conv_transpose(self, x: Array, w: Array) -> Array:
        return F.conv_transpose2d(x, w, stride=2, padding=1)

    def max_pool(self, x: Array, size: int, stride: int) -> Array:
        return (F.max_pool1d, F.max_pool2d)[x.ndim - 3](x, size, stride, (size - 1) // 2)

    def avg_pool(self, x: Array, size: int, stride: int) -> Array:
        return (F.avg_pool1d, F.avg_pool2d)[x.ndim - 3](x, size, stride, (size - 1) // 2)

    def batch_norm(self, x: Array, scale: Array, bias: Array) -> Array:
        return F.batch_norm(x, None, None, scale, bias, training=True)

    def batch_norm_inference(
        self, x: Array, mean: Array, var: Array, scale: Array, bias: Array
    ) -> Array:
        return F.batch_norm(x, mean, var, scale, bias)

    def layer_norm(self, x: Array, scale: Array, bias: Array) -> Array:
        return F.layer_norm(x, scale.shape, scale, bias)

    def rms_norm(self, x: Array, scale: Array) -> Array:
        return F.rms_norm(x, scale.shape, scale, 1e-6)

    def group_norm(self, x: Array, scale: Array, bias: Array, groups: int) -> Array:
        return F.group_norm(x, groups, scale, bias)

    def lrn(self, x: Array) -> Array:
        return F.local_response_norm(x, 5)
