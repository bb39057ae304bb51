"""Evaluates a GPU's elementwise program in NumPy, with the errors that an NVIDIA card may make.

Such a card keeps subnormals and rounds each product and sum on its own, as NumPy does. Each of its
other operations is here taken as far from the truth as it was ever measured to be.
"""

import functools
import itertools

import jax
import numpy as np
from jax.extend.core import Literal

from jaxact import _compat
from jaxact.primitives._core.uses import lowerings_of, uses_in

# The function, and its worst float32 error in ULP on 4 million samples on an H200.
_INEXACT = {
    "div": (np.divide, 2.0),
    "reciprocal": (np.reciprocal, 0.97),
    "exp": (np.exp, 1.9),
    "expm1": (np.expm1, 1.3),
    "log": (np.log, 0.86),
    "log1p": (np.log1p, 0.88),
    "tanh": (np.tanh, 5.1),
}
_EXACT = {
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply},
    **{"neg": np.negative, "abs": np.abs, "min": np.minimum, "max": np.maximum},
    **{"floor": np.floor, "round": np.rint, "square": np.square, "is_finite": np.isfinite},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "shift_left": np.left_shift},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    "select_n": lambda which, *cases: np.where(which, *reversed(cases)),
}


def outcomes(activation, order, x):
    """An activation's value or derivative at x, for each choice of its errors' directions."""
    for _ in range(order):
        activation = jax.grad(activation)
    uses = uses_in(jax.make_jaxpr(jax.vmap(activation))(x))
    # A piecewise linear activation has no primitive of the second order.
    for use in (use for use in uses if use.params.get("order", 0) == order):
        (lowered,) = lowerings_of(use, "cuda")
        for result in _each_way(lowered.trace(), [np.ones_like(x), x] if order else [x]):
            with np.errstate(over="ignore"):
                yield result.astype(x.dtype)


def _each_way(program, operands):
    counter = _Card(itertools.repeat(1))
    yield from counter.run(program, operands)
    for directions in itertools.product((1, -1), repeat=counter.inexact_steps):
        if -1 in directions:
            yield from _Card(iter(directions)).run(program, operands)


class _Card:
    def __init__(self, directions):
        self.directions = directions
        self.inexact_steps = 0

    def run(self, program, arguments):
        variables = (*_compat.open_jaxpr(program).constvars, *_compat.open_jaxpr(program).invars)
        known = dict(zip(variables, (*program.consts, *arguments), strict=True))

        def read(atom):
            value = atom.val if isinstance(atom, Literal) else known[atom]
            with np.errstate(invalid="ignore"):
                return np.asarray(value, atom.aval.dtype)

        for equation in program.eqns:
            operands = list(map(read, equation.invars))
            if (body := _compat.call_body(equation)) is not None:
                results = self.run(body, operands)
            else:
                with np.errstate(all="ignore"):
                    results = [self._step(equation, *operands)]
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, _compat.open_jaxpr(program).outvars))

    def _step(self, equation, x, *rest):
        name, result = equation.primitive.name, equation.outvars[0].aval
        if name in ("broadcast_in_dim", "convert_element_type"):
            return np.broadcast_to(x.astype(result.dtype), result.shape)
        if name == "bitcast_convert_type":
            return x.view(result.dtype)
        if name == "integer_pow":
            power = functools.reduce(np.multiply, [x] * abs(equation.params["y"]))
            return power if equation.params["y"] > 0 else self._inexact("reciprocal", power)
        if name == "div" and x.ndim == 0 and x == 1:
            return self._inexact("reciprocal", *rest)
        if name == "div" and rest[0].ndim == 0:  # XLA multiplies by a constant's inverse.
            return x * (1 / rest[0])
        return self._inexact(name, x, *rest) if name in _INEXACT else _EXACT[name](x, *rest)

    def _inexact(self, name, *operands):
        """The farthest float32 in one direction that is within the operation's error."""
        function, error = _INEXACT[name]
        self.inexact_steps += 1
        true, direction = function(*map(np.float64, operands)), next(self.directions)
        spacing = np.maximum(np.ldexp(1.0, np.frexp(true)[1] - 24), 2.0**-149)
        limit = true + direction * error * spacing
        result = np.float32(limit)
        too_far = direction * (result - limit) > 0
        result = np.where(too_far, np.nextafter(result, np.float32(-direction * np.inf)), result)
        rounded = np.float32(true)
        return np.where(np.isfinite(rounded) & (rounded != 0), result, rounded)
