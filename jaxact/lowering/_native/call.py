"""How a candidate calls a kernel, and what no kernel takes."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla
from jax.typing import DTypeLike

from jaxact import _compat
from jaxact.lowering._core.dispatch import (
    CPU,
    Candidate,
    Declines,
    Formula,
    Target,
    accepts_all,
    first_reason,
)
from jaxact.lowering._core.setting import lowered_primitive
from jaxact.lowering._native import library, machine
from jaxact.shapes._core.operands import Shaped

Attribute: TypeAlias = library.Attribute

# A call takes a microsecond or two, and stops XLA from compiling a small loop as one piece.
_LEAST_VALUES = 2**7
# A float32 copy of so many stays in the cache.
_LONGEST_WIDENED_ROW = 2**15


def native_candidate(
    name: str,
    run: Formula,
    declines: Declines,
    loses: Declines = accepts_all,
    *,
    niche: bool = False,
) -> Candidate:
    """A candidate whose `run` calls a kernel. It also declines wherever none can run."""
    declines = first_reason(_needs_stablehlo, declines)
    return Candidate(name, run, CPU, declines, loses, niche, native=True, why_missing=_why_missing)


def _needs_stablehlo(target: Target, *_: Shaped, **__: object) -> str | None:
    if target.exported:
        return "an exported program must run without jaxact"
    if target.partitioned and target.explicit:
        return "the call is sharded along an axis that a kernel needs whole"
    if target.partitioned:
        return "the program is sharded automatically; kernels run inside shard_map"
    return None


def _why_missing() -> str | None:
    return library.status().problem


class _Kernel(NamedTuple):
    name: str
    is_elementwise: bool = False
    caches: Collection[int] = ()


def call_kernel(
    kernel: str,
    operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    caches: Collection[int] = (),
    /,
    **attributes: Attribute,
) -> list[Array]:
    """Calls the C++ kernel of that name, which must read exactly these attributes.

    The operands in the places `caches` keep their very shapes, since XLA would copy them else.
    """
    return _mappable(_Kernel(kernel, caches=caches), results, attributes)(*operands)


def call_elementwise(kernel: str, operands: Sequence[Array], **attributes: Attribute) -> Array:
    """The same for a kernel whose one result is like its operands, and may overwrite them."""
    result = ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
    return _mappable(_Kernel(kernel, is_elementwise=True), [result], attributes)(*operands)[0]


def _mappable(
    kernel: _Kernel,
    results: Sequence[ShapeDtypeStruct],
    attributes: Mapping[str, Attribute],
    mapped: Sequence[bool] = (),
) -> Callable[..., list[Array]]:
    """The call as a function under which a `vmap` is still one call, by src/mapped.h.

    `mapped` says which operands already have a leading axis of examples, as the results then do.
    """

    attributes = {**attributes, "threads": machine.current().cores}

    @custom_vmap
    def call(*operands: Array) -> list[Array]:
        if not mapped:
            return _call(kernel, operands, results, attributes)
        mapping = {"examples": results[0].shape[0], "mapped": mapped}
        return _call(kernel, operands, results, {**attributes, **mapping})

    @call.def_vmap
    def over_examples(
        size: int, has_axis: Sequence[bool], *operands: Array
    ) -> tuple[list[Array], list[bool]]:
        wide = [ShapeDtypeStruct((size, *x.shape), x.dtype) for x in results]
        if not mapped:
            return _mappable(kernel, wide, attributes, has_axis)(*operands), [True] * len(wide)
        examples = (size, results[0].shape[0])
        merged = map(partial(_merge_examples, examples), operands, has_axis, mapped)
        flat = [ShapeDtypeStruct((math.prod(examples), *x.shape[2:]), x.dtype) for x in wide]
        either = list(map(operator.or_, has_axis, mapped))
        outputs = _mappable(kernel, flat, attributes, either)(*merged)
        return [y.reshape(x.shape) for y, x in zip(outputs, wide, strict=True)], [True] * len(wide)

    return call


def _merge_examples(examples: tuple[int, int], x: Array, outer: bool, inner: bool) -> Array:
    """An operand that has a leading axis for either of two `vmap`s, with one for both."""
    if not outer and not inner:
        return x
    x = jnp.expand_dims(x, [axis for axis, has in enumerate((outer, inner)) if not has])
    return jnp.broadcast_to(x, (*examples, *x.shape[2:])).reshape(-1, *x.shape[2:])


def _call(
    kernel: _Kernel,
    operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    attributes: Mapping[str, Attribute],
) -> list[Array]:
    loaded = library.loaded()
    threads = machine.current().cores
    scratch_bytes = loaded.scratch_bytes(kernel.name, library.Encoded.of(attributes), threads)
    from_xla = scratch_bytes > loaded.handler_scratch_bytes
    scratch = [ShapeDtypeStruct((scratch_bytes,), np.uint8)] if from_xla else []
    # The reshapes would cost an elementwise kernel more copies than they spare it.
    squeeze = (lambda x: x) if kernel.is_elementwise else _squeeze
    squeezed = [jax.eval_shape(squeeze, result) for result in results]
    outputs = _custom_call(lowered_primitive.get()).bind(
        *(x if i in kernel.caches else squeeze(x) for i, x in enumerate(operands)),
        kernel=kernel,
        results=tuple(ShapeDtypeStruct(y.shape, y.dtype) for y in (*squeezed, *scratch)),
        attributes=_Attributes(attributes),
    )
    return [y.reshape(result.shape) for y, result in zip(outputs, results, strict=False)]


class _Attributes(dict[str, Attribute]):
    """A primitive's parameter must have a hash."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)  # Unlike `==`, it tells 0.0 from -0.0 and from 0.


