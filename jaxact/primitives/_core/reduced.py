"""Operands that are reduced or unreduced along a mesh axis.

An unreduced array is a sum that is yet to be taken: each device holds one term. No operator takes
one. A reduced array is the same on every device, and its cotangent is unreduced, which lets the
caller put off a gradient's all-reduce.

Few of JAX's operations take a reduced array together with any other, so each operator's program
is wrapped in `accepts_reduced`, and works on ordinary arrays:

- Inside `shard_map` a reduced operand is cast to varying. The transpose of that cast moves no data.
- Under explicit sharding it is resharded, and the transpose of that follows an all-reduce. To avoid
  it, a program asks to get the operand as it is. It then applies `spread`, or passes it to a
  primitive whose transposition uses `sum_over_shards`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from jaxact import _compat
from jaxact.lowering._core.setting import is_inline
from jaxact.primitives._core.avals import Partition, cast_to_varying, mesh_axes, shard_like
from jaxact.shapes._core.sizes import Shape, is_empty

_P = ParamSpec("_P")
_T = TypeVar("_T")
_MeshAxes = frozenset[Hashable]


def accepts_reduced(
    name: str, *, as_they_are: Collection[str] = (), like_data: bool = True
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Makes a program take reduced operands and refuse unreduced ones. Apply `jit` on top of it.

    Args:
      name: the operator's, for messages. It is formatted with the program's arguments.
      as_they_are: the arguments that stay reduced under explicit sharding.
      like_data: whether results are reduced where the first argument is, as with JAX's elementwise
        operations. Otherwise they are never reduced, as with `jnp.dot`.
    """

    def decorate(program: Callable[_P, _T]) -> Callable[_P, _T]:
        signature = inspect.signature(program)

        @functools.wraps(program)
        def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            operands = _types((args, kwargs))
            if not any(is_reduced(x) or _compat.unreduced_axes(x) for x in operands):
                return program(*args, **kwargs)
            call = signature.bind(*args, **kwargs)
            refuse_unreduced(name.format(**call.arguments), operands)
            data = _types(args[0]) if like_data else []
            for key, value in call.arguments.items():
                if any(map(is_reduced, _types(value))):
                    enter = functools.partial(_enter, as_it_is=key in as_they_are)
                    call.arguments[key] = jax.tree.map(enter, value)
            leave = functools.partial(
                _leave,
                reduced=_union(_compat.reduced_axes, data),
                varying=_union(_compat.varying_axes, operands),
            )
            return jax.tree.map(leave, program(*call.args, **call.kwargs))

        return run

    return decorate


def is_reduced(aval: ShapedArray) -> bool:
    return bool(_compat.reduced_axes(aval))


def refuse_unreduced(name: str, operands: Sequence[ShapedArray]) -> None:
    for x in operands:
        if axes := _ordered(_compat.unreduced_axes(x)):
            cure = (
                f"jax.lax.psum(operand, {axes})"
                if set(axes) <= set(x.sharding.mesh.manual_axes)
                else f"jax.sharding.reshard(operand, jax.{PartitionSpec(*_compat.partitions(x))})"
            )
            raise TypeError(
                f"{name}: an operand of shape {x.shape} is unreduced along the mesh axes {axes}, "
                f"so each device holds only one term of a sum. Take the sum first, with {cure}."
            )


def _types(tree: object) -> list[ShapedArray]:
    return [jax.typeof(x) for x in jax.tree.leaves(tree) if isinstance(x, Array)]


def _union(axes_of: Callable[[ShapedArray], _MeshAxes], avals: Sequence[ShapedArray]) -> _MeshAxes:
    return frozenset().union(*map(axes_of, avals))


