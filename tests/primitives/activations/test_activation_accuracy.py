"""The activations' error bounds, limits and higher derivatives."""

import json
import runpy
from functools import cache
from pathlib import Path

import chex
import gpu_arithmetic
import jax
import jax.numpy as jnp
import ml_dtypes
import mpmath
import numpy as np
import pytest
from fingerprints import expression_digest, fingerprint, kernel_fingerprint
from harness import ROOT, choices, distinct_lowerings, run, uses_of
from jax.extend.core import Literal
from references import activations as references
from references.activations import HALF_PRECISION_BOUNDS, REFERENCES

import jaxact
from jaxact import _compat
from jaxact.lowering._activations import coefficients

SWEEP = ROOT / "bench/accuracy.json"
NAMES = list(REFERENCES)
INF = np.inf
SELU_SCALE = float(references.SELU_SCALE)


def reverse(f):
    return lambda x: jax.vjp(f, x)[1](jnp.ones_like(x))[0]


def forward(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def derivatives(f, modes):
    """f, and the result of applying each further one of `modes`."""
    functions = [f]
    for mode in modes:
        functions.append(mode(functions[-1]))
    return functions


def together(functions):
    return lambda x: [f(x) for f in functions]


def public(name):
    return references.function(jaxact, name)


def branch_points(dtype):
    """Every magnitude at which some formula clamps, switches form or changes its power of two."""
    info, log2 = np.finfo(dtype), np.log(2)
    vanishing, saturation = -1.5 * info.minexp * log2, (info.nmant + 4) * log2
    powers = [0.5, 1, 1.5, 2, 2.5, info.maxexp - 3.5, info.maxexp - 0.5, info.maxexp]
    exponents = np.array([vanishing, saturation, *np.multiply(powers, log2)])
    exponents = np.append(exponents, (np.array([-1, 0, 0.5, 1.5]) - info.minexp) * log2)
    cubic_limit = np.cbrt(vanishing / (0.044715 * np.sqrt(8 / np.pi)))
    fixed = [1, 2, 3, 6, 4 / info.eps, cubic_limit, cubic_limit / 1.5]
    extremes = [info.tiny, 2 * info.tiny, 4 * info.tiny, np.sqrt(info.tiny) / 1.5, info.max / 1.5]
    extremes += [info.max / SELU_SCALE]
    return np.array([*exponents, *exponents / 2, *np.sqrt(2 * exponents), *fixed, *extremes], dtype)


@cache
def worst_inputs():
    return {name: entry["jaxact"]["worst"] for name, entry in json.loads(SWEEP.read_text()).items()}


def sample(name, dtype, count):
    """Seeded inputs at every scale, the full sweep's worst, and both sides of each branch point."""
    rng = np.random.default_rng(0)
    reach = -1.1 * np.log(np.finfo(dtype).tiny)
    spread = [rng.uniform(-r, r, count) for r in (1, 4, np.sqrt(2 * reach), reach)]
    patterns = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    worst = [float(worst["x"]) for worst in worst_inputs().get(name, ())]
    edges = np.append(branch_points(dtype), np.zeros(1, dtype))
    edges = np.concatenate([edges, np.nextafter(edges, -INF), np.nextafter(edges, INF)])
    parts = [*spread, patterns[~np.isnan(patterns)], worst, edges, -edges, [INF, -INF, np.nan]]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


def assert_within(bounds, errors, x, results, orders=(0, 1, 2)):
    for order, result in zip(orders, results, strict=True):
        assert result.dtype == x.dtype
        error = errors(order, result)
        assert error.max() <= bounds[order], f"order {order} at {x.flat[error.argmax()]!r}"


@cache
def float32_case(name):
    x = sample(name, np.float32, 10_000)
    return x, references.measure(name, x)


@pytest.mark.parametrize("name", NAMES)
def test_reference_matches_the_definition(name):
    points = [-8.25, -3.5, -1.75, -0.3, -1e-9, 1e-9, 0.4, 0.9, 2.5, 5.5, 8.25]
    if not name.startswith("gelu"):
        points += [-40, -12, 12, 40]
    formulas = REFERENCES[name].formulas
    with mpmath.workdps(80):
        for x in [x for x in points if x > 0 or REFERENCES[name].limits.left_value is not None]:
            true = list(mpmath.diffs(REFERENCES[name].definition, mpmath.mpf(x), 2))
            closed = formulas(references.MPMATH, mpmath.mpf(x))
            for exact, value in zip(true, closed, strict=True):
                assert abs(value - exact) <= 1e-20 * abs(exact) + 1e-60
            in_float64 = references.in_float64(name, np.array([x], float))[:, 0]
            np.testing.assert_allclose(in_float64, np.array(true, float), rtol=1e-10, atol=1e-60)


def test_coefficients_come_from_the_script():
    script = runpy.run_path(str(ROOT / "tools/fit_coefficients.py"))
    shipped = Path(coefficients.__file__).read_text()
    assert all(f"# {fit.identity}\n" in shipped for fit in script["FITS"])
    assert script["render"](script["FITS"][0]) in shipped  # Refitting them all takes too long.


@pytest.mark.parametrize("name", NAMES)
def test_the_sweep_is_of_today_s_formulas(name):
    swept, advice = json.loads(SWEEP.read_text()).get(name, {}), f"run bench/accuracy.py {name}"
    assert swept.get("fingerprint") == fingerprint(public(name)), advice
    assert swept.get("kernel", {}).get("fingerprint") == kernel_fingerprint(public(name)), advice


def test_the_kernels_are_written_from_today_s_formulas():
    script = runpy.run_path(str(ROOT / "tools/write_activation_kernels.py"))
    assert script["TARGET"].read_text() == script["source"](), "Run the script."


def test_a_fingerprint_sees_constants_and_order_but_not_calls():
    assert fingerprint(jaxact.elu) != fingerprint(jaxact.celu) != fingerprint(jaxact.selu)
    assert fingerprint(jaxact.tanh) == fingerprint(jax.jit(jaxact.tanh))
    assert expression_digest(lambda x: x * 0.5) != expression_digest(lambda x: x * 0.50001)
    assert expression_digest(lambda x: x - x * x) != expression_digest(lambda x: x * x - x)


def evaluate_with_masked_products(jaxpr, *arguments):
    """As with AVX-512, where a factor that was selected to be 1 leaves the other's bits alone."""
    opened = _compat.open_jaxpr(jaxpr)
    known = dict(zip((*opened.constvars, *opened.invars), (*jaxpr.consts, *arguments), strict=True))

    def read(atom):
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if (body := _compat.call_body(equation)) is not None:
            results = evaluate_with_masked_products(body, *operands)
        else:
            results = _compat.bind_again(equation, operands)
        if equation.primitive.name == "mul":
            a, b = map(np.asarray, operands)
            results = [np.where(b == 1, a, np.where(a == 1, b, results[0]))]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, opened.outvars))


