"""Turns an activation's declaration into its two primitives, and the call that applies them.

`jaxact_<name>(x)` is f(x), and `jaxact_<name>_grad(dy, x, order=n)` is dy times f's n-th
derivative. The second is linear in dy and its derivative along x is itself with the next order, so
the pair is closed under differentiation. A parameter such as elu's alpha is one more operand of
both; it broadcasts against x's last axes, and is left out when it has its default value.

`accelerate` may add the parameter `like_jax`, which allows a value that is only as accurate as
JAX's. It is "still", until a derivative makes it "moving".
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxact import _sparse
from jaxact.lowering._activations import candidates, portable
from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._activations.epilogue import Following
from jaxact.lowering._core.arrays import cast
from jaxact.primitives._activations.registry import FOLLOWING, register
from jaxact.primitives._core import avals
from jaxact.primitives._core.arguments import Operand, as_array, as_float, is_ready
from jaxact.primitives._core.derivatives import formula_tangents, total
from jaxact.primitives._core.operator import define
from jaxact.primitives._core.programs import jitted
from jaxact.primitives._core.reduced import accepts_reduced, spread
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes import _activations as shapes
from jaxact.shapes._core.axes import ShapeRule, all_axes
from jaxact.shapes._core.dtypes import accumulator_type, float_type
from jaxact.shapes._core.errors import ShapeError
from jaxact.shapes._core.sizes import Shape

_Function = TypeVar("_Function", bound=Callable[..., Array])

DECLARATIONS: list[Activation] = []


class Elementwise:
    """An activation's primitives. Call it to apply them."""

    def __init__(self, activation: Activation) -> None:
        DECLARATIONS.append(activation)
        self._activation = activation
        self._name = activation.name
        self._value_formula = partial(portable.value, activation)
        self._gradient_formula = partial(portable.gradient, activation)
        self._value = define(
            self._name,
            shape_rule=shapes.value,
            candidates=candidates.for_formula(activation, portable.value),
            jvp=self._value_jvp,
            batched=(0,),
            inline=partial(portable.inline, activation),
            splits=all_axes,
            only_selects=activation.limits is not None,
        )
        self._gradient = define(
            f"{self._name}_grad",
            shape_rule=_gradient_shape_rule(activation),
            candidates=candidates.for_formula(activation, portable.gradient),
            jvp=self._gradient_jvp,
            transpose=self._gradient_transpose,
            batched=(0, 1),
            splits=all_axes,
        )

        def apply(x: Array, parameter: Array | None = None, **options: object) -> Array:
            if parameter is not None:
                return self._value(*self._promote(x, parameter), **options)
            x = as_float(self._name, x, keep_integers=activation.keeps_integers)
            return self._value(x, **options)

        apply.__name__ = apply.__qualname__ = self._name
        apply = accepts_reduced(self._name, as_they_are=["parameter"])(apply)
        self._apply = jitted(*activation.options)(apply)

    def public(self, function: _Function) -> _Function:
        """Marks the public function, for `activation`, `accelerate` and `grad_num_inputs`."""
        register(
            self._name,
            function,
            aliases=self._activation.aliases,
            replaces=self._activation.replaces,
            slope_from_output=self._activation.slope_from_output,
        )
        defaults = inspect.signature(function).parameters
        options = tuple((name, defaults[name].default) for name in self._activation.options)
        FOLLOWING[self._name] = Following(self._activation, options, self._value)
        return function

    def __call__(self, x: Operand, **options: object) -> Array:
        if is_ready(x):
            return self._apply(x, **options)
        if self._activation.keeps_zero and _sparse.is_sparse(x):
            return _sparse.map_stored(partial(self._apply, **options), x, self._name)
        return self._apply(as_array(self._name, x), **options)

    def with_parameter(self, x: Operand, parameter: Operand) -> Array:
        assert self._activation.parameter is not None
        if type(parameter) in (float, int) and parameter == self._activation.parameter.default:
            return self(x)
        if not is_ready(parameter):
            parameter = as_array(self._name, parameter)
        if is_ready(x):
            return self._apply(x, parameter)
        parameter = jnp.asarray(parameter)
        if _sparse.is_sparse(x) and self._joint_shape(x.shape, parameter.shape) == x.shape:
            stored = _sparse.at_stored_entries(parameter, x, self._name)
            return _sparse.map_stored(lambda data: self._apply(data, stored), x, self._name)
        return self._apply(as_array(self._name, x), parameter)

    def _joint_shape(self, x: Shape, parameter: Shape) -> Shape:
        assert self._activation.parameter is not None
        try:
            return jnp.broadcast_shapes(x, parameter)
        except (TypeError, ValueError):
            raise ShapeError(
                f"{self._name}: {self._activation.parameter.name} has shape {parameter}, which "
                f"does not broadcast with x's shape {x}. For one value per channel of "
                "channels-first data, add trailing axes: (channels, 1, 1)."
            ) from None

    def _promote(self, x: Array, parameter: Array) -> tuple[Array, Array]:
        """x in the result's shape and type, and the parameter in the type its gradient sums in."""
        dtype = float_type(self._name, jnp.result_type(x, parameter))
        shape = self._joint_shape(x.shape, parameter.shape)
        x = jnp.broadcast_to(cast(as_float(self._name, x), dtype), shape)
        return x, spread(cast(as_float(self._name, parameter), accumulator_type(dtype)), x)

    def _value_jvp(
        self, primals: Sequence[Array], tangents: Tangents, **params: object
    ) -> tuple[Array, Array | None]:
        (x, *parameter), (dx, *dparameter) = primals, tangents
        params = {**params, "like_jax": "moving"} if "like_jax" in params else params
        y = self._value(*primals, **params)
        tangent = _along_parameter(partial(self._value_formula, **params), y, primals, *dparameter)
        if dx is not None:
            saved = y if self._activation.slope_from_output else x
            tangent = total(tangent, self._gradient.bind(dx, saved, *parameter, order=1, **params))
        return y, tangent

    def _gradient_jvp(
        self, primals: Sequence[Array], tangents: Tangents, **params: Any
    ) -> tuple[Array, Array | None]:
        (dy, x, *parameter), (ddy, dx, *dparameter) = primals, tangents
        result = self._gradient.bind(*primals, **params)
        formula = partial(self._gradient_formula, **params)
        tangent = _along_parameter(formula, result, primals, *dparameter)
        if ddy is not None:
            tangent = total(tangent, self._gradient.bind(ddy, x, *parameter, **params))
        if dx is not None and not self._activation.is_piecewise_linear:
            # In half precision the product would be rounded early, and could overflow.
            dy, dx, x = (cast(a, accumulator_type(a.dtype)) for a in (dy, dx, x))
            higher = {**params, "order": params["order"] + 1}
            term = self._gradient.bind(dy * dx, x, *parameter, **higher)
            tangent = total(tangent, cast(term, result.dtype))
        return result, tangent

    def _gradient_transpose(
        self, cotangent: Array, _: Linear, *point: Array, **params: object
    ) -> Tangents:
        return [self._gradient.bind(cotangent, *point, **params)]


def _gradient_shape_rule(activation: Activation) -> ShapeRule:
    if activation.parameter is not None:
        return shapes.gradient_with_parameter
    return shapes.gradient_from_output if activation.slope_from_output else shapes.gradient


def _along_parameter(
    formula: Callable[..., Array],
    result: Array,
    primals: Sequence[Array],
    dparameter: Array | None = None,
) -> Array | None:
    """The tangent's term from the parameter, the last operand, if there is one and it moves."""
    if dparameter is None:
        return None

    # Without the checkpoint, the formula's intermediates would be kept for the backward pass.
    @partial(jax.checkpoint, prevent_cse=False)
    def term(dparameter: Array, *primals: Array) -> Tangents:
        tangents = [*[None] * (len(primals) - 1), dparameter]
        return formula_tangents(lambda *a: [formula(*a)], [result], primals, tangents)

    (tangent,) = term(dparameter, *primals)
    return avals.shard_like(tangent, jax.typeof(result))
