"""Makes `jax.checkpoint`'s policies, which know only JAX's products, see jaxact's too."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import Recompute
from jax.core import ShapedArray
from jax.extend.core import Primitive, primitives

from jaxact import _compat
from jaxact.primitives._attention.operators import attention
from jaxact.primitives._linear import narrow, operators
from jaxact.shapes._core.geometry import Geometry
from jaxact.shapes._linear import Layer

# `(primitive, *operands, **params)`, which says whether to save, recompute or offload the result.
Policy: TypeAlias = Callable[..., Any]


def _primitives(*kinds: operators.Products) -> set[Primitive]:
    members = ((one.forward, one.data_gradient, one.kernel_gradient) for one in kinds)
    return {operator.primitive for each in members for operator in each}


_DENSE = {*_primitives(operators.dense), narrow.dense.primitive}
_CONVOLUTIONS = _primitives(operators.conv)


def checkpoint_policy(policy: Policy | None) -> Policy | None:
    """The same policy for `jax.checkpoint`, under which jaxact's products count as JAX's.

    `dense` counts as a `dot_general`, the convolutions as a `conv_general_dilated`, and attention
    as a `dot_general` with batch axes. `accelerate` does this for the checkpoints that it enters.

    Args:
      policy: one such as `jax.checkpoint_policies.dots_saveable`, or None.

    Returns:
      A policy to pass to `jax.checkpoint`, or None for None.

    Raises:
      TypeError: if `policy` is neither callable nor None.

    Examples:
      >>> policy = jaxact.checkpoint_policy(jax.checkpoint_policies.dots_saveable)
      >>> def layer(w):
      ...     return jnp.sin(jaxact.dense(jnp.ones((5, 3)), w))
      >>> layer = jax.checkpoint(layer, policy=policy)
      >>> print([x.shape for x in jax.tree.leaves(jax.vjp(layer, jnp.ones((3, 2)))[1])])
      [(5, 2)]
    """
    if policy is not None and not callable(policy):
        raise TypeError(
            f"checkpoint_policy: policy must be callable, got {policy!r}. Pass one such as "
            "jax.checkpoint_policies.dots_saveable."
        )
    # JAX knows these by their identity, and they treat all operations alike.
    alike = (jax.checkpoint_policies.everything_saveable, jax.checkpoint_policies.nothing_saveable)
    return policy if policy in (None, *alike) or isinstance(policy, _Policy) else _Policy(policy)


def saved_products(policy: Policy | None) -> list[Literal["dense", "attention", "conv"]]:
    """The families of products that a policy keeps while it recomputes other results."""
    wrapped = checkpoint_policy(policy)
    if not isinstance(wrapped, _Policy):
        return []
    x = ShapedArray((2, 2), np.dtype(np.float32))
    pointwise = Layer(Geometry((1,), (1,), (1,), (1,), (1,), ((0, 0),)), 2, 2)
    answers: dict[Literal["dense", "attention", "conv"], Any] = {
        "dense": wrapped.of_product(x, x, (1, 0), batch=()),
        "attention": wrapped.of_product(x, x, (1, 1), batch=(0,)),
        "conv": wrapped.of_convolution([x, x], pointwise),
    }
    return [family for family, answer in answers.items() if answer not in (False, Recompute)]


@dataclasses.dataclass(frozen=True)
class _Policy:
    original: Policy

    def __call__(self, primitive: Primitive, *operands: ShapedArray, **params: Any) -> Any:
        own, own_params = _compat.without_custom_jvp(primitive, params)
        if own in _DENSE:
            return self._of_dense(operands, own_params)
        if own in _CONVOLUTIONS:
            return self.of_convolution(operands, own_params["layer"])
        if own is attention.primitive:
            query, key = operands[:2]
            return self.of_product(query, key, (query.ndim - 1, key.ndim - 1), batch=(0,))
        return self.original(primitive, *operands, **params)

    def _of_dense(self, operands: Sequence[ShapedArray], params: Mapping[str, Any]) -> Any:
        x, matrix = operands[:2]
        # As in JAX, a `vmap` over both the data and the weights gives a batch axis.
        is_batched = any(all(level[:2]) for level in params["vmaps"].levels)
        return self.of_product(x, matrix, (x.ndim - 1, matrix.ndim - 2), (0,) * is_batched)

    def of_product(
        self, a: ShapedArray, b: ShapedArray, summed: tuple[int, ...], batch: tuple[int, ...]
    ) -> Any:
        numbers = (summed[:1], summed[1:]), (batch, batch)
        return self.original(primitives.dot_general_p, a, b, dimension_numbers=numbers, **_COMMON)

    def of_convolution(self, operands: Sequence[ShapedArray], layer: Layer) -> Any:
        geometry, rank = layer.geometry, layer.geometry.rank
        batch = math.prod(geometry.batch(operands[0].shape))
        data = (0, rank + 1, *range(1, rank + 1))
        return self.original(
            primitives.conv_general_dilated_p,
            ShapedArray((batch, *geometry.inputs, layer.in_channels), operands[0].dtype),
            ShapedArray(layer._replace(outputs_first=False).kernel_shape, operands[1].dtype),
            window_strides=geometry.stride,
            padding=geometry.lax_padding,
            lhs_dilation=(1,) * rank,
            rhs_dilation=geometry.dilation,
            dimension_numbers=lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data),
            feature_group_count=layer.groups,
            batch_group_count=1,
            **_COMMON,
        )


_COMMON = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
