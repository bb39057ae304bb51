"""The logistic function."""

from jax import Array

from jaxact.lowering._activations.arithmetic import (
    at_least,
    at_most,
    decay,
    one_plus_cubed,
    one_plus_squared,
    overflow_point,
    plain_decay,
    plain_exp,
    saturation_point,
    side,
)
from jaxact.lowering._activations.declaration import Activation
from jaxact.primitives._activations.operators import Elementwise
from jaxact.primitives._core.arguments import Operand


def logistic(x: Array) -> Array:
    t = at_least(at_most(-x, overflow_point(x)), -saturation_point(x))
    return 1 / (1 + plain_exp(t))


def logistic_slope(x: Array) -> Array:
    e = plain_decay(x)
    return e / one_plus_squared(e)


def _logistic_curvature(x: Array) -> Array:
    e = decay(x)
    return e.value * (side(x) * e.minus_one) / one_plus_cubed(e.value)


_SIGMOID = Elementwise(
    Activation(
        "sigmoid",
        value=logistic,
        slope=logistic_slope,
        curvature=_logistic_curvature,
        native=True,
    )
)


@_SIGMOID.public
def sigmoid(x: Operand) -> Array:
    """The logistic function, 1 / (1 + exp(-x)).

    >>> print(f"{jax.grad(jaxact.sigmoid)(20.0):.4e}")
    2.0612e-09
    """
    return _SIGMOID(x)
