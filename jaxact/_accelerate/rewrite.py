"""Walks a jaxpr and the jaxprs inside it, swapping equations for jaxact's operators.

An equation to swap is marked with a stand-in primitive, and JAX's own interpreter evaluates the
marked jaxpr. That keeps name scopes and source locations, and runs each swap in its equation's own
context, such as the mesh of a `shard_map`. No stand-in outlives the evaluation. Calls with their
own derivative rules, and kernels such as Pallas's, are deliberately not entered.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, primitives
from jax.stages import Wrapped

from jaxact import _compat
from jaxact._accelerate import activations, chains, fusions, inline, norms, products, windows
from jaxact._accelerate.graph import Graph, read_by
from jaxact.primitives._core.avals import conform
from jaxact.primitives._core.reduced import is_reduced
from jaxact.shapes._core.limits import LimitError

# A rule takes an equation and its operands. It returns the result, or None to leave it to JAX.
_RULES: dict[Primitive, Callable[..., Array | None]] = {
    primitives.conv_general_dilated_p: products.convolution,
    primitives.reduce_window_max_p: windows.pooling,
    primitives.reduce_window_sum_p: windows.pooling,
    primitives.reduce_window_p: windows.pooling,
    primitives.logistic_p: activations.elementary,
    primitives.tanh_p: activations.elementary,
}
_FINDERS = (
    fusions.activated_at,
    chains.starting_at,
    products.large_product_at,
    norms.sums_at,
    norms.affine_at,
    windows.average_at,
)

_Body: TypeAlias = Jaxpr | ClosedJaxpr

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)

# For each body seen so far, the function that evaluates it with swaps, or None if it has none.
# Reusing that function lets JAX reuse its trace, and so a jitted body's executable.
_swapped_bodies: weakref.WeakKeyDictionary[_Body, Wrapped | None] = weakref.WeakKeyDictionary()


def evaluate(jaxpr: ClosedJaxpr) -> list[Array]:
    """The results of a jaxpr without arguments, computed with jaxact's operators."""
    return jax.core.eval_jaxpr(_mark(jaxpr.jaxpr), jaxpr.consts)


class _StandIn(Primitive):
    multiple_results = True

    def __init__(self, equation: JaxprEqn) -> None:
        super().__init__(f"swapped_{equation.primitive.name}")
        self._equation = equation

    def bind(self, *operands: Array, **_: object) -> Sequence[Array]:
        equation = self._equation
        rule = _rule(equation)
        with contextlib.suppress(LimitError):  # JAX has no such limits.
            if rule is not None and (result := rule(equation, *operands)) is not None:
                return [conform(result, equation.outvars[0].aval)]
        primitive, params = equation.primitive, dict(equation.params)
        for key in _compat.BODY_PARAMETERS.get(primitive.name, ()):
            # shard_map evaluates its body afresh when it is bound, under its own mesh.
            params[key] = (_mark if primitive.name == "shard_map" else _retrace)(params[key])
        return _compat.bind_again(equation, operands, params)


class _FusedStandIn(Primitive):
    multiple_results = True

    def __init__(self, fusion: fusions.Fusion) -> None:
        super().__init__("swapped_fusion")
        self._fusion = fusion
        own = {variable for equation in fusion.equations for variable in equation.outvars}
        self._inputs = [v for v in dict.fromkeys(read_by(fusion.equations)) if v not in own]

    def equation(self) -> JaxprEqn:
        _, results, place, _ = self._fusion
        return place.replace(
            primitive=self, invars=[*self._inputs], outvars=list(results), params={}
        )

    def bind(self, *operands: Array, **_: object) -> Sequence[Array]:
        fusion, values = self._fusion, dict(zip(self._inputs, operands, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        with contextlib.suppress(LimitError):
            if (results := fusion.run(read)) is not None:
                return [conform(y, v.aval) for y, v in zip(results, fusion.results, strict=True)]
        for equation in fusion.equations:
            is_inline = isinstance(equation.primitive, inline.StandIn)
            stand_in = equation.primitive if is_inline else _StandIn(equation)
            results = stand_in.bind(*map(read, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, fusion.results))


def _rule(equation: JaxprEqn) -> Callable[..., Array | None] | None:
    rule = _RULES.get(equation.primitive)
    if rule is None and activations.has_known_name(equation):
        rule = activations.named_call
    return rule if rule is not None and _has_supported_types(equation) else None


def _has_supported_types(equation: JaxprEqn) -> bool:
    if len(equation.outvars) != 1 or not equation.invars:
        return False
    if not all(_is_supported(v.aval) for v in (equation.invars[0], *equation.outvars)):
        return False
    # For reduced data, a swap could change the result's type, or add an all-reduce to the gradient.
    return not is_reduced(_compat.operand_avals(equation)[0])


def _is_supported(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    # float64 from a local `enable_x64` block would be narrowed here, outside that block.
    return dtype in _FLOATS and dtype == jax.dtypes.canonicalize_dtype(dtype)


def _may_change(equation: JaxprEqn) -> bool:
    held = (
        equation.params[key] for key in _compat.BODY_PARAMETERS.get(equation.primitive.name, ())
    )
    bodies = (body for value in held for body in (value if isinstance(value, tuple) else [value]))
    return _rule(equation) is not None or any(_swapped(body) is not None for body in bodies)


def _mark(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with stand-ins; the very same object if it needs none."""
    given = inline.live(jaxpr.eqns, jaxpr.outvars)
    equations = inline.with_stand_ins(given, jaxpr.outvars, _is_supported)
    marked = [
        equation.replace(primitive=_StandIn(equation), params={})
        if _may_change(equation)
        else equation
        for equation in _fused(equations, Graph(equations, jaxpr.outvars))
    ]
    changed = any(map(operator.is_not, marked, given))
    return jaxpr.replace(eqns=marked) if changed else jaxpr


def _fused(equations: Sequence[JaxprEqn], graph: Graph) -> list[JaxprEqn]:
    replacements: dict[int, list[JaxprEqn]] = {}
    for fusion in fusions.find(equations, graph, _FINDERS):
        replacements.update({id(equation): [] for equation in fusion.equations})
        replacements[id(fusion.place)] = [_FusedStandIn(fusion).equation()]
    return [new for equation in equations for new in replacements.get(id(equation), [equation])]


def _swapped(body: _Body) -> Wrapped | None:
    if body not in _swapped_bodies:
        jaxpr, consts = (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())
        marked = _mark(jaxpr)
        run = partial(jax.core.eval_jaxpr, marked, consts)
        _swapped_bodies[body] = None if marked is jaxpr else jax.jit(run)
    return _swapped_bodies[body]


def _retrace(body: Any) -> Any:
    """A jaxpr, open or closed as `body` is, with the swaps made; or a tuple of them."""
    if isinstance(body, tuple):
        return tuple(map(_retrace, body))
    if (run := _swapped(body)) is None:
        return body
    jaxpr = run.trace(*(variable.aval for variable in body.invars)).jaxpr
    return jaxpr if isinstance(body, ClosedJaxpr) else jaxpr.jaxpr
