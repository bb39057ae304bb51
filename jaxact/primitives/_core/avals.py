"""What an abstract value carries besides shape and type: sharding, varying axes, weak types."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jaxact import _compat
from jaxact.shapes._core.axes import Abstract, Axis

# The mesh axes over which one axis of an array is split, as an entry of a `PartitionSpec`.
Partition = Hashable | tuple[Hashable, ...] | None


def mesh_axes(*partitions: Partition) -> set[Hashable]:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in partitions)
    return {name for entry in entries for name in entry} - {None}


def result_aval(result: Abstract, operands: Sequence[ShapedArray]) -> ShapedArray:
    """The abstract value of a result, with each axis sharded like the one that it comes from."""
    taken: set[Hashable] = set()

    def partition(axis: Axis) -> Partition:
        """That of the first source that is sharded, over mesh axes that are still free."""
        for source in axis.sources:
            entry = _compat.partitions(operands[source.operand])[source.axis]
            names = mesh_axes(entry)
            if names and not names & taken:
                taken.update(names)
                return entry
        return None

    template = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
    return template.update(
        shape=result.shape,
        dtype=result.dtype,
        weak_type=all(x.weak_type and x.dtype == result.dtype for x in operands),
        sharding=NamedSharding(template.sharding.mesh, PartitionSpec(*map(partition, result.axes))),
    )


def weak_like(y: Array, *operands: Array | None) -> Array:
    """The result `y`, weakly typed if all the given operands are: casts on the way lose that."""
    weak = all(x is None or jax.typeof(x).weak_type for x in operands)
    return _compat.with_weak_type(y, True) if weak else y


def without_leading_axis(aval: ShapedArray) -> ShapedArray:
    spec = aval.sharding.spec.update(partitions=_compat.partitions(aval)[1:])
    return aval.update(shape=aval.shape[1:], sharding=NamedSharding(aval.sharding.mesh, spec))


def cast_to_varying(x: Array, axes: Collection[Hashable]) -> Array:
    return lax.pcast(x, tuple(sorted(axes, key=str)), to="varying") if axes else x


def vary_together(*operands: Array) -> list[Array]:
    """Makes the operands vary over the same `shard_map` axes.

    The transpose of this cast is the sum over devices that a replicated weight's gradient needs.
    """
    varying = [_compat.varying_axes(jax.typeof(x)) for x in operands]
    union = frozenset().union(*varying)
    return [cast_to_varying(x, union - axes) for x, axes in zip(operands, varying, strict=True)]


def shard_like(x: Array, aval: ShapedArray) -> Array:
    """`x` with the explicit sharding of `aval`, as a tangent or cotangent must have."""
    own = jax.typeof(x).sharding
    if own.spec == aval.sharding.spec or (own.mesh.empty and aval.sharding.mesh.empty):
        return x
    mesh = own.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, aval.sharding.spec))


def conform(x: Array, aval: Any) -> Array:
    """`x` with the weak type, the varying axes and the sharding of `aval`."""
    x = cast_to_varying(x, _compat.varying_axes(aval) - _compat.varying_axes(jax.typeof(x)))
    return shard_like(_compat.with_weak_type(x, aval.weak_type), aval)


def ignoring_explicit_axes(
    fn: Callable[..., Sequence[Array]], results: Sequence[ShapedArray]
) -> Callable[..., Sequence[Array]]:
    """`fn` with its sharding left to XLA, so that it may slice and reshape any axis."""
    mesh = results[0].sharding.mesh
    if not mesh.explicit_axes:
        return fn

    def run(*operands: Array) -> Sequence[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            shardings = [result.sharding for result in results]
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)(
                *operands
            )

    return run