def _ordered(axes: Collection[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(axes, key=str))


def _manual(axes: _MeshAxes, aval: ShapedArray) -> _MeshAxes:
    return axes & set(aval.sharding.mesh.manual_axes)


def _enter(x: Any, as_it_is: bool) -> Any:
    if not isinstance(x, Array):
        return x
    aval = jax.typeof(x)
    if manual := _manual(_compat.reduced_axes(aval), aval):
        x = _retype.bind(x, varying=_compat.varying_axes(aval) | manual)
    return x if as_it_is else replicated(x)


def _leave(y: Array, reduced: _MeshAxes, varying: _MeshAxes) -> Array:
    """A result, `varying` only where an operand was, and `reduced` where it is not split."""
    aval = jax.typeof(y)
    own, manual = _compat.varying_axes(aval), _manual(reduced, aval)
    if (own | manual) - varying:
        y = cast_to_varying(y, manual - varying - own)
        y = _retype.bind(y, varying=own & varying, reduced=manual - varying)
    return _reduced_along(y, reduced - manual - mesh_axes(*_compat.partitions(aval)))


# Inside `shard_map`.

# `lax.pcast` cannot declare that a varying array is the same on all devices, and under `vmap` it
# casts neither from reduced nor to unreduced.
_retype = _compat.define_manual_cast("jaxact_retype")


def _retype_transpose(cotangent: Array, x: ad.UndefinedPrimal, **_: object) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    given = jax.typeof(cotangent)
    marked = _compat.reduced_axes(given) | _compat.unreduced_axes(given)
    invariant = _compat.varying_axes(x.aval) - _compat.varying_axes(given) - marked
    cotangent = _retype.bind(
        cotangent,
        varying=_compat.varying_axes(x.aval) - invariant,
        reduced=_compat.reduced_axes(x.aval),
        unreduced=_compat.unreduced_axes(x.aval),
    )
    if invariant:  # The devices' cotangents will be added up, so only one may have it.
        cotangent = jnp.where(lax.axis_index(_ordered(invariant)) == 0, cotangent, 0)
    return [cotangent]


ad.deflinear2(_retype, _retype_transpose)
batching.defvectorized(_retype)


# Under explicit sharding.


def replicated(x: Array) -> Array:
    """`x`, replicated along the axes where it was reduced."""
    return _reduced_along(x, frozenset())


def _reduced_along(x: Array, axes: _MeshAxes) -> Array:
    aval = jax.typeof(x)
    return shard_like(x, aval.update(sharding=_sharding(aval, _compat.partitions(aval), axes)))


def _sharding(
    aval: ShapedArray, partitions: Sequence[Partition], reduced: _MeshAxes = frozenset()
) -> NamedSharding:
    return NamedSharding(aval.sharding.mesh, PartitionSpec(*partitions, reduced=reduced))


def spread(parameter: Array, x: Array, shape: Shape | None = None) -> Array:
    """A parameter that broadcasts against x, as an ordinary array.

    A reduced one is repeated along the axes of x that are split over its mesh axes. The transpose
    of that is a sum that stays on each device. If the parameter first needs axes of size 1 in other
    places, `shape` gives it those, at x's rank.
    """
    aval = jax.typeof(parameter)
    reduced = _compat.reduced_axes(aval)
    if not reduced and shape is not None and is_inline():  # K-FAC knows only this spelling.
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        return lax.broadcast_in_dim(parameter.reshape([shape[axis] for axis in kept]), shape, kept)
    if not reduced:
        return parameter if shape is None else parameter.reshape(shape)
    sizes = list((1,) * (x.ndim - aval.ndim) + aval.shape if shape is None else shape)
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    own = [p for p, size in zip(_compat.partitions(aval), aval.shape, strict=True) if size != 1]
    # JAX cannot transpose twice the broadcast of a reduced array that has axes of size 1.
    parameter = lax.reshape(
        parameter, [sizes[axis] for axis in kept], out_sharding=_sharding(aval, own, reduced)
    )
    partitions = dict(zip(kept, own, strict=True))
    for axis, partition in enumerate(_compat.partitions(jax.typeof(x))):
        names = mesh_axes(partition)
        if axis not in kept and names & reduced and not names & mesh_axes(*own):
            sizes[axis], partitions[axis] = x.shape[axis], partition
    parameter = _reduced_along(parameter, reduced & mesh_axes(*partitions.values()))
    sharding = _sharding(aval, [partitions.get(axis) for axis in range(x.ndim)])
    return lax.broadcast_in_dim(parameter, sizes, kept, out_sharding=sharding)


def sum_leading_axes(terms: Array, count: int, cotangent: ShapedArray) -> Array:
    """The sum over `count` axes, with no all-reduce where the type `cotangent` is unreduced."""
    aval, axes = jax.typeof(terms), tuple(range(count))
    partitions = _compat.partitions(aval)
    pending = _compat.unreduced_axes(cotangent) & mesh_axes(*partitions[:count])
    if not pending:
        return terms.sum(axes)
    spec = PartitionSpec(*partitions[count:], unreduced=pending | _compat.unreduced_axes(aval))
    return lax.reduce_sum(terms, axes, out_sharding=NamedSharding(aval.sharding.mesh, spec))


def sum_over_shards(
    fn: Callable[..., Array],
    arrays: Sequence[Array],
    summed: Sequence[Sequence[int]],
    cotangent: ShapedArray,
) -> Array | None:
    """`fn(*arrays)` with no all-reduce where the type `cotangent` is unreduced.

    `summed` lists what `fn` sums over, each time with one axis of every array. `fn` is applied to
    each shard of those. If that would save no all-reduce, the result is None.
    """

    def is_pending(axes: Sequence[int]) -> bool:
        first, *rest = (
            _compat.partitions(jax.typeof(x))[axis] for x, axis in zip(arrays, axes, strict=True)
        )
        unreduced = _compat.unreduced_axes(cotangent)
        return bool(mesh_axes(first) & unreduced) and all(other == first for other in rest)

    pending = list(filter(is_pending, summed))
    if not pending or any(is_empty(x.shape) for x in arrays):
        return None
    for axes in pending:
        fn = functools.partial(_on_each_shard, fn, axes)
    return sum_leading_axes(fn(*map(replicated, arrays)), len(pending), cotangent)


def _on_each_shard(fn: Callable[..., Array], axes: Sequence[int], *arrays: Array) -> Array:
    axes = tuple(axis % x.ndim for x, axis in zip(arrays, axes, strict=True))
    return jax.vmap(fn, axes)(*map(_split_into_shards, arrays, axes))


def _split_into_shards(x: Array, axis: int) -> Array:
    """`x` with one axis as two: the shards, and the entries of each."""
    aval = jax.typeof(x)
    shape, partitions = list(x.shape), list(_compat.partitions(aval))
    count = math.prod(aval.sharding.mesh.shape[name] for name in mesh_axes(partitions[axis]))
    shape[axis : axis + 1] = count, shape[axis] // count
    partitions.insert(axis + 1, None)
    return lax.reshape(x, shape, out_sharding=_sharding(aval, partitions))
