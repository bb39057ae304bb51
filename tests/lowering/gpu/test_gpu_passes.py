"""How often each GPU form goes over its input, as far as its program decides that.

XLA gives reductions that do not depend on each other one pass, and the result another. Whether it
really does, and whether it makes a chain one kernel, is for `make gpu-estimate` to show.
"""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.extend import core

import jaxact
from jaxact.primitives._core.operator import OPERATORS
from jaxact.primitives._core.uses import lowerings_in

IMAGES, ROWS, LONG_ROWS = (32, 56, 56, 64), (4096, 768), (64, 50257)


def steps(jaxpr, before, found):
    """For each result, how many passes must end before it can be computed.

    `before` has that for the operands. `found` gets it for each reduction, with the operand's size.
    """
    known = dict(zip(jaxpr.invars, before, strict=True))

    def read(atoms):
        return [0 if isinstance(atom, core.Literal) else known.get(atom, 0) for atom in atoms]

    for equation in jaxpr.eqns:
        inner = next(iter(core.jaxprs_in_params(equation.params)), None)
        assert equation.primitive not in OPERATORS and equation.primitive.name != "while"
        latest = max(read(equation.invars), default=0)
        has_axes = equation.params.get("axes") != ()
        if re.match(r"reduce(?!_precision)", equation.primitive.name) and has_axes:
            is_pass = found(equation, latest)
            results = [latest + is_pass] * len(equation.outvars)
        elif inner is not None:
            results = steps(inner, read(equation.invars), found)
        else:
            results = [latest] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def reducing_passes(fn, shape, dtype):
    """For each primitive of `fn`, its form, its passes that reduce, and its `reduce_window`s."""
    table = {}
    program = jax.make_jaxpr(fn)(jax.ShapeDtypeStruct(shape, dtype))
    for lowered in lowerings_in(program, "cuda"):
        if lowered.choice.candidate.composite:
            continue
        passes, windows = set(), []

        def found(equation, earlier, passes=passes, windows=windows):
            # The summaries that a first pass leaves are far smaller than the data.
            is_pass = 16 * equation.invars[0].aval.size > math.prod(shape)
            passes.update([earlier] * is_pass)
            windows.extend(re.findall("window", equation.primitive.name))
            return is_pass

        jaxpr = lowered.trace()
        steps(jaxpr, [0] * len(jaxpr.invars), found)
        name = lowered.use.operator.name
        table[name] = lowered.choice.candidate.name, len(passes), len(windows)
    return table


def with_gradient(fn):
    def both(x):
        y, pullback = jax.vjp(fn, x)
        return y, pullback(y)

    return both


def batch_norm(x, **options):
    return jaxact.batch_norm(x, **options)[0]


CASES = {
    "batch_norm": (
        batch_norm,
        IMAGES,
        {"moments": ("one_pass", 1, 1), "affine_grad": ("portable", 1, 0)},
    ),
    "masked batch_norm": (
        lambda x: batch_norm(x, where=x > 0),
        IMAGES,
        {"moments": ("one_pass", 1, 1)},
    ),
    "channels-first batch_norm": (
        lambda x: batch_norm(x, axis=1),
        IMAGES,
        {"moments": ("one_pass", 1, 1)},
    ),
    "group_norm": (lambda x: jaxact.group_norm(x, 8), IMAGES, {"moments": ("one_pass", 1, 1)}),
    "layer_norm": (
        jaxact.layer_norm,
        ROWS,
        {"moments": ("two_pass", 2, 0), "layer_norm_grad": ("closed_form", 1, 0)},
    ),
    "rms_norm": (
        jaxact.rms_norm,
        ROWS,
        {"moments": ("one_pass", 1, 0), "rms_norm_grad": ("closed_form", 1, 0)},
    ),
    "softmax": (
        jaxact.softmax,
        LONG_ROWS,
        {"softmax": ("few_passes", 2, 0), "softmax_grad": ("few_passes", 1, 0)},
    ),
    "log_softmax": (
        jaxact.log_softmax,
        LONG_ROWS,
        {"log_softmax": ("few_passes", 2, 0), "log_softmax_grad": ("few_passes", 1, 0)},
    ),
    "avg_pool": (
        lambda x: jaxact.avg_pool(x, (3, 3), stride=2),
        IMAGES,
        {"avg_pool": ("one_pass", 1, 1), "sum_pool_grad": ("unrolled", 0, 0)},
    ),
    "avg_pool of stride 1": (
        lambda x: jaxact.avg_pool(x, (5, 5), stride=1),
        IMAGES,
        {"avg_pool": ("one_pass", 1, 1), "sum_pool_grad": ("mirrored", 1, 1)},
    ),
    "max_pool": (
        lambda x: jaxact.max_pool(x, (3, 3), stride=2),
        IMAGES,
        {"max_pool_argmax": ("unrolled", 0, 0), "max_pool_grad": ("unrolled", 0, 0)},
    ),
    "lrn": (lambda x: jaxact.lrn(x, 5), IMAGES, {"lrn_grad": ("closed_form", 0, 0)}),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_passes_in_training(case, dtype):
    fn, shape, want = CASES[case]
    got = reducing_passes(with_gradient(fn), shape, dtype)
    assert {name: got.get(name) for name in want} == want


@pytest.mark.parametrize(
    "fn, name, dtype, links",
    [
        (jaxact.layer_norm, "layer_norm", jnp.float32, 4),
        (jaxact.layer_norm, "layer_norm", jnp.bfloat16, 3),
        (jaxact.rms_norm, "rms_norm", jnp.bfloat16, 2),
        (jaxact.softmax, "softmax", jnp.bfloat16, 2),
        (jaxact.log_softmax, "log_softmax", jnp.bfloat16, 2),
        (with_gradient(jaxact.softmax), "softmax_grad", jnp.bfloat16, 2),
        (with_gradient(jaxact.log_softmax), "log_softmax_grad", jnp.bfloat16, 2),
    ],
)
def test_a_row_that_fits_a_kernel_is_a_chain_of_few_links(fn, name, dtype, links):
    assert reducing_passes(fn, ROWS, dtype)[name] == ("row_chain", links, 0)
    text = jax.jit(fn).trace(jax.ShapeDtypeStruct(ROWS, dtype)).lower(lowering_platforms=("cuda",))
    assert "bitcast" not in text.as_text()