@functools.cache
def _custom_call(name: str) -> Primitive:
    """`jax.ffi.ffi_call` under another name. The profiler shows a call as its primitive's name."""

    def types(*operands: ShapedArray, results: Sequence[ShapeDtypeStruct], **_: object) -> object:
        return [ShapedArray(y.shape, y.dtype) for y in results]

    def lower(ctx: Any, *values: Any, kernel: _Kernel, attributes: _Attributes, **_: object) -> Any:
        given = {
            "kernel": kernel.name,
            "digest": library.source_digest(),
            **library.Encoded.of(attributes)._asdict(),
        }
        # XLA takes an alias as an order, and first copies an operand that it may not overwrite.
        in_place = (
            kernel.is_elementwise and len(values) == 1 and _compat.donates_all_like(ctx, values[0])
        )
        call = jax.ffi.ffi_lowering(
            f"jaxact_{kernel.name}", operand_output_aliases={0: 0} if in_place else {}
        )
        return call(ctx, *values, **given)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    mlir.register_lowering(primitive, lower)
    return primitive


def _squeeze(x: Array) -> Array:
    """XLA may give inner axes of size 1 another place in the layout, and then copy the array.

    A batch of 1 stays, since a reshape keeps the next operation from working in place.
    """
    return jnp.squeeze(x, [axis for axis in range(1, x.ndim) if x.shape[axis] == 1])


def is_tiny(target: Target, x: Shaped, *_: Shaped, **__: object) -> str | None:
    """The `loses` of a kernel whose work goes with the size of its first operand."""
    values = target.examples * math.prod(x.shape)
    return "so few values do not repay a kernel's call" if values < _LEAST_VALUES else None


def in_kernel_type(*operands: Array) -> list[Array]:
    """The operands in one type that kernels read: bfloat16 if all have it, else float32.

    A lone row is widened too. If its result is bfloat16, XLA's loop that stacks it is scalar.
    """
    is_lone_row = all(x.size == max(x.shape, default=1) <= _LONGEST_WIDENED_ROW for x in operands)
    if all(map(is_bfloat16, operands)) and not is_lone_row:
        return list(operands)
    return [x.astype(np.float32) for x in operands]


def is_bfloat16(x: Array) -> bool:
    return x.dtype == jnp.bfloat16


def unsupported_type(*dtypes: DTypeLike) -> str | None:
    others = {str(t) for t in dtypes if t not in (np.float32, np.float16, jnp.bfloat16)}
    return f"kernels do not take {', '.join(sorted(others))}" if others else None
