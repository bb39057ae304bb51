"""The primitive that stands for a whole `scan`, so that one kernel can run all its steps.

Its parameter `jaxpr` holds that `scan`. A transformation applies to the `scan` itself. The loops
that come of it become this primitive again, if the kernel takes them. Only a tangent's loop cannot,
since JAX has yet to split it from the value's. tangents.py does that before it comes here.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, primitives
from jax.stages import Wrapped

from jaxact import _compat
from jaxact._accelerate.context import Context
from jaxact._accelerate.loops.body import argument_counts, read_scan
from jaxact._accelerate.loops.perturbed import Perturbed
from jaxact._accelerate.loops.rows import NoKernel
from jaxact._accelerate.loops.translation import Translation
from jaxact._accelerate.stand_in import StandIn
from jaxact.lowering._activations.native import unsupported_cpu
from jaxact.lowering._core.dispatch import Candidate, Target
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.lowering._native.call import native_candidate
from jaxact.lowering._recurrence import native
from jaxact.primitives._core.avals import conform
from jaxact.primitives._core.derivatives import jvp_through, transpose_through
from jaxact.primitives._core.operator import define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes._core.axes import Abstract, Axis
from jaxact.shapes._core.operands import Shaped

_Results = TypeVar("_Results")


def in_kernels(fn: Callable[[], _Results]) -> _Results:
    """`fn()`, with the primitive for each `scan` in it that gains by that."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    results = jax.core.eval_jaxpr(_marked(_compat.open_jaxpr(closed)), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _marked(jaxpr: Jaxpr) -> Jaxpr:
    """The very same object if it needs no stand-in."""
    runs = list(map(_in_place_of, jaxpr.eqns))
    equations = [
        equation
        if run is None
        else StandIn(equation, run).equation(equation.invars, equation.outvars)
        for equation, run in zip(jaxpr.eqns, runs, strict=True)
    ]
    return jaxpr.replace(eqns=equations) if any(runs) else jaxpr


def _in_place_of(equation: JaxprEqn) -> Callable[..., Sequence[Array]] | None:
    if equation.primitive is primitives.jit_p and (body := _compat.call_body(equation)) is not None:
        return _marked_call(body)
    if equation.primitive is not primitives.scan_p:
        return None
    jaxpr = _alone(_Scan(equation))
    if _why_not(jaxpr) is not None:
        return None

    def run(*operands: Array) -> list[Array]:
        results = recurrence.bind(*operands, jaxpr=jaxpr)
        return [conform(y, given.aval) for y, given in zip(results, jaxpr.outvars, strict=True)]

    return run


# The next two give the same object for the same code, so that JAX can reuse its executable.

_calls: weakref.WeakKeyDictionary[ClosedJaxpr, Wrapped | None] = weakref.WeakKeyDictionary()


def _marked_call(body: ClosedJaxpr) -> Wrapped | None:
    if body not in _calls:
        marked = _marked(jaxpr := _compat.open_jaxpr(body))
        run = partial(jax.core.eval_jaxpr, marked, body.consts)
        _calls[body] = None if marked is jaxpr else jax.jit(run)
    return _calls[body]


class _Scan:
    """An equation, which equals any with the same parameters and types."""

    def __init__(self, equation: JaxprEqn) -> None:
        self.equation = equation
        self._key = *equation.params.items(), *(x.aval for x in equation.invars)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Scan) and self._key == other._key


@functools.lru_cache(maxsize=64)
def _alone(scan: _Scan) -> Jaxpr:
    """A jaxpr of just this equation."""
    old, body = scan.equation, _compat.open_jaxpr(scan.equation.params["jaxpr"])
    operands, results = ([Var(x.aval) for x in atoms] for atoms in (old.invars, old.outvars))
    blank = _compat.open_jaxpr(_compat.with_arguments(body, operands, []))
    return blank.replace(eqns=[old.replace(invars=[*operands], outvars=results)], outvars=results)


@functools.lru_cache(maxsize=64)
def _translation(jaxpr: Jaxpr) -> Translation | str:
    """Or why the kernel cannot run the loop, or had better not."""
    if (loop := read_scan(jaxpr.eqns[0], Context())) is None:
        return "it is not a recurrent loop on whole arrays"
    try:
        translation = Translation(loop)
    except NoKernel as reason:
        return str(reason)
    return native.why_not(translation.program) or translation


def _why_not(jaxpr: Jaxpr) -> str | None:
    found = _translation(jaxpr)
    return found if isinstance(found, str) else unsupported_cpu()


def _in_kernel(*operands: Array, jaxpr: Jaxpr) -> list[Array]:
    translation = _translation(jaxpr)
    assert isinstance(translation, Translation), "The candidate declines any other."
    return translation.run(*operands)


def _declines(target: Target, *_: Shaped, jaxpr: Jaxpr) -> str | None:
    return _why_not(jaxpr)


def _as_scan(*operands: Array, jaxpr: Jaxpr) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _shape_rule(name: str, *operands: Abstract, jaxpr: Jaxpr) -> list[Abstract]:
    results: Sequence[Any] = jaxpr.outvars
    return [Abstract(tuple(map(Axis, y.aval.shape)), y.aval.dtype) for y in results]


def _jvp(primals: Sequence[Array], tangents: Tangents, *, jaxpr: Jaxpr) -> tuple[Any, Tangents]:
    perturbed = Perturbed()
    results, slopes = jvp_through(
        lambda *operands: perturbed.noted(_as_scan(*operands, jaxpr=jaxpr)), primals, tangents
    )
    return results, [slope if i in perturbed.indices else None for i, slope in enumerate(slopes)]


def _transpose(cotangents: Sequence[Array], *operands: Linear, jaxpr: Jaxpr) -> Tangents:
    return in_kernels(
        lambda: transpose_through(partial(_as_scan, jaxpr=jaxpr), cotangents, operands)
    )


def _batch(
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    jaxpr: Jaxpr,
    setting: Setting,
    vmaps: object,
) -> tuple[list[Array], list[int | None]]:
    """As a `scan` does, it puts the examples after a stack's steps."""
    is_mapped = _compat.dependent_results(jaxpr, [dim is not None for dim in dims])
    _, carries = argument_counts(jaxpr.eqns[0]) or (0, len(is_mapped))
    axes = [int(i >= carries) if mapped else None for i, mapped in enumerate(is_mapped)]
    mapped = jax.vmap(partial(_as_scan, jaxpr=jaxpr), tuple(dims), axes)
    with use_setting(setting):
        return in_kernels(lambda: mapped(*operands)), axes


recurrence = define(
    "recurrence",
    shape_rule=_shape_rule,
    candidates=[
        native_candidate("recurrence_kernel", _in_kernel, _declines),
        Candidate("scan", _as_scan, composite=True),
    ],
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    multiple_results=True,
)
_compat.add_checks_of_a_wrapper(recurrence.primitive)
_compat.add_rules_of_a_wrapper(recurrence.primitive, lambda scan: _alone(_Scan(scan)))