@pytest.mark.parametrize("name", NAMES)
def test_subnormals_do_not_depend_on_whether_a_product_by_1_is_skipped(name):
    x = np.float32([-1.17e-38, -1e-45, 1e-45, 1.17e-38])
    (lowered,) = choices(uses_of(public(name), x), "portable")
    results = evaluate_with_masked_products(lowered.trace(), x)
    assert_within(REFERENCES[name].bounds, references.measure(name, x), x, results, (0,))


def test_error_measure():
    x = np.float32([1, 1, 1, 1, 3, 2e-38, 3e-38, np.nan, np.nan, INF])
    got = np.float32([1, 1 + 2**-23, 1 - 2**-24, np.nan, 3 + 2**-21, 0, 0, np.nan, 0, 3e38])
    errors = references.measure("relu", x)(0, got)
    np.testing.assert_array_equal(errors[[0, 1, 2, 3, 4, 5, 7, 8]], [0, 1, 0.5, INF, 2, 0, 0, INF])
    assert errors[6] > 1e6 and errors[9] == INF


def every_input(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_input(name, dtype):
    x, program = every_input(dtype), together(derivatives(public(name), [reverse, forward]))
    errors = references.measure(name, x)
    for results in jax.jit(program)(x), run("gpu", program, x, jit=jax.jit):
        assert_within(HALF_PRECISION_BOUNDS, errors, x, results)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_bounds_hold_in_a_gpu_s_arithmetic(name, dtype):
    if dtype == np.float32:
        (x, errors), bounds = float32_case(name), REFERENCES[name].bounds
    else:
        x, bounds = every_input(dtype), HALF_PRECISION_BOUNDS
        errors = references.measure(name, x)
    for order in range(3):
        for result in gpu_arithmetic.outcomes(public(name), order, x):
            assert_within(bounds, errors, x, [result], [order])


@pytest.mark.parametrize(
    "name, low, high, measured",
    [("softsign", 2.1401624e7, 2.1401624e7, 2.78), ("softrelu", 8.31e-4, 8.312e-4, 2.16)],
)
def test_the_model_is_no_kinder_to_the_portable_formulas_than_an_h200_was(
    name, low, high, measured
):
    """The card's worst input was recorded to a few digits: ± a value from `low` to `high`."""
    x = np.unique(np.linspace(low, high, 1000, dtype=np.float32))
    x = np.concatenate([x, -x])
    errors = references.measure(name, x)
    with jaxact.implementation("portable"):
        results = list(gpu_arithmetic.outcomes(public(name), 0, x))
    assert max(errors(0, result).max() for result in results) >= measured


@pytest.mark.parametrize("name", ["relu", "elu", "gelu_erf", "sigmoid"])
def test_float32_eagerly_in_both_modes(name):
    x, errors = float32_case(name)
    f = public(name)
    functions = [f, forward(f), reverse(f), forward(forward(f)), reverse(reverse(f))]
    assert_within(REFERENCES[name].bounds, errors, x, together(functions)(x), (0, 1, 1, 2, 2))
    with jax.debug_nans(True):
        assert_has_limits(name, together(derivatives(f, [reverse, reverse])), x)


def assert_has_limits(name, program, like):
    """`program` gives the value and two derivatives, and is compiled for an array `like` this."""
    limits = REFERENCES[name].limits
    for x, value, slope in (-INF, *limits[:2]), (INF, *limits[2:]):
        if value is not None:
            results = np.array(program(np.full_like(like, x)))
            np.testing.assert_array_equal(results[:, 0], np.float32([value, slope, 0]))


@pytest.mark.parametrize("name", NAMES)
def test_float32_under_jit(name):
    x, errors = float32_case(name)
    program = together(derivatives(public(name), [reverse, reverse]))
    for lowering in distinct_lowerings(program, x):
        assert_within(REFERENCES[name].bounds, errors, x, run(lowering, program, x, jit=jax.jit))
        assert_has_limits(
            name, lambda x, lowering=lowering: run(lowering, program, x, jit=jax.jit), x
        )
    on_gpu = jax.jit(program).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    for unwanted in "f64", "optimization_barrier", "reduce_precision", "custom_call":
        assert unwanted not in on_gpu


@pytest.mark.parametrize("name", NAMES)
def test_float64(name):
    x = sample(name, np.float64, 150)
    program = together(derivatives(public(name), [forward, reverse]))
    errors = references.measure(name, x)
    with jax.enable_x64(True):
        for lowering in distinct_lowerings(program, x, among=["cpu", "gpu"]):
            results = run(lowering, program, x, jit=jax.jit)
            assert_within(REFERENCES[name].bounds, errors, x, results)


PRODUCERS = [
    jax.jit(lambda x: x * 1.7),
    jax.jit(lambda x: x - 2.75),
    jax.jit(lambda x: x.T.reshape(-1)[1::2]),
    jaxact.silu,
]


@pytest.mark.parametrize("name", ["softrelu", "tanh", "gelu_tanh", "gelu_erf", "hard_sigmoid"])
def test_bounds_survive_fusion_with_the_caller(name):
    """XLA may merge the caller's constants, or its last multiply, into a formula's first step."""
    x = np.random.default_rng(1).uniform(-12, 12, (3, 5001)).astype(np.float32)
    both = together(derivatives(public(name), [reverse]))
    for produce in PRODUCERS:
        inputs = np.asarray(produce(x))
        results = jax.jit(lambda x, produce=produce: both(produce(x)))(x)
        errors = references.measure(name, inputs)
        assert_within(REFERENCES[name].bounds, errors, inputs, results, (0, 1))


@pytest.mark.parametrize("name", NAMES)
def test_third_and_fourth_derivatives(name):
    points = np.float32([-30, -6.5, -2.5, -1.25, -0.5, -1e-3, 0, 1e-3, 0.3, 0.7, 1.5, 2.25, 4, 30])
    tails = np.float32([50, 87, 95, 130, 132, 1e4, 1e13, 1e20, 3e38, INF])
    if REFERENCES[name].limits.left_value is None:
        points = points[points > 0.1]
    else:
        tails = np.append(tails, -tails)
    # At 0 the elu family takes the left side's derivatives, and softsign the right side's.
    side = -1 if name in ("elu", "celu", "selu") else 1
    with mpmath.workdps(30):
        true = [
            list(mpmath.diffs(REFERENCES[name].definition, float(x), 4, direction=side))
            for x in points
        ]
    functions = derivatives(public(name), [reverse, forward, reverse, forward])[3:]
    results = jax.jit(together(functions))(np.append(points, tails))
    for order, result in zip((3, 4), np.asarray(results), strict=True):
        expected = np.array([row[order] for row in true], float)
        tolerance = 1e-5 * np.abs(expected).max() + 1e-20
        np.testing.assert_allclose(result[: len(points)], expected, rtol=0, atol=tolerance)
        np.testing.assert_array_less(np.abs(result[len(points) :]), 1e-4)
        np.testing.assert_array_equal(result[len(points) :][np.isinf(tails)], 0)


def test_softrelu_inverse_at_its_pole():
    functions = derivatives(jaxact.softrelu_inverse, [reverse] * 4)
    results = jax.jit(together(functions))(np.float32([0, -0.0, 1e-9, -1e-9, -INF]))
    at_zero, at_minus_zero, near, *below = np.array(results).T
    np.testing.assert_array_equal([at_zero, at_minus_zero], [[-INF, INF, -INF, INF, -INF]] * 2)
    np.testing.assert_allclose(near, [np.log(1e-9), 1e9, -1e18, 2e27, -6e36], rtol=1e-5)
    assert np.isnan(below).all()


class TestSmallInputs(chex.TestCase):
    """Inputs on which other libraries lose every digit."""

    @chex.variants(with_jit=True, without_jit=True)
    def test_right_answers(self):
        grad = jax.grad
        rows = [
            (jaxact.softrelu, np.float32([100, 1e30, -30]), [100, 1e30, 9.357623e-14], 2e-7),
            (grad(grad(jaxact.softrelu)), 18.0, 1.522998e-8, 1e-6),
            (grad(jaxact.sigmoid), 20.0, 2.061154e-9, 1e-6),
            (grad(jaxact.tanh), 10.0, 8.244614e-9, 1e-6),
            (grad(jaxact.elu), -20.0, 2.061154e-9, 1e-6),
            (grad(jaxact.sigmoid), jnp.bfloat16(7), 9.1e-4, 2**-8),
            (jaxact.gelu, -7.0, -2.315442e-15, 1e-6),
            (grad(jaxact.gelu), jnp.float16(300), 1, 0),
            (jaxact.silu, -90.0, -7.3746e-38, 1e-5),
            (jaxact.silu, -INF, 0, 0),
            (jaxact.mish, -INF, 0, 0),
            (jaxact.gelu, -INF, 0, 0),
            (jaxact.softsign, INF, 1, 0),
        ]
        for f, x, right, rtol in rows:
            chex.assert_trees_all_close(
                np.asarray(self.variant(f)(x), float), np.asarray(right, float), rtol=rtol
            )
