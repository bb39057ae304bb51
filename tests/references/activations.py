"""What each activation and its first two derivatives should be, and how far off a result is.

The closed forms are written over a `Math` namespace, so that one text serves NumPy and XLA in
float64 (for results up to float32) and mpmath (for float64 results). The tests check them against
numerical derivatives of the textbook definitions.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import mpmath
import numpy as np

Number = Any
Derivatives = tuple[Number, Number, Number]


class Math(NamedTuple):
    number: Callable[[str], Number]
    where: Callable[..., Number]
    exp: Callable[[Number], Number]
    expm1: Callable[[Number], Number]
    log: Callable[[Number], Number]
    log1p: Callable[[Number], Number]
    erfc: Callable[[Number], Number]

    def clip(self, x: Number, low: float, high: float) -> Number:
        return self.where(x < low, low, self.where(x > high, high, x))

    def magnitude(self, x: Number) -> Number:
        """|x|, stopped far beyond where exp(-|x|) underflows, so that inf * 0 never arises."""
        return self.clip(abs(x), 0, 2000)


NUMPY = Math(float, np.where, np.exp, np.expm1, np.log, np.log1p, np.vectorize(math.erfc, "d"))
MPMATH = Math(
    mpmath.mpf,
    lambda condition, a, b: mpmath.mpf(a if condition else b),
    *(mpmath.exp, mpmath.expm1, mpmath.log, mpmath.log1p, mpmath.erfc),
)

ROOT_HALF = "0.7071067811865475244008443621048490392848"
ROOT_TWO_OVER_PI = "0.7978845608028653558798921198687637369517"
SELU_SCALE = "1.0507009873554804934193349852946"
SELU_ALPHA = "1.6732632423543772848170429916717"


class Limits(NamedTuple):
    """At -inf, where None means that it is undefined, and at +inf. Later derivatives tend to 0."""

    left_value: float | None
    left_slope: float | None
    right_value: float
    right_slope: float


class Parameter(NamedTuple):
    name: str
    formula: Callable[[np.ndarray, np.ndarray], np.ndarray]


class Reference(NamedTuple):
    """All that the tests know of an activation."""

    formulas: Callable[[Math, Number], Derivatives]
    # The textbook's, which mpmath differentiates numerically.
    definition: Callable[[Number], Number]
    limits: Limits
    # In ULP, for the value and the two derivatives in float32 and float64.
    bounds: tuple[int, int, int] = (4, 8, 16)
    # For each order, an open interval around a zero, where the ULP is taken at 0.25 or more.
    crossings: tuple[tuple[float, float] | None, ...] = (None, None, None)
    argument: str = "x"
    parameter: Parameter | None = None
    keeps_integers: bool = False


INF = math.inf
RECTIFIER, STEP, SIGNED_STEP = Limits(0, 0, INF, 1), Limits(0, 0, 1, 0), Limits(-1, 0, 1, 0)
TIGHT = (2, 4, 8)
DIP = (None, (-4.0, 4.0), (-4.0, 4.0))
HALF_PRECISION_BOUNDS = (1, 1, 2)

REFERENCES: dict[str, Reference] = {}


def record(*facts: Any, **more: Any) -> Callable[[Any], Any]:
    """Enters an activation's closed forms, under their name, with the rest of its `Reference`."""

    def enter(formulas: Any) -> Any:
        REFERENCES[formulas.__name__] = Reference(formulas, *facts, **more)
        return formulas

    return enter


def _logistic(m: Math, x: Number) -> tuple[Number, Number, Number]:
    """sigmoid(x), sigmoid(-x) and exp(-|x|)."""
    e = m.exp(-m.magnitude(x))
    return m.where(x < 0, e, 1) / (1 + e), m.where(x < 0, 1, e) / (1 + e), e


def _tanh(m: Math, x: Number) -> Number:
    t = m.expm1(-2 * m.magnitude(x))
    return m.where(x < 0, t, -t) / (2 + t)


