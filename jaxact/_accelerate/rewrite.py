"""Walks a jaxpr and the jaxprs inside it, swapping equations for jaxact's operators.

An equation to swap is marked with a stand-in primitive, and JAX's own interpreter evaluates the
marked jaxpr. That keeps name scopes and source locations, and runs each swap in its equation's own
context, such as the mesh of a `shard_map`. No stand-in outlives the evaluation. Calls with their
own derivative rules, and kernels such as Pallas's, are deliberately not entered.
"""

import contextlib
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives
from jax.stages import Wrapped

from jaxact import _compat
from jaxact._accelerate import activations, chains, inline, products, windows
from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._core.avals import shard_like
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
                return [_conform(result, equation.outvars[0].aval)]
        primitive, params = equation.primitive, dict(equation.params)
        for key in _compat.BODY_PARAMETERS.get(primitive.name, ()):
            # shard_map evaluates its body afresh when it is bound, under its own mesh.
            params[key] = (_mark if primitive.name == "shard_map" else _retrace)(params[key])
        return _compat.bind_again(equation, operands, params)


class _InlineStandIn(Primitive):
    """Stands for the equations of an activation that is not a call."""

    multiple_results = True

    def __init__(self, activation: Following) -> None:
        super().__init__(f"swapped_{activation}")
        self.activation = activation

    def bind(self, x: Array, **_: object) -> Sequence[Array]:  # type: ignore[override]
        return [_conform(self.activation(x), jax.typeof(x))]


class _ChainStandIn(Primitive):
    multiple_results = True

    def __init__(self, chain: chains.Chain) -> None:
        super().__init__("swapped_chain")
        self._chain = chain
        own = {equation.outvars[0] for equation in chain.equations}
        self.inputs = list(dict.fromkeys(v for v in _read_by(chain.equations) if v not in own))

    def bind(self, *operands: Array, **_: object) -> Sequence[Array]:
        values: dict[Any, Array] = dict(zip(self.inputs, operands, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        with contextlib.suppress(LimitError):
            if (y := self._fused(read)) is not None:
                return [y]
        for equation in self._chain.equations:
            (y,) = _marked(equation).primitive.bind(*map(read, equation.invars))
            values[equation.outvars[0]] = y
        return [y]

    def _fused(self, read: Callable[[Any], Array]) -> Array | None:
        chain, activation = self._chain, None
        if (last := chain.activation) is not None:
            is_inline = isinstance(last.primitive, _InlineStandIn)
            activation = last.primitive.activation if is_inline else activations.following(last)
            if activation is None:
                return None
        is_dense = chain.product.primitive is primitives.dot_general_p
        y = (products.dense if is_dense else products.convolution)(
            chain.product,
            *map(read, chain.product.invars),
            products.Tail(chain.fold(read), activation),
        )
        aval: Any = chain.equations[-1].outvars[0].aval
        return None if y is None else _conform(y.reshape(aval.shape), aval)


def _rule(equation: JaxprEqn) -> Callable[..., Array | None] | None:
    rule = _RULES.get(equation.primitive)
    if rule is None and activations.has_known_name(equation):
        rule = activations.named_call
    return rule if rule is not None and _has_supported_types(equation) else None


def _has_supported_types(equation: JaxprEqn) -> bool:
    if len(equation.outvars) != 1 or not equation.invars:
        return False
    dtypes = [getattr(v.aval, "dtype", None) for v in (equation.invars[0], *equation.outvars)]
    if not all(map(_is_supported, dtypes)):
        return False
    # For reduced data, a swap could change the result's type, or add an all-reduce to the gradient.
    return not is_reduced(_compat.operand_avals(equation)[0])


def _is_supported(dtype: Any) -> bool:
    # float64 from a local `enable_x64` block would be narrowed here, outside that block.
    return dtype in _FLOATS and dtype == jax.dtypes.canonicalize_dtype(dtype)


def _conform(result: Array, aval: Any) -> Array:
    """`result` with the weak type and the sharding that the rest of the jaxpr expects."""
    return shard_like(_compat.with_weak_type(result, aval.weak_type), aval)


def _may_change(equation: JaxprEqn) -> bool:
    held = (
        equation.params[key] for key in _compat.BODY_PARAMETERS.get(equation.primitive.name, ())
    )
    bodies = (body for value in held for body in (value if isinstance(value, tuple) else [value]))
    return _rule(equation) is not None or any(_swapped(body) is not None for body in bodies)


def _marked(equation: JaxprEqn) -> JaxprEqn:
    if isinstance(equation.primitive, _InlineStandIn):
        return equation
    return equation.replace(primitive=_StandIn(equation), params={})


def _mark(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with stand-ins; the very same object if it needs none."""
    equations = _with_chains(_with_inline(jaxpr.eqns, jaxpr.outvars), jaxpr.outvars)
    marked = [_marked(equation) if _may_change(equation) else equation for equation in equations]
    changed = any(map(operator.is_not, marked, jaxpr.eqns))
    return jaxpr.replace(eqns=marked) if changed else jaxpr


def _read_by(equations: Iterable[JaxprEqn]) -> list[Var]:
    return [atom for equation in equations for atom in equation.invars if isinstance(atom, Var)]


def _with_inline(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """The equations, with one stand-in for each activation that is spelled out in them."""
    producers = {variable: equation for equation in equations for variable in equation.outvars}
    needed = {atom for atom in results if isinstance(atom, Var)}
    replaced: set[Var] = set()
    kept = []
    for equation in reversed(equations):
        if (
            equation.outvars
            and equation.outvars[0] in replaced
            and equation.outvars[0] not in needed
        ):
            continue
        if _has_supported_types(equation) and (match := inline.gelu_ending_in(equation, producers)):
            replaced.update(step.outvars[0] for step in match.equations)
            stand_in = _InlineStandIn(match.activation)
            equation = equation.replace(primitive=stand_in, invars=[match.x], params={})
        needed.update(_read_by([equation]))
        kept.append(equation)
    return kept[::-1]


def _with_chains(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """The equations, with one stand-in in the place of each chain's last."""
    reads = Counter([*_read_by(equations), *(atom for atom in results if isinstance(atom, Var))])
    sole_readers = {v: e for e in equations for v in _read_by([e]) if reads[v] == 1}

    def may_activate(equation: JaxprEqn) -> bool:
        return isinstance(equation.primitive, _InlineStandIn) or activations.may_follow(equation)

    replacements: dict[int, list[JaxprEqn]] = {}
    for equation in equations:
        chain = chains.starting_at(equation, sole_readers, may_activate)
        # Two products of one pixel may be added, each passing for the other's bias.
        if chain is not None and not any(id(link) in replacements for link in chain.equations):
            *inner, last = chain.equations
            stand_in = _ChainStandIn(chain)
            replacements.update({id(link): [] for link in inner})
            replacements[id(last)] = [
                last.replace(primitive=stand_in, invars=stand_in.inputs, params={})
            ]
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
