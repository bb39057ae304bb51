"""Shows which lowering each of a function's operators gets."""

import dataclasses
from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import jax
import numpy as np

from jaxact import _compat
from jaxact.lowering._core import dispatch
from jaxact.primitives._core.uses import Lowered, lowerings_in
from jaxact.shapes._core.arguments import one_of
from jaxact.shapes._core.sizes import Shape

Platform: TypeAlias = Literal["cpu", "gpu", "cuda", "rocm", "tpu"]


@dataclasses.dataclass(frozen=True)
class Record:
    """One use of a primitive. `explain` describes the fields."""

    operator: str
    implementation: str
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    declined: dict[str, str]
    # These two have defaults for the records that jaxact 0.1.0 pickled.
    form: str = ""
    declined_forms: tuple[tuple[str, str], ...] = ()


class Explanation(list[Record]):
    """A list of records that prints as a table."""

    def __repr__(self) -> str:
        rows = [("operator", "implementation", "form", "operands", "declined")]
        for record in self:
            pairs = zip(record.dtypes, record.shapes, strict=True)
            operands = " ".join(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pairs)
            reasons = "; ".join(f"{name}: {reason}" for name, reason in record.declined.items())
            rows.append((record.operator, record.implementation, record.form, operands, reasons))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(
    fn: Callable[..., object], *args: object, platform: Platform | None = None
) -> Explanation:
    """The lowering of each jaxact primitive in `fn(*args)`, without running anything.

    Each record has the `operator`, and its operands' `shapes` and `dtypes`. `implementation` is
    `"native"`, `"cpu"`, `"gpu"` or `"portable"`, and `declined` says why faster ones did not take
    the call. `form` names the very kernel or formula that runs, and `declined_forms` lists those
    that were asked before it, each with its reason. An operator that runs as its `"decomposition"`
    is followed by the primitives in that.

    `platform` is `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`, and defaults to where it would run.
    Arguments may be arrays, `jax.ShapeDtypeStruct`s or anything else.

    >>> print(jaxact.explain(jaxact.dense, jnp.ones((4, 10)), jnp.ones((10, 2)), platform="cuda"))
    operator      implementation  form    operands                     declined
    jaxact_dense  gpu             cublas  float32[4,10] float32[10,2]
    """
    leaves, tree = jax.tree.flatten(args)
    given = _platform_of(leaves) if platform is None else platform
    name = one_of("explain", "platform", given, get_args(Platform))
    name = "cuda" if name == "gpu" else name

    # Scalars stay as they are, since they may be sizes, axes or exponents.
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        results = fn(*jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)]))
        return [leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array)]

    traced = jax.jit(call).trace(arrays)
    partitioned = _compat.partition_count(traced.lower(lowering_platforms=(name,))) > 1
    return Explanation(
        map(_record, lowerings_in(traced.jaxpr.jaxpr, name, partitioned=partitioned))
    )


def _platform_of(leaves: list[object]) -> str:
    """That of the first array committed to a device, else that of JAX's default device."""
    for x in leaves:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            return next(iter(x.devices())).platform
    default = jax.default_device.value or jax.default_backend()
    return default if isinstance(default, str) else default.platform


def _record(lowered: Lowered) -> Record:
    use, target, (candidate, refusals) = lowered
    implementation, declined = "native", {}
    if not candidate.native:
        # The last kernel in a list is the most general, so its reason holds for all.
        if reasons := [refusal.reason for refusal in refusals if refusal.candidate.native]:
            declined["native"] = reasons[-1]
        implementation = _stablehlo_name(target.platform)
        reason = dispatch.why_only_portable(target, use.operands)
        if reason is not None and implementation != "portable":
            declined[implementation], implementation = reason, "portable"
    return Record(
        operator=use.operator.primitive.name,
        implementation=implementation,
        shapes=tuple(x.shape for x in use.operands),
        dtypes=tuple(x.dtype.name for x in use.operands),
        declined=declined,
        form=candidate.name,
        declined_forms=tuple((refusal.candidate.name, refusal.reason) for refusal in refusals),
    )


def _stablehlo_name(platform: str | None) -> str:
    """The name for the platform's best StableHLO, which may be the portable formula."""
    return "cpu" if platform in dispatch.CPU else "gpu" if platform in dispatch.GPU else "portable"
