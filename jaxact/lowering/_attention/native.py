"""Attention through its kernels."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._attention.operands import Operands
from jaxact.lowering._core.arrays import sum_to_shape, to_rank
from jaxact.lowering._core.dispatch import Target, first_reason
from jaxact.lowering._native.call import (
    Attribute,
    call_kernel,
    in_kernel_type,
    is_bfloat16,
    native_candidate,
    unsupported_type,
)
from jaxact.shapes._attention import AttentionOptions, is_given, scores_shape
from jaxact.shapes._core.operands import Shaped
from jaxact.shapes._core.precision import is_float64
from jaxact.shapes._core.sizes import INT32_MAX, Shape

# With more queries for each key head, vectors across the queries beat vectors along the width.
_MOST_DECODED_ROWS = 4


def _arguments(x: Operands, options: AttentionOptions) -> tuple[list[Array], dict[str, Attribute]]:
    """The operands and the attributes of src/problem.h."""
    *batch, _, queries, keys = scores = scores_shape(x.query, x.key)
    operands = in_kernel_type(x.query, x.key, x.value)
    for lengths, full in ((x.query_lengths, queries), (x.key_lengths, keys)):
        per_example = lengths[..., 0, 0, 0] if is_given(lengths) else np.int32(full)
        operands.append(jnp.broadcast_to(per_example, batch))
    attributes: dict[str, Attribute] = {
        "rank": len(scores),
        "scores": scores,
        "key_heads": x.key.shape[-2],
        "width": x.key.shape[-1],
        "value_width": x.value.shape[-1],
        "left": queries if options.left is None else options.left,
        "right": keys if options.right is None else options.right,
        "scale": options.scale,
        "bfloat16": is_bfloat16(x.query),
    }
    for name, operand in (("bias", x.bias.astype(np.float32)), ("mask", x.mask)):
        if is_given(operand):
            operands.append(to_rank(operand, len(scores)))
            attributes[name] = operands[-1].shape
    return operands, attributes


def _floats(*shapes: Shape) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def _decode(*arrays: Array, save: bool, options: AttentionOptions) -> list[Array]:
    x = Operands(*arrays)
    operands, attributes = _arguments(x, options)
    results = _floats((*x.query.shape[:-1], x.value.shape[-1]))
    (y,) = call_kernel("attention_decode", operands, results, **attributes)
    return [y.astype(x.query.dtype)]


def _value(*arrays: Array, save: bool, options: AttentionOptions) -> list[Array]:
    x = Operands(*arrays)
    operands, attributes = _arguments(x, options)
    rows = x.query.shape[:-1]
    results = _floats((*rows, x.value.shape[-1]), rows, rows)
    y, top, total = call_kernel("attention", operands, results, **attributes)
    return [y.astype(x.query.dtype), y, top, total] if save else [y.astype(x.query.dtype)]


def _gradient(
    dy: Array, *arrays: Array, wanted: Sequence[int], options: AttentionOptions
) -> list[Array]:
    given, saved = Operands(*arrays[:-3]), arrays[-3:]
    *leading, _, keys = scores_shape(given.query, given.key)
    bias = given.bias
    # A softmax does not depend on a bias that is the same for all keys.
    has_dbias = Operands._fields.index("bias") in wanted and bias.shape[-1:] not in [(), (1,)]
    if has_dbias and bias.shape[-2] == 1:  # Heads that share a bias also share a thread.
        bias = jnp.broadcast_to(bias, (*leading, 1, keys))
    operands, attributes = _arguments(given._replace(bias=bias), options)
    dquery, dkey, dvalue, *dbias = call_kernel(
        "attention_grad",
        [*operands, dy.astype(operands[0].dtype), *saved],
        _floats(given.query.shape, given.key.shape, given.value.shape, *[bias.shape] * has_dbias),
        **attributes,
        bias_gradient=has_dbias,
    )
    summed = sum_to_shape(dbias[0], given.bias.shape) if has_dbias else jnp.zeros_like(given.bias)
    gradients = dquery, dkey, dvalue, summed
    return [gradients[i].astype(given[i].dtype) for i in wanted]


def _declines(
    target: Target, query: Shaped, key: Shaped, *_: Shaped, options: AttentionOptions, **__: object
) -> str | None:
    if is_float64(options.precision):
        return "the precision asks for float64"
    if max(query.shape[-3], key.shape[-3]) > INT32_MAX:
        return "the kernel counts positions in int32"
    return unsupported_type(query.dtype)


def _gradient_declines(target: Target, dy: Shaped, *arrays: Shaped, **params: Any) -> str | None:
    return _declines(target, *arrays, **params)


def _is_training(target: Target, *_: Shaped, save: bool, **__: object) -> str | None:
    return "the backward pass needs the tiled kernel's own scores" if save else None


def _has_many_queries(
    target: Target, query: Shaped, key: Shaped, *_: Shaped, **__: object
) -> str | None:
    rows = query.shape[-3] * query.shape[-2] // key.shape[-2]
    return "there are enough queries to fill a tile" if rows > _MOST_DECODED_ROWS else None


DECODE = native_candidate(
    "decoding_kernel", _decode, first_reason(_declines, _is_training), _has_many_queries, niche=True
)
VALUE = native_candidate("tiled_kernel", _value, _declines)
GRADIENT = native_candidate("tiled_kernel", _gradient, _gradient_declines)