@record(lambda x: max(x, 0), RECTIFIER, keeps_integers=True)
def relu(m: Math, x: Number) -> Derivatives:
    return m.where(x < 0, 0, x), m.where(x > 0, 1.0, 0.0), 0.0


@record(lambda x: min(max(x, 0), 6), Limits(0, 0, 6, 0), keeps_integers=True)
def relu6(m: Math, x: Number) -> Derivatives:
    return m.clip(x, 0, 6), m.where((x > 0) & (x < 6), 1.0, 0.0), 0.0


@record(
    lambda x: max(x, x / 100),
    Limits(-INF, 0.01, INF, 1),
    parameter=Parameter("negative_slope", lambda x, a: np.where(x < 0, a * x, x)),
)
def leaky_relu(m: Math, x: Number) -> Derivatives:
    slope = m.where(x >= 0, 1.0, m.number("0.01"))
    return slope * x, slope, 0.0


@record(lambda x: min(max(x, -1), 1), SIGNED_STEP)
def hard_tanh(m: Math, x: Number) -> Derivatives:
    return m.clip(x, -1, 1), m.where(abs(x) > 1, 0.0, 1.0), 0.0


@record(lambda x: mpmath.mpf(min(max(x + 3, 0), 6)) / 6, STEP)
def hard_sigmoid(m: Math, x: Number) -> Derivatives:
    return (m.clip(x, -3, 3) + 3) / 6, m.where(abs(x) < 3, 1.0, 0.0) / 6, 0.0


@record(lambda x: x * mpmath.mpf(min(max(x + 3, 0), 6)) / 6, RECTIFIER, crossings=DIP)
def hard_swish(m: Math, x: Number) -> Derivatives:
    inner = m.clip(x, -3, 3)
    return (
        m.where(x >= 3, x, inner * (inner + 3) / 6),
        m.where(x >= 3, 1, m.where(x <= -3, 0, (2 * inner + 3) / 6)),
        m.where(abs(x) >= 3, 0, (0 * inner + 1) / 3),
    )


def _scaled_elu(m: Math, x: Number, scale: Number, alpha: Number) -> Derivatives:
    left = -m.magnitude(x)
    curve = scale * alpha * m.exp(left)
    value = scale * m.where(x > 0, x, alpha * m.expm1(left))
    return value, m.where(x > 0, scale, curve), m.where(x > 0, 0, curve)


@record(
    lambda x: x if x > 0 else mpmath.exp(x) - 1,
    Limits(-1, 0, INF, 1),
    bounds=TIGHT,
    parameter=Parameter("alpha", lambda x, a: np.where(x < 0, a * np.expm1(x), x)),
)
def elu(m: Math, x: Number) -> Derivatives:
    return _scaled_elu(m, x, 1, 1)


@record(
    lambda x: max(x, 0) + mpmath.exp(min(x, 0)) - 1,
    Limits(-1, 0, INF, 1),
    parameter=Parameter("alpha", lambda x, a: np.where(x < 0, a * np.expm1(x / a), x)),
)
def celu(m: Math, x: Number) -> Derivatives:
    return elu(m, x)


@record(
    lambda x: (
        mpmath.mpf(SELU_SCALE) * (x if x > 0 else mpmath.mpf(SELU_ALPHA) * (mpmath.exp(x) - 1))
    ),
    Limits(-float(SELU_SCALE) * float(SELU_ALPHA), 0, INF, float(SELU_SCALE)),
)
def selu(m: Math, x: Number) -> Derivatives:
    return _scaled_elu(m, x, m.number(SELU_SCALE), m.number(SELU_ALPHA))


@record(lambda x: 1 / (1 + mpmath.exp(-x)), STEP, bounds=(3, 4, 8))
def sigmoid(m: Math, x: Number) -> Derivatives:
    p, q, _ = _logistic(m, x)
    return p, p * q, -p * q * _tanh(m, x / 2)


