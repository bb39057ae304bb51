"""Shows which lowering each of a function's operators gets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, get_args

import jax
import numpy as np

from jaxact import _compat
from jaxact._accelerate.context import Report, default_platform, reporting_to
from jaxact._accelerate.misses import Left
from jaxact._accelerate.state import keras
from jaxact.lowering._core import dispatch, missing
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
    """A list of records that prints as a table, with what was `left` to JAX below it."""

    left: Sequence[Left] = ()

    def __repr__(self) -> str:
        rows = [("operator", "implementation", "form", "operands", "declined")]
        for record in self:
            operands = _operands(record)
            reasons = "; ".join(f"{name}: {reason}" for name, reason in record.declined.items())
            rows.append((record.operator, record.implementation, record.form, operands, reasons))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += ["", "left to JAX:"] if self.left else []
        for left in self.left:
            lines += [f"{left.operator}  {_operands(left)}  {left.source}", f"    {left.reason}"]
        return "\n".join(lines)


def _operands(record: Record | Left) -> str:
    pairs = zip(record.dtypes, record.shapes, strict=True)
    return " ".join(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pairs)


def explain(
    fn: Callable[..., object], *args: object, platform: Platform | None = None, **kwargs: object
) -> Explanation:
    """The lowering of each jaxact primitive in `fn(*args, **kwargs)`, without running anything.

    Each record has the `operator`, and its operands' `shapes` and `dtypes`. `implementation` is
    `"native"`, `"cpu"`, `"gpu"` or `"portable"`, and `declined` says why faster ones did not take
    the call. `form` names the very kernel or formula that runs, and `declined_forms` lists those
    that were asked before it, each with its reason. An operator that runs as its `"decomposition"`
    is followed by the primitives in that.

    Args:
      fn: any function that `jit` can trace.
      *args: its arguments: arrays, `jax.ShapeDtypeStruct`s or anything else.
      platform: `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`. It defaults to where `fn` would run.
      **kwargs: its keyword arguments.

    Returns:
      A list of records, which prints as a table. Its attribute `left` lists what `accelerate` left
      to JAX although it is of a kind that it swaps. Each entry there has the `operator`, `shapes`
      and `dtypes`, its `source` in your code, and a `reason`.

    Raises:
      ValueError: if the platform is unknown.

    Examples:
      >>> print(jaxact.explain(jaxact.dense, jnp.ones((4, 10)), jnp.ones((10, 2)), platform="cuda"))
      operator      implementation  form    operands                     declined
      jaxact_dense  gpu             cublas  float32[4,10] float32[10,2]
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    given = _platform_of(leaves) if platform is None else platform
    name = one_of("explain", "platform", given, get_args(Platform))
    name = "cuda" if name == "gpu" else name

    # Scalars stay as they are, since they may be sizes, axes or exponents.
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        # NNX lets only the trace that made a module update it, so a module is copied here.
        results = jax.tree.map(lambda leaf: leaf, fn)(*args, **kwargs)
        return [leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array)]

    with reporting_to(report := Report(name)), keras.unchanged():
        traced = jax.jit(call).trace(arrays)
    with missing.quietly():
        partitioned = _compat.partition_count(traced.lower(lowering_platforms=(name,))) > 1
    lowerings = lowerings_in(traced.jaxpr, name, partitioned=partitioned)
    explanation = Explanation(map(_record, lowerings))
    explanation.left = report.left
    return explanation


def _platform_of(leaves: list[object]) -> str:
    """That of the first array committed to a device, else that of JAX's default device."""
    for x in leaves:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            return next(iter(x.devices())).platform
    return default_platform()


def _record(lowered: Lowered) -> Record:
    use, target, (candidate, passed_over) = lowered.use, lowered.target, lowered.choice
    implementation, declined = "native", {}
    if not candidate.native:
        # The last kernel in a list is the most general, so its reason holds for all.
        if reasons := [other.reason for other in passed_over if other.candidate.native]:
            declined["native"] = lowered.choice.missed or reasons[-1]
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
        declined_forms=tuple((other.candidate.name, other.reason) for other in passed_over),
    )


def _stablehlo_name(platform: str | None) -> str:
    """The name for the platform's best StableHLO, which may be the portable formula."""
    return "cpu" if platform in dispatch.CPU else "gpu" if platform in dispatch.GPU else "portable"
