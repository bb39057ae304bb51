"""Fits the activations' polynomials and writes jaxact/lowering/_activations/coefficients.py.

    python tools/fit_coefficients.py

Each fit is a weighted near-minimax approximation, found by Lawson's reweighted least squares in
60-digit arithmetic. The weight turns an error in the fitted term into the relative error that it
causes in the function built on it, so that is the figure written beside each table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parents[1] / "jaxact/lowering/_activations/coefficients.py"
DIGITS = 60
NODES_PER_COEFFICIENT = 8
ROUNDS = 20

Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """`target` on an interval, as a polynomial P or a ratio P / Q with Q(0) = 1."""

    name: str
    identity: str
    target: Function
    weight: Function
    # For each type: the interval, the degree of P and the degree of Q.
    plans: dict[str, tuple[tuple[float, float], int, int]]


def normal_tail(a: mp.mpf) -> mp.mpf:
    """Phi(-a) without its Gaussian factor."""
    return mp.ncdf(-a) * mp.exp(a * a / 2)


def shortfall(f: mp.mpf) -> mp.mpf:
    return 1 - mp.log1p(f) / f


def log_softrelu(x: mp.mpf) -> mp.mpf:
    return mp.log(mp.log1p(mp.exp(x)))


FITS = (
    Fit(
        "EXPM1",
        "expm1(r) = r + r**2 P(r)",
        target=lambda r: (mp.expm1(r) - r) / r**2,
        weight=lambda r: abs(r**2 / mp.expm1(r)),
        plans={"float32": ((-0.347, 0.347), 4, 0), "float64": ((-0.347, 0.347), 10, 0)},
    ),
    Fit(
        "LOG1P",
        "log1p(f) = f - f**2 / (2 + f P(f))",
        target=lambda f: (f / shortfall(f) - 2) / f,
        # The relative error of log1p, plus a little of the shortfall's, which log_softrelu uses.
        weight=lambda f: shortfall(f) ** 2 * f / mp.log1p(f) + shortfall(f) / 32,
        plans={"float32": ((0, 1), 5, 0), "float64": ((0, 1), 17, 0)},
    ),
    Fit(
        "LOG1P_NEAR_0",
        "log1p(g) = g - g**2 / (2 + g P(g))",
        target=lambda g: (g / shortfall(g) - 2) / g,
        weight=lambda g: shortfall(g) ** 2 * g / mp.log1p(g),
        plans={"float32": ((-0.324, 0.354), 5, 0), "float64": ((-0.324, 0.354), 16, 0)},
    ),
    Fit(
        "LOG1M",
        "log1p(-f) = -f - f**2 P(f)",
        target=lambda f: -(mp.log1p(-f) + f) / f**2,
        weight=lambda f: f**2 / -mp.log1p(-f),
        plans={"float32": ((0, 0.368), 6, 0), "float64": ((0, 0.368), 15, 0)},
    ),
    Fit(
        "TANH",
        "tanh(x) = x + x z P(z), z = x**2",
        target=lambda z: (mp.tanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        weight=lambda z: z * mp.sqrt(z) / mp.tanh(mp.sqrt(z)),
        plans={"float32": ((0, 0.4805), 4, 0), "float64": ((0, 0.4805), 11, 0)},
    ),
    Fit(
        "NORMAL_TAIL",
        "Phi(-a) = exp(-a**2 / 2) / (2 + a (sqrt(2 pi) - P(a) / Q(a)))",
        target=lambda a: mp.sqrt(2 * mp.pi) - (1 / normal_tail(a) - 2) / a,
        weight=lambda a: a * normal_tail(a),
        plans={"float32": ((0, 13.5), 3, 4), "float64": ((0, 38.0), 9, 10)},
    ),
    Fit(
        "LOG_SINHC",
        "log(expm1(y) / y) = y / 2 + z P(z), z = y**2",
        target=lambda z: mp.log(2 * mp.sinh(mp.sqrt(z) / 2) / mp.sqrt(z)) / z,
        weight=lambda z: 4 * z,
        plans={"float32": ((0, 1), 2, 0), "float64": ((0, 1), 6, 0)},
    ),
    Fit(
        "LOG_SOFTRELU",
        "log(log(1 + exp(x))) = P(x)",
        target=log_softrelu,
        weight=lambda x: 1 / max(abs(log_softrelu(x)), mp.mpf(0.25)),
        plans={"float32": ((-1, 2), 10, 0), "float64": ((-1, 2), 24, 0)},
    ),
)


def chebyshev_nodes(low: float, high: float, count: int) -> list[mp.mpf]:
    angles = (mp.pi * (k + 0.5) / count for k in range(count))
    return [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]


def evaluate(coefficients: Sequence[mp.mpf], x: mp.mpf) -> mp.mpf:
    return mp.fsum(c * x**k for k, c in enumerate(coefficients))


def least_squares(rows: list[list[mp.mpf]], values: list[mp.mpf]) -> list[mp.mpf]:
    """Solves the normal equations, with digits to spare for their squared condition number."""
    with mp.workdps(2 * DIGITS):
        columns = list(zip(*rows, strict=True))
        gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
        return list(mp.lu_solve(gram, mp.matrix([mp.fdot(a, values) for a in columns])))


def solve(fit: Fit, dtype: str) -> tuple[list[mp.mpf], list[mp.mpf], float]:
    """Returns P and Q, lowest power first, and the largest weighted error."""
    interval, p_degree, q_degree = fit.plans[dtype]
    xs = chebyshev_nodes(*interval, NODES_PER_COEFFICIENT * (p_degree + q_degree + 1))
    nodes = [(x, fit.target(x), fit.weight(x)) for x in xs]
    emphasis = [mp.mpf(1)] * len(nodes)
    q = [mp.mpf(1)]
    for round_number in range(ROUNDS):
        rows, values = [], []
        for (x, y, weight), extra in zip(nodes, emphasis, strict=True):
            # P - y Q is linear in the unknowns; dividing by the last Q makes it P / Q - y.
            scale = weight * mp.sqrt(extra) / evaluate(q, x)
            p_terms = [scale * x**k for k in range(p_degree + 1)]
            rows.append(p_terms + [-scale * y * x**k for k in range(1, q_degree + 1)])
            values.append(scale * y)
        solution = least_squares(rows, values)
        p, q = solution[: p_degree + 1], [mp.mpf(1), *solution[p_degree + 1 :]]
        errors = [abs(evaluate(p, x) / evaluate(q, x) - y) * weight for x, y, weight in nodes]
        worst = max(errors)
        if round_number >= 3:  # Until Q has settled, the errors say little about where to push.
            emphasis = [e * error / worst for e, error in zip(emphasis, errors, strict=True)]
    return p, q, float(worst)


def table(name: str, polynomials: dict[str, list[mp.mpf]]) -> list[str]:
    lines = [f"{name} = {{"]
    for dtype, coefficients in polynomials.items():
        rounded = (np.dtype(dtype).type(float(c)) for c in coefficients)
        lines += [f'    "{dtype}": (', *(f"        {c!s}," for c in rounded), "    ),"]
    return [*lines, "}"]


def render(fit: Fit) -> str:
    with mp.workdps(DIGITS):
        solutions = {dtype: solve(fit, dtype) for dtype in fit.plans}
    lines = [f"# {fit.identity}"]
    for dtype, (_, _, error) in solutions.items():
        low, high = fit.plans[dtype][0]
        lines.append(f"# {dtype}: on [{low}, {high}], error {error:.1e} before rounding")
    numerators = {dtype: p for dtype, (p, _, _) in solutions.items()}
    denominators = {dtype: q for dtype, (_, q, _) in solutions.items() if len(q) > 1}
    if not denominators:
        return "\n".join(lines + table(fit.name, numerators))
    return "\n".join(
        lines + table(f"{fit.name}_P", numerators) + table(f"{fit.name}_Q", denominators)
    )


def source() -> str:
    header = '"""Coefficients, lowest power first. Written by tools/fit_coefficients.py."""'
    return "\n\n".join([header, *map(render, FITS)]) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(source())
    print(f"Wrote {OUTPUT}")