@record(mpmath.tanh, SIGNED_STEP, bounds=TIGHT)
def tanh(m: Math, x: Number) -> Derivatives:
    p, q, _ = _logistic(m, 2 * x)
    t = _tanh(m, x)
    return t, 4 * p * q, -8 * p * q * t


@record(lambda x: x / (1 + abs(x)), SIGNED_STEP, bounds=TIGHT)
def softsign(m: Math, x: Number) -> Derivatives:
    q = 1 / (1 + abs(x))
    inner = m.clip(x, -1e30, 1e30)
    return inner / (1 + abs(inner)), q * q, m.where(x < 0, 2, -2) * q * q * q


@record(lambda x: mpmath.log(1 + mpmath.exp(x)), RECTIFIER, bounds=TIGHT)
def softrelu(m: Math, x: Number) -> Derivatives:
    p, q, e = _logistic(m, x)
    return m.where(x < 0, 0, x) + m.log1p(e), p, p * q


@record(lambda x: -mpmath.log(1 + mpmath.exp(-x)), Limits(-INF, 1, 0, 0), bounds=TIGHT)
def log_sigmoid(m: Math, x: Number) -> Derivatives:
    value, first, second = softrelu(m, -x)
    return -value, first, -second


@record(
    lambda y: mpmath.log(mpmath.exp(y) - 1),
    Limits(None, None, INF, 1),
    crossings=((0.5, 1.0), None, None),
    argument="y",
)
def softrelu_inverse(m: Math, y: Number) -> Derivatives:
    gap = m.where(y < 0, math.nan, abs(m.expm1(-m.magnitude(y))))
    return y + m.log(gap), 1 / gap, -m.exp(-m.magnitude(y)) / gap / gap


@record(
    lambda x: mpmath.log(mpmath.log(1 + mpmath.exp(x))),
    Limits(-INF, 1, INF, 0),
    crossings=((0.0, 1.0), None, None),
)
def log_softrelu(m: Math, x: Number) -> Derivatives:
    p, q, e = _logistic(m, x)
    tail = m.log1p(e)
    # On the left softrelu(x) = e (1 + h). Far out, h needs its series.
    series = e * (e * (e * (e / 5 - 0.25) + m.number("1") / 3) - 0.5)
    h = m.where(e < 1e-5, series, tail / e - 1)
    size = m.where(x < 0, 1 + h, x + tail)
    first = 1 / ((1 + e) * size)
    second = m.where(x < 0, h * first, q - first) * first
    return m.where(x < 0, x, 0) + m.log(size), first, second


def _gated(m: Math, x: Number, gate: Number, first: Number, second: Number) -> Derivatives:
    """x times a gate, given the gate's value and derivatives."""
    inner = m.clip(x, -2000, 2000)
    return m.where(x < 0, inner, x) * gate, gate + inner * first, 2 * first + inner * second


@record(lambda x: x / (1 + mpmath.exp(-x)), RECTIFIER, crossings=DIP)
def silu(m: Math, x: Number) -> Derivatives:
    p, q, _ = _logistic(m, x)
    return _gated(m, x, p, p * q, p * q * (q - p))


@record(lambda x: x * mpmath.tanh(mpmath.log(1 + mpmath.exp(x))), RECTIFIER, crossings=DIP)
def mish(m: Math, x: Number) -> Derivatives:
    p, q, _ = _logistic(m, x)
    # exp(-softrelu(x)) is q, which gives its tanh and sech**2 with no logarithm.
    t = p * (1 + q) / (1 + q * q)
    sech_squared = (2 * q / (1 + q * q)) ** 2
    return _gated(m, x, t, sech_squared * p, sech_squared * p * (q - 2 * t * p))


@record(
    lambda x: x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 44715 * x**3 / 10**6))),
    RECTIFIER,
    crossings=DIP,
)
def gelu_tanh(m: Math, x: Number) -> Derivatives:
    inner = m.clip(x, -2000, 2000)
    c, k = 2 * m.number(ROOT_TWO_OVER_PI), m.number("0.044715")
    p, q, _ = _logistic(m, c * (inner + k * inner**3))
    slope, bend = c * (1 + 3 * k * inner**2), 6 * c * k * inner
    return _gated(m, x, p, p * q * slope, p * q * (bend + (q - p) * slope**2))


