"""Runs a primitive on each device's own shard, which lets it call a kernel under explicit sharding.

XLA cannot split a kernel's call, and would gather its operands. But explicit sharding is part of
the operands' types, so the lowering can wrap the call in a `shard_map`.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jaxact import _compat
from jaxact.primitives._core.avals import Partition, mesh_axes
from jaxact.shapes._core.axes import Axis, Source
from jaxact.shapes._core.dtypes import accumulator_type

# `(results, operands, mesh_axes, **params) -> results`, which joins the devices' own results.
Merge: TypeAlias = Callable[..., Sequence[Array]]


class Shards(NamedTuple):
    """How a call is split across devices."""

    operands: Sequence[NamedSharding]
    results: Sequence[ShapedArray]
    # For each result, the mesh axes that split the operands but not it. It is merged across them.
    merged_axes: Sequence[tuple[Hashable, ...]]

    @classmethod
    def of(
        cls, operands: Sequence[ShapedArray], results: Sequence[ShapedArray], axes: Sequence[Axis]
    ) -> "Shards | None":
        """None unless all sharding is explicit, and along the `axes` that may be split."""
        mesh = results[0].sharding.mesh
        if mesh.empty or not mesh.are_all_axes_explicit:
            return None
        given = {
            Source(i, axis): partition
            for i, x in enumerate(operands)
            for axis, partition in enumerate(_compat.partitions(x))
            if partition is not None
        }
        wanted: dict[Source, Partition] = {}
        for axis in axes:
            if partitions := [given[source] for source in axis.sources if source in given]:
                if not mesh_axes(partitions[0]).isdisjoint(mesh_axes(*wanted.values())):
                    return None
                wanted.update(dict.fromkeys(axis.sources, partitions[0]))
        if not given.items() <= wanted.items():
            return None
        specs = [
            PartitionSpec(*(wanted.get(Source(i, axis)) for axis in range(x.ndim)))
            for i, x in enumerate(operands)
        ]
        for (operand, position), partition in wanted.items():
            devices = math.prod(mesh.shape[name] for name in mesh_axes(partition))
            if operands[operand].shape[position] % devices:
                return None
        used = [name for name in mesh.axis_names if name in mesh_axes(*wanted.values())]
        kept = [mesh_axes(*_compat.partitions(y)) for y in results]
        merged = [tuple(name for name in used if name not in own) for own in kept]
        return cls([NamedSharding(mesh, spec) for spec in specs], results, merged)

    def local(self, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        """The operands as one device has them."""
        pairs = zip(operands, self.operands, strict=True)
        return [ShapedArray(sharding.shard_shape(x.shape), x.dtype) for x, sharding in pairs]

    def local_params(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        """A result is rounded only after it is merged."""
        if any(self.merged_axes) and "dtype" in params:
            return {**params, "dtype": accumulator_type(params["dtype"])}
        return params

    def gives(self, local_results: Sequence[ShapedArray]) -> bool:
        """Whether these are the results' shards, and are precise enough to be merged."""
        return all(
            own.shape == y.sharding.shard_shape(y.shape)
            and (not axes or own.dtype == accumulator_type(own.dtype))
            for own, y, axes in zip(local_results, self.results, self.merged_axes, strict=True)
        )

    def map(
        self, fn: Callable[..., Sequence[Array]], merge: Merge | None
    ) -> Callable[..., list[Array]]:
        """`fn` on each shard. Without `merge`, the devices' results are summed."""
        mesh = self.results[0].sharding.mesh

        def on_shard(*operands: Array) -> list[Array]:
            results = fn(*operands)
            if merge is None:
                pairs = zip(results, self.merged_axes, strict=True)
                results = [lax.psum(y, axes) if axes else y for y, axes in pairs]
            elif axes := self.merged_axes[0]:
                results = merge(results, operands, axes)
            return [y.astype(whole.dtype) for y, whole in zip(results, self.results, strict=True)]

        def run(*operands: Array) -> list[Array]:
            in_specs = tuple(sharding.spec for sharding in self.operands)
            out_specs = [y.sharding.spec for y in self.results]
            with jax.sharding.use_abstract_mesh(mesh):
                mapped = jax.shard_map(
                    on_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
                )
                return mapped(*map(jax.sharding.reshard, operands, self.operands))

        return run
