"""The benchmark's operators in jaxact and stock JAX, behind one interface.

Convolutions and pools pad by half the window. `first` says that images are channels-first, which
PyTorch's always are in shape, whatever their memory format.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxact

Array = Any

ACTIVATIONS = [
    *("softrelu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu", "mish", "elu", "log_sigmoid"),
    *("relu", "leaky_relu", "hard_swish"),
]


class StockJax:
    """What Flax computes."""

    _activations: Any = jax.nn

    def __init__(self, first: bool = False) -> None:
        self.first = first

    def __getattr__(self, name: str) -> Callable[..., Array]:
        """The activations and softmaxes that need no translation."""
        return getattr(self._activations, name)

    def softrelu(self, x: Array) -> Array:
        return self._activations.softplus(x)

    def gelu(self, x: Array) -> Array:
        return self._activations.gelu(x, approximate=False)

    def gelu_tanh(self, x: Array) -> Array:
        return self._activations.gelu(x, approximate=True)

    def vmap(self, fn: Callable[..., Array], x: Array, parts: int, *weights: Array) -> Array:
        y = jax.vmap(fn)(x.reshape(parts, -1, *x.shape[1:]), *weights)
        return y.reshape(-1, *y.shape[2:])

    def scan(self, fn: Callable[[Array], Array], x: Array, parts: int) -> Array:
        y = lax.map(fn, x.reshape(parts, -1, *x.shape[1:]))
        return y.reshape(-1, *y.shape[2:])

    def spatial_mean(self, x: Array) -> Array:
        return x.mean((1, 2))

    def scale_channels(self, x: Array, scale: Array) -> Array:
        return x * scale[:, None, None]

    def dense(self, x: Array, w: Array, b: Array) -> Array:
        return x @ w + b

    def conv(self, x: Array, w: Array, stride: int = 1, groups: int = 1) -> Array:
        space = "DHW"[5 - w.ndim :]
        data, kernel = (f"NC{space}", f"OI{space}") if self.first else (f"N{space}C", f"{space}IO")
        padding = [(k // 2, k // 2) for k in (w.shape[2:] if self.first else w.shape[:-2])]
        return lax.conv_general_dilated(
            x, w, (stride,) * len(space), padding, None, None, (data, kernel, data), groups
        )

    def conv_transpose(self, x: Array, w: Array) -> Array:
        numbers = ("NCHW", "OIHW", "NCHW") if self.first else None
        return lax.conv_transpose(x, w, (2, 2), "SAME", None, numbers, transpose_kernel=True)

    def _pool(self, x: Array, start: float, combine: Any, size: int, stride: int) -> Array:
        def full(spatial: Any, other: Any) -> tuple[Any, ...]:
            space = (spatial,) * (x.ndim - 2)
            return (other, other, *space) if self.first else (other, *space, other)

        padding = full(((size - 1) // 2,) * 2, (0, 0))
        return lax.reduce_window(x, start, combine, full(size, 1), full(stride, 1), padding)

    def max_pool(self, x: Array, size: int, stride: int) -> Array:
        return self._pool(x, -jnp.inf, lax.max, size, stride)

    def avg_pool(self, x: Array, size: int, stride: int) -> Array:
        return self._pool(x, 0.0, lax.add, size, stride) / size ** (x.ndim - 2)

    def _normalize(self, x: Array, axes: tuple[int, ...], scale: Array, bias: Array) -> Array:
        wide = x.astype(jnp.float32)
        mean = wide.mean(axes, keepdims=True)
        var = jnp.maximum((wide * wide).mean(axes, keepdims=True) - mean * mean, 0)
        return ((wide - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias).astype(x.dtype)

    def batch_norm(self, x: Array, scale: Array, bias: Array) -> Array:
        if self.first:
            return self._normalize(x, (0, 2, 3), scale[:, None, None], bias[:, None, None])
        return self._normalize(x, (0, 1, 2), scale, bias)

    def batch_norm_inference(
        self, x: Array, mean: Array, var: Array, scale: Array, bias: Array
    ) -> Array:
        return (x - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias

    def layer_norm(self, x: Array, scale: Array, bias: Array) -> Array:
        return self._normalize(x, (-1,), scale, bias)

    def rms_norm(self, x: Array, scale: Array) -> Array:
        wide = x.astype(jnp.float32)
        factor = lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * scale
        return (wide * factor).astype(x.dtype)

    def group_norm(self, x: Array, scale: Array, bias: Array, groups: int) -> Array:
        if self.first:
            grouped, axes = x.reshape(len(x), groups, -1, *x.shape[2:]), (2, 3, 4)
            parameters = (p.reshape(groups, -1, 1, 1) for p in (scale, bias))
        else:
            grouped, axes = x.reshape(*x.shape[:-1], groups, -1), (1, 2, 4)
            parameters = (p.reshape(groups, -1) for p in (scale, bias))
        return self._normalize(grouped, axes, *parameters).reshape(x.shape)

    def lrn(self, x: Array) -> Array:
        squares = lax.reduce_window(x * x, 0.0, lax.add, (1, 1, 1, 5), (1,) * 4, "SAME")
        return x / (1 + 1e-4 / 5 * squares) ** 0.75


class Jaxact(StockJax):
    _activations = jaxact
    dense, layer_norm, rms_norm = map(
        staticmethod, (jaxact.dense, jaxact.layer_norm, jaxact.rms_norm)
    )
    batch_norm_inference = staticmethod(jaxact.batch_norm_inference)

    @property
    def layout(self) -> str:
        return "channels_first" if self.first else "channels_last"

    def spatial_mean(self, x: Array) -> Array:
        return jaxact.adaptive_avg_pool(x, (1, 1))[:, 0, 0]

    def conv(self, x: Array, w: Array, stride: int = 1, groups: int = 1) -> Array:
        padding = [k // 2 for k in (w.shape[2:] if self.first else w.shape[:-2])]
        return jaxact.conv(x, w, stride=stride, padding=padding, groups=groups, layout=self.layout)

    def conv_transpose(self, x: Array, w: Array) -> Array:
        return jaxact.conv_transpose(x, w, stride=2, padding="SAME", layout=self.layout)

    def max_pool(self, x: Array, size: int, stride: int) -> Array:
        return jaxact.max_pool(
            x, (size,) * (x.ndim - 2), stride=stride, padding=(size - 1) // 2, layout=self.layout
        )

    def avg_pool(self, x: Array, size: int, stride: int) -> Array:
        return jaxact.avg_pool(
            x, (size,) * (x.ndim - 2), stride=stride, padding=(size - 1) // 2, layout=self.layout
        )

    def batch_norm(self, x: Array, scale: Array, bias: Array) -> Array:
        return jaxact.batch_norm(x, scale, bias, axis=1 if self.first else -1)[0]

    def group_norm(self, x: Array, scale: Array, bias: Array, groups: int) -> Array:
        return jaxact.group_norm(x, groups, scale, bias, layout=self.layout)

    def lrn(self, x: Array) -> Array:
        return jaxact.lrn(x, 5)