@record(lambda x: x * mpmath.ncdf(x), RECTIFIER, bounds=(6, 8, 16), crossings=DIP)
def gelu_erf(m: Math, x: Number) -> Derivatives:
    inner = m.clip(x, -2000, 2000)
    density = m.exp(-inner * inner / 2) * m.number(ROOT_TWO_OVER_PI) / 2
    return _gated(m, x, m.erfc(-inner * m.number(ROOT_HALF)) / 2, density, -inner * density)


def function(module: Any, name: str) -> Callable[[Any], Any]:
    """The function that a reference's name stands for, in a module with `jax.nn`'s names."""
    if name.startswith("gelu"):
        return lambda x: module.gelu(x, approximate=name == "gelu_tanh")
    return getattr(module, name)


def ulp_error(
    name: str, order: int, x: Any, got: Any, true: Any, dtype: Any, xp: Any = np, rest: Any = 0.0
) -> Any:
    """|got - (true + rest)| in units of `dtype`'s spacing there. The arrays are float64."""
    info = ml_dtypes.finfo(dtype)
    tiny = float(info.tiny)
    size = xp.abs(true)
    floor = tiny
    if crossing := REFERENCES[name].crossings[order]:
        floor = xp.where((crossing[0] < x) & (x < crossing[1]), 0.25, tiny)
    size = xp.where(size > floor, size, floor)
    binade = (size.view(xp.int64) & (0x7FF << 52)).view(xp.float64)
    error = xp.abs(got - true - rest) / binade * 2.0**info.nmant
    # An infinity is right if the true value rounds to it.
    overflows = (size >= float(info.max) * (1 + float(info.eps) / 4)) & (got == true * math.inf)
    flushed = (got == 0) & (xp.abs(true) < 2 * tiny) & (info.dtype != np.float16)
    both_nan = xp.isnan(got) & xp.isnan(true)
    return xp.where(overflows | flushed | both_nan, 0, xp.where(xp.isnan(error), math.inf, error))


def in_float64(name: str, x: np.ndarray) -> np.ndarray:
    """The value and the two derivatives at x, stacked."""
    with np.errstate(all="ignore"):
        return np.array([np.broadcast_to(y, x.shape) for y in REFERENCES[name].formulas(NUMPY, x)])


def _in_mpmath(name: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The three true values, each as the sum of two float64 numbers."""
    true = in_float64(name, x)
    rest = np.zeros_like(true)
    with mpmath.workdps(40):
        for i in np.flatnonzero(np.isfinite(true[0]) & np.isfinite(x)):
            for order, y in enumerate(REFERENCES[name].formulas(MPMATH, mpmath.mpf(x[i]))):
                true[order, i] = float(y)
                rest[order, i] = float(y - true[order, i])
    return true, rest


def measure(name: str, x: np.ndarray) -> Callable[[int, Any], np.ndarray]:
    """A function from an order, and a result for each of the inputs x, to its errors in ULP.

    A subnormal input may be read as 0, except in float16.
    """
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        if x.dtype == np.float64:
            true, rest = _in_mpmath(name, wide)
        else:
            true, rest = in_float64(name, wide), np.zeros(3)
        at_zero = in_float64(name, np.zeros(1))
    subnormal = (np.abs(wide) < float(ml_dtypes.finfo(x.dtype).tiny)) & (x.dtype != np.float16)

    def errors(order: int, result: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            got = np.asarray(result).astype(np.float64)
            error = ulp_error(name, order, wide, got, true[order], x.dtype, rest=rest[order])
            as_zero = ulp_error(name, order, 0.0, got[subnormal], at_zero[order], x.dtype)
        error[subnormal] = np.minimum(error[subnormal], as_zero)
        return error

    return errors
