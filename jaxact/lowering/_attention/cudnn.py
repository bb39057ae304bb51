"""Attention through cuDNN's fused kernel, which takes half precision.

That kernel lets a masked NaN through, and gives a query with no key the mean of all values. So it
runs only if all operands turn out to be finite, and such queries are then set to zero.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxact.lowering._attention.scores import allowed_pairs, sees_a_key
from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._core.dispatch import Target
from jaxact.shapes._attention import AttentionOptions, Operands, scores_shape
from jaxact.shapes._core.dtypes import is_half
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.sizes import is_static

# Testing the operands makes the host wait for the card, which takes as long as moving this many.
_LEAST_SCORES = 2**22
# Compute capabilities. JAX's own checks admit cards and widths that cuDNN then refuses.
_AMPERE, _HOPPER = 8, 9
_WIDEST_HEAD_BUT_ON_HOPPER = 128

fused_kernel = partial(jax.nn.dot_product_attention, implementation="cudnn")


def _with_one_batch_axis(a: Array, x: Operands[Array]) -> Array:
    a = to_rank(a, x.query.ndim)
    if any(size != 1 for size in a.shape[:-3]):
        a = jnp.broadcast_to(a, (*x.query.shape[:-3], *a.shape[-3:]))
    return a.reshape(-1, *a.shape[-3:])


def attention(x: Operands[Array], *, options: AttentionOptions) -> Array:
    query, key, value = (_with_one_batch_axis(a, x) for a in (x.query, x.key, x.value))
    allowed = allowed_pairs(x, options)
    # The kernel applies a causal window itself. All else that rules pairs out becomes its mask.
    is_causal = options.right == 0 and query.shape[1] == key.shape[1] and (options.left or 0) >= 0
    others = allowed_pairs(x, options._replace(left=None, right=None)) if is_causal else allowed
    if others is not None and allowed is not None:
        # On Hopper, a row that is masked whole can put NaN in the query's gradient.
        others |= ~allowed.any(-1, keepdims=True)
        whole = jnp.broadcast_to(others, (*others.shape[:-2], query.shape[1], key.shape[1]))
        others = _with_one_batch_axis(whole, x)
    y = fused_kernel(
        query,
        key,
        value,
        mask=others,
        scale=options.scale,
        is_causal=is_causal,
        local_window_size=(options.left, 0) if is_causal and options.left is not None else None,
    ).reshape(x.query.shape)
    return y if others is None or allowed is None else jnp.where(sees_a_key(allowed), y, 0)


def are_finite(x: Operands[Array]) -> Array:
    """Whether the kernel may run on these queries, keys and values."""
    return jnp.stack([jnp.isfinite(a).all() for a in (x.query, x.key, x.value)]).all()


def _generations() -> set[int]:
    """The major compute capabilities of this machine's cards."""
    cards = (device for device in jax.local_devices() if device.platform == "gpu")
    return {int(card.compute_capability.partition(".")[0]) for card in cards}


def declines(
    target: Target, x: Operands[Shaped], *, options: AttentionOptions, **_: object
) -> str | None:
    query, key, value = x.query, x.key, x.value
    if not is_half(query.dtype):
        return "cuDNN's attention takes half precision only"
    if options.precision != lax.Precision.DEFAULT:
        return "cuDNN rounds the weights to half precision"
    if x.bias is not None:
        return "cuDNN rounds a bias to half precision"
    if options.soft_cap is not None or x.optional().keys() & {"sinks", "seeds", "kept"}:
        return "JAX gives cuDNN no soft cap or sinks, and its dropout would be another"
    if key.shape != value.shape:
        return "JAX gives cuDNN only values as wide as the keys"
    if target.exported or target.partitioned or target.examples > 1:
        return "the call is exported, sharded automatically or mapped"
    if not is_static(*query.shape, *key.shape):
        return "a size is symbolic"
    generations = _generations()
    if any(generation < _AMPERE for generation in generations):
        return "cuDNN's attention needs an Ampere card or a later one"
    if query.shape[-1] > _WIDEST_HEAD_BUT_ON_HOPPER and generations != {_HOPPER}:
        return "only on Hopper does every cuDNN have gradients for such wide heads"

    def pullback(x: Operands[Array]) -> object:
        def of_heads(query: Array, key: Array, value: Array) -> Array:
            return attention(x._replace(query=query, key=key, value=value), options=options)

        y, back = jax.vjp(of_heads, x.query, x.key, x.value)
        return back(y)

    structs = (None if a is None else ShapeDtypeStruct(a.shape, a.dtype) for a in x)
    try:
        jax.eval_shape(pullback, Operands(*structs))
    except (RuntimeError, ValueError) as error:
        return f"JAX does not offer cuDNN for this call: {error}"
    return None


def loses(target: Target, x: Operands[Shaped], **_: object) -> str | None:
    few = np.prod(scores_shape(x.query, x.key)) < _LEAST_SCORES
    return "so few scores do not repay testing the operands" if few else None
