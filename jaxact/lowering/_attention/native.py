"""Attention through its kernels."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxact.lowering._attention.scores import kept_factor, least_kept_draw, with_one_rank
from jaxact.lowering._core.arrays import sum_to_shape
from jaxact.lowering._core.dispatch import Target, first_reason, of_gradient
from jaxact.lowering._native.call import Attribute, call_kernel, native_candidate, unsupported_type
from jaxact.lowering._native.matrix_types import TYPES
from jaxact.shapes._attention import SAVED, AttentionOptions, Operands, scores_shape
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.precision import is_float64
from jaxact.shapes._core.sizes import INT32_MAX, Shape

# With more queries for each key head, vectors across the queries beat vectors along the width.
_MOST_DECODED_ROWS = 4
_MOST_QUERIES_AFTER_A_CACHE = 16


def _arguments(
    x: Operands[Array], options: AttentionOptions
) -> tuple[list[Array], dict[str, Attribute]]:
    """The operands and the attributes of src/problem.h."""
    *_, queries, keys = scores = scores_shape(x.query, x.key)
    operands = [x.query, x.key, x.value]
    attributes: dict[str, Attribute] = {
        "rank": len(scores),
        "scores": scores,
        "key_heads": x.key.shape[-2],
        "width": x.key.shape[-1],
        "value_width": x.value.shape[-1],
        "types": [TYPES.index(a.dtype) for a in operands],
        "left": queries if options.left is None else options.left,
        "right": keys if options.right is None else options.right,
        "scale": options.scale,
    }
    if options.soft_cap is not None:
        attributes["soft_cap"] = options.soft_cap
    if x.seeds is not None:
        attributes["least_kept_draw"] = least_kept_draw(options.dropout_rate)
        attributes["kept_factor"] = kept_factor(options.dropout_rate)
        x = x._replace(seeds=lax.bitcast_convert_type(x.seeds, np.int32))
    for name, operand in with_one_rank(x).optional().items():
        is_float = jnp.issubdtype(operand.dtype, jnp.floating)
        operands.append(operand.astype(np.float32) if is_float else operand)
        attributes[name] = operand.shape
    return operands, attributes


def as_stored(x: Operands[Array], options: AttentionOptions) -> list[Array]:
    """The key and the value in their stored shapes, unless a `vmap` or a shard has resized them."""
    shapes = options.stored or (x.key.shape, x.value.shape)
    pairs = zip((x.key, x.value), shapes, strict=True)
    return [a.reshape(shape) if a.size == math.prod(shape) else a for a, shape in pairs]


def _floats(shapes: Sequence[Shape]) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def _forward(
    kernel: str, x: Operands[Array], *, save: int, options: AttentionOptions
) -> list[Array]:
    operands, attributes = _arguments(x, options)
    rows = x.query.shape[:-1]
    results = _floats([(*rows, x.value.shape[-1]), rows, rows])
    caches = (1, 2) if x.query.shape[-3] <= _MOST_QUERIES_AFTER_A_CACHE else ()
    if caches:
        operands[1:3] = as_stored(x, options)
    y, top, total = call_kernel(kernel, operands, results, caches, **attributes)
    return [y.astype(x.query.dtype), top, total, y][: 1 + save]


def _gradient(
    dy: Array, x: Operands[Array], *saved: Array, wanted: Sequence[str], options: AttentionOptions
) -> list[Array]:
    *leading, _, keys = scores_shape(x.query, x.key)
    shapes = {"query": x.query.shape, "key": x.key.shape, "value": x.value.shape}
    bias = x.bias
    # Without sinks, a softmax does not depend on a bias that is the same for all keys.
    if bias is not None and "bias" in wanted and bias.shape[-1] != 1:
        if bias.shape[-2] == 1:  # Heads that share a bias also share a thread.
            bias = jnp.broadcast_to(bias, (*leading, 1, keys))
        shapes["bias"] = bias.shape
    if x.sinks is not None:
        shapes["sinks"] = x.query.shape[:-1]
    operands, attributes = _arguments(x._replace(bias=bias), options)
    results = call_kernel(
        "attention_grad",
        [*operands, dy, *saved],
        _floats(list(shapes.values())),
        **attributes,
        bias_gradient="bias" in shapes,
    )
    gradients = dict(zip(shapes, results, strict=True))
    if x.sinks is not None:
        gradients["sinks"] = jnp.swapaxes(gradients["sinks"], -1, -2)[..., None]
        gradients.setdefault("bias", -gradients["sinks"])

    def gradient_of(name: str) -> Array:
        operand = getattr(x, name)
        if name not in gradients:
            return jnp.zeros_like(operand)
        return sum_to_shape(gradients[name], operand.shape).astype(operand.dtype)

    return list(map(gradient_of, wanted))


def _declines(
    target: Target, x: Operands[Shaped], *, options: AttentionOptions, **_: object
) -> str | None:
    if is_float64(options.precision):
        return "the precision asks for float64"
    if max(x.query.shape[-3], x.key.shape[-3]) > INT32_MAX:
        return "the kernel counts positions in int32"
    return unsupported_type(x.query.dtype)


def _needs_tiles(target: Target, x: Operands[Shaped], *, save: int, **_: object) -> str | None:
    if save == len(SAVED):
        return "the backward pass needs the tiled kernel's own scores"
    return None if x.seeds is None and x.kept is None else "it has no dropout"


def _has_many_queries(target: Target, x: Operands[Shaped], **_: object) -> str | None:
    rows = x.query.shape[-3] * x.query.shape[-2] // x.key.shape[-2]
    return "there are enough queries to fill a tile" if rows > _MOST_DECODED_ROWS else None


DECODE = native_candidate(
    "decoding_kernel",
    partial(_forward, "attention_decode"),
    first_reason(_declines, _needs_tiles),
    _has_many_queries,
    niche=True,
)
VALUE = native_candidate("tiled_kernel", partial(_forward, "attention"), _declines)
GRADIENT = native_candidate("tiled_kernel", _gradient, of_gradient(_declines))
