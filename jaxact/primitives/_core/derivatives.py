"""Ways to derive one derivative rule from another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxact import _compat
from jaxact.lowering._core.dispatch import GPU, Candidate, Formula
from jaxact.lowering._core.setting import current_setting, is_inline, use_setting
from jaxact.primitives._core import avals
from jaxact.primitives._core.operator import Batched, Operator, define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes._core.axes import ShapeRule, SplitRule
from jaxact.shapes._core.dtypes import accumulator_type

_Results = TypeVar("_Results")


def total(*terms: Array | None) -> Array | None:
    """The sum of tangents, where None is a zero."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def moving(tangents: Tangents) -> dict[int, Array]:
    """The tangents that are not zero, by their operands' indices."""
    return {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}


def along(
    fn: Callable[..., _Results], operands: Sequence[Array], indices: Sequence[int]
) -> Callable[..., _Results]:
    """`fn` as a function of the operands at `indices`, with the others fixed."""

    def restricted(*values: Array) -> _Results:
        chosen = dict(zip(indices, values, strict=True))
        return fn(*(chosen.get(i, x) for i, x in enumerate(operands)))

    return restricted


def jvp_through(
    composition: Callable[..., _Results], primals: Sequence[Array], tangents: Tangents
) -> tuple[_Results, _Results]:
    """The JVP rule of a primitive that is differentiated as the composition that it stands for."""
    directions = moving(tangents)
    fn = along(composition, primals, list(directions))
    return jax.jvp(fn, [primals[i] for i in directions], list(directions.values()))


def transpose_through(
    composition: Callable[..., _Results], cotangent: _Results, operands: Sequence[Any]
) -> Tangents:
    """The transposition rule of such a primitive."""
    unknown = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    fn = along(composition, operands, unknown)
    results = jax.linear_transpose(fn, *(operands[i].aval for i in unknown))(cotangent)
    by_operand = dict(zip(unknown, results, strict=True))
    return [by_operand.get(i) for i in range(len(operands))]


def formula_tangents(
    formula: Callable[..., Sequence[Array]],
    results: Sequence[Array],
    primals: Sequence[Array],
    tangents: Tangents,
) -> Tangents:
    """The tangents of `results`, from JAX's derivative of their plain formula."""
    directions = moving(tangents)
    if not directions:
        return [None] * len(results)

    def derivative(*arrays: Array) -> list[Array]:
        point, steps = arrays[: len(primals)], arrays[len(primals) :]
        fn = along(formula, point, list(directions))
        return list(jax.jvp(fn, [point[i] for i in directions], list(steps))[1])

    arrays, types = [*primals, *directions.values()], list(map(jax.typeof, results))
    # A formula may slice any axis, which explicit sharding forbids. Its mesh is only changed if an
    # array is sharded, since under `vmap` JAX cannot transpose that change for one that is not.
    if any(any(_compat.partitions(jax.typeof(x))) for x in arrays):
        return avals.ignoring_explicit_axes(derivative, types)(*arrays)
    return derivative(*arrays)


class LinearMap(NamedTuple):
    """A primitive that is linear in its first operand, before it is built."""

    name: str
    shape_rule: ShapeRule
    candidates: Sequence[Candidate]
    inline: Formula | None = None


def define_transposes(
    first: LinearMap,
    second: LinearMap,
    batched: Batched | None = None,
    splits: SplitRule | None = None,
) -> tuple[Operator, Operator]:
    """Builds two primitives that are each other's transpose.

    They take the same parameters and the same further operands. Derivatives by those, which only
    higher orders need, come from the last of their candidates. The other arguments are `define`'s.
    """

    def build(own: LinearMap, other: LinearMap) -> Operator:
        def transpose(cotangent: Array, _: Linear, *rest: Array, **params: object) -> Tangents:
            return [built[other.name].bind(cotangent, *rest, **params)]

        def jvp(
            primals: Sequence[Array], tangents: Tangents, **params: object
        ) -> tuple[Array, Array | None]:
            return _linear_map_jvp(built[own.name], primals, tangents, params)

        return define(
            own.name,
            shape_rule=own.shape_rule,
            candidates=own.candidates,
            jvp=jvp,
            transpose=transpose,
            batched=batched,
            inline=own.inline,
            splits=splits,
        )

    built: dict[str, Operator] = {
        first.name: build(first, second),
        second.name: build(second, first),
    }
    return built[first.name], built[second.name]


def _linear_map_jvp(
    operator: Operator, primals: Sequence[Array], tangents: Tangents, params: dict[str, object]
) -> tuple[Array, Array | None]:
    def formula(*operands: Array) -> list[Array]:
        return jax.tree.leaves(operator.candidates[-1].run(*operands, **params))

    result, (linear, *others) = operator(*primals, **params), tangents
    if linear is not None:
        linear = operator.bind(linear, *primals[1:], **params)
    (curved,) = formula_tangents(formula, [result], primals, [None, *others])
    return result, total(linear, curved)


def recomputed(fn: Callable[..., _Results]) -> Callable[..., _Results]:
    """`fn`, whose backward pass keeps only its operands. Inline, it is just `fn`."""
    return fn if is_inline() else jax.checkpoint(fn, prevent_cse=False)


def rounded_once(
    fn: Callable[..., _Results], x: Array, *rest: object, recompute_on_gpu: bool = False
) -> _Results:
    """`fn(x, *rest)`, with half precision differentiated in float32. Its first array has x's type.

    A saved half-precision output has lost too much, and so have cotangents that are rounded before
    they cancel. The derivative keeps x and recomputes from it; the value needs no float32 copy.

    Within one computation XLA shares that work with the value, through float32 arrays.
    `recompute_on_gpu` forbids that there, which pays if the work fits into the derivative's kernel.
    """
    wide, setting = accumulator_type(x.dtype), current_setting()
    if wide == x.dtype:
        return fn(x, *rest)

    @recomputed
    def widened(x: Array, *rest: object) -> _Results:
        # A rule is traced later, and maybe outside the caller's context.
        with use_setting(setting):
            (y, *others), tree = jax.tree.flatten(fn(jnp.astype(x, wide), *rest))
        return jax.tree.unflatten(tree, [y.astype(x.dtype), *others])

    if is_inline():
        return widened(x, *rest)

    def apart(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[_Results, _Results]:
        x, *rest = primals
        fences = dict.fromkeys(GPU, lax.optimization_barrier)
        unshared = lax.platform_dependent(x, default=lambda same: same, **fences)
        return widened(x, *rest), jax.jvp(widened, (unshared, *rest), tuple(tangents))[1]

    call = jax.custom_jvp(fn)
    call.defjvp(apart if recompute_on_gpu else partial(jax.jvp, widened))
    return call(x, *rest)


def moving_zeros(x: Array) -> Array:
    """Zeros with the tangent of x."""
    return _finite_moving_zeros(x) if is_inline() else _moving_zeros(x)


def _finite_moving_zeros(x: Array) -> Array:
    """Where JAX drops the rule, the body still has it for finite entries."""
    finite = jnp.where(jnp.isfinite(x), x, 0)
    return finite - lax.stop_gradient(finite)


_moving_zeros = jax.custom_jvp(_finite_moving_zeros)
_moving_zeros.defjvps(lambda tangent, *_: tangent)
