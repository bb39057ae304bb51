"""Every candidate of every primitive, once under each transformation.

test_values.py checks their values on many samples. Here the typical samples take turns: each gets
the candidates that no earlier one has reached.
"""

import functools
from typing import Any, NamedTuple

import curvature
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    cotangents,
    expected,
    floats,
    form_of,
    forms_of,
    local_form,
    lowered_as,
    on_platform_of,
    quick_jit,
    reference_tangents,
    run,
    setting_and_platform,
    uses_of,
    with_gradients,
)
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec as P
from operators import OPERATORS as TABLE, REPRESENTATIVE, SAMPLES, TYPICAL, Sample

from jaxact.lowering._core.dispatch import accepts_all
from jaxact.lowering._core.setting import use_setting
from jaxact.primitives._core.operator import OPERATORS
from jaxact.primitives._core.uses import lowerings_in

ANYWHERE = [jax.export.DisabledSafetyCheck.platform()]


def with_derivatives(fn):
    """`(arrays, cotangents, directions) -> (results, (results, gradients), tangents)`."""

    def program(arrays, cotangents, directions):
        tangents = jax.jvp(lambda *a: floats(fn(*a)), arrays, directions)[1]
        return fn(*arrays), with_gradients(fn)(arrays, cotangents), tangents

    return program


def arguments(sample, dtype=np.float32):
    return sample.arrays(dtype), cotangents(sample, dtype), sample.arrays(dtype, seed=1)


def right_answer(sample):
    tangents = reference_tangents(sample, sample.arrays(), sample.arrays(seed=1))
    return expected(sample)[0], expected(sample), tangents


class Case(NamedTuple):
    sample: Sample
    lowering: str
    forms: set  # The candidates that it stands for, each with its primitive.
    dtype: Any = np.float32
    tolerance: float | None = None

    def __repr__(self):
        return f"{self.sample}-{self.lowering}"

    @property
    def kernels(self):
        return {form for form in self.forms if form[1].endswith("_kernel")}


def lowerings_for(candidate):
    """Those that may ask the candidate first, whatever the size of the call."""
    if "cpu" in candidate.platforms:
        bases = ["native"] if candidate.native else ["cpu", "native"]
    else:
        bases = ["gpu" if candidate.platforms else "portable"]
    return [f"{base}:{candidate.name}" for base in bases]


def float32_cases():
    reached = set()
    # Batch norm comes last, since some forms decline to sum over a symbolic batch.
    for sample in sorted(TYPICAL, key=lambda sample: sample.operator.name == "batch_norm"):
        uses = uses_of(with_derivatives(sample), *arguments(sample))
        operators = dict.fromkeys(use.operator for use in uses)
        for operator, candidate in ((o, c) for o in operators for c in o.candidates):
            # Each activation has its own kernels, but the few stand for all in their other forms.
            if not candidate.native and sample not in REPRESENTATIVE:
                continue
            wanted = operator.name, candidate.name
            for lowering in lowerings_for(candidate):
                if wanted not in reached and wanted in (forms := forms_of(uses, lowering)):
                    yield Case(sample, lowering, forms - reached)
                    reached |= forms


def bfloat16_case(name, shapes, lowering, form, tolerance):
    sample = Sample(TABLE[name], f"{name}-bfloat16", shapes, {})
    uses = uses_of(with_derivatives(sample), *arguments(sample, jnp.bfloat16))
    forms = {found for found in forms_of(uses, lowering) if found[1] == form}
    return Case(sample, lowering, forms, jnp.bfloat16, tolerance)


CASES = [
    *float32_cases(),
    # Shares of a tangent, and of a gradient across devices, are rounded before they are added.
    bfloat16_case(
        "conv", ((4, 3, 16), (2, 16, 2)), "native:bfloat16_kernel", "bfloat16_kernel", 2**-7
    ),
    *(
        bfloat16_case(name, ((4, 5),), "gpu", "short_formula", 2**-11)
        for name in ("elu", "gelu", "sigmoid")
    ),
]


def each(cases):
    """`make test` has every case of a kernel."""
    params = [pytest.param(c, marks=[] if c.kernels else pytest.mark.many_cases) for c in cases]
    return pytest.mark.parametrize("case", params, ids=repr)


def assert_reaches(case, fn, *args, **target):
    """Returns all the forms that the program has."""
    forms = forms_of(uses_of(fn, *args), case.lowering, **target)
    assert case.forms <= forms
    return forms


def test_the_cases_reach_every_candidate():
    """If this fails, add a typical sample to the table. test_attention.py has cuDNN's."""
    reached = {form for case in CASES for form in case.forms}
    represented = {sample.operator.name for sample in REPRESENTATIVE}
    other_activations = set(TABLE) - represented
    missed = {
        (operator.name, candidate.name)
        for operator in OPERATORS.values()
        for candidate in operator.candidates
        if candidate.native or operator.name.removesuffix("_grad") not in other_activations
    } - reached
    cudnn = {(f"dot_product_attention{suffix}", "cudnn") for suffix in ("", "_grad")}
    # Only `accelerate` asks for these, and test_gains.py has them.
    like_jax = {(name, "jax_formula") for name in ("sigmoid", "logsumexp", "logsumexp_grad")}
    like_jax |= {
        (f"{f}{end}", "shared_kernel") for f in ("tanh", "sigmoid") for end in ("", "_grad")
    }
    # And test_separable_blocks.py has these.
    blocks = {("separable_conv", name) for name in ("separable_kernel", "decomposition")}
    # And test_recurrence.py these.
    loops = {("recurrence", name) for name in ("recurrence_kernel", "scan")}
    assert missed == cudnn | like_jax | blocks | loops | FOR_A_TPU


@each(CASES)
def test_under_vmap_in_a_checkpoint_in_a_scan(case):
    def fn(x, *weights):
        @jax.checkpoint
        def step(_, xs):
            return None, jax.vmap(lambda x: case.sample(x, *weights))(xs)

        other = lax.stop_gradient(x[::-1])
        return [y[0, 1] for y in lax.scan(step, None, jnp.stack([other, x])[None])[1]]

    program, args = with_derivatives(fn), arguments(case.sample, case.dtype)
    assert_reaches(case, program, *args)
    assert_close(run(case.lowering, program, *args), right_answer(case.sample), case.tolerance)


@each(CASES)
def test_under_a_second_derivative(case):
    def program(arrays, plane):
        loss, origin = functools.partial(curvature.loss, case.sample, arrays, plane), jnp.zeros(2)
        return loss(origin), jax.jvp(jax.grad(loss), [origin], [jnp.ones(2)])[1]

    args, (value, hessian) = (
        curvature.operands(case.sample, case.dtype),
        curvature.reference(case.sample),
    )
    assert_reaches(case, program, *args)
    # In bfloat16, each of several stages rounds to 8 bits.
    tolerance = 2e-5 if case.dtype == np.float32 else 2**-4
    assert_close(run(case.lowering, program, *args), (value, hessian.sum(1)), tolerance)


def export(lowering, fn, *types):
    setting, platform = setting_and_platform(lowering)
    with use_setting(setting):
        return jax.export.export(jax.jit(fn), platforms=[platform], disabled_checks=ANYWHERE)(
            *types
        )


@each(CASES)
def test_under_shard_map_with_an_example_on_each_device(case):
    sample = case.sample
    mesh = jax.make_mesh(
        (4,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    specs = [P("batch") if i < sample.operator.batched else P() for i in range(len(sample.shapes))]
    local, out_specs = local_form(sample, "batch")
    fn = jax.shard_map(local, mesh=mesh, in_specs=tuple(specs), out_specs=out_specs)
    arrays, factors, directions = arguments(sample, case.dtype)
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    args = jax.device_put(arrays, shardings), factors, jax.device_put(directions, shardings)
    program = with_derivatives(fn)
    forms = assert_reaches(case, program, *args, partitioned=True)

    # The devices are CPUs, also where there is a GPU.
    if setting_and_platform(case.lowering)[1] == "cpu":
        program = lowered_as(case.lowering, program)
    else:
        program = export(case.lowering, program, *args).call
    compiled = quick_jit(program).lower(*args).compile()
    assert_close(compiled(*args), right_answer(sample), case.tolerance)
    text = compiled.as_text()
    assert not any(name in text for name in ("all-gather", "all-to-all", "collective-permute"))
    has_kernel = any(form.endswith("_kernel") for _, form in forms)
    assert ('custom_call_target="jaxact' in text) == has_kernel


@pytest.mark.many_cases
@pytest.mark.parametrize("case", [c for c in CASES if c.forms != c.kernels], ids=repr)
def test_exported_with_a_symbolic_batch(case):
    """An exported program calls no kernel, so what comes after one takes its place."""
    sample, (batch,) = case.sample, jax.export.symbolic_shape("batch")
    arrays = [
        jax.ShapeDtypeStruct(
            (batch, *shape[1:]) if i < sample.operator.batched else shape, case.dtype
        )
        for i, shape in enumerate(sample.shapes)
    ]
    factors = [
        jax.ShapeDtypeStruct(y.shape, case.dtype) for y in floats(jax.eval_shape(sample, *arrays))
    ]
    program, types = with_derivatives(sample), (arrays, factors, arrays)
    assert_reaches(case._replace(forms=case.forms - case.kernels), program, *types, exported=True)
    loaded = jax.export.deserialize(export(case.lowering, program, *types).serialize())
    assert "custom_call @jaxact" not in loaded.mlir_module()
    with on_platform_of(case.lowering):
        got = quick_jit(loaded.call)(*arguments(sample, case.dtype))
    assert_close(got, right_answer(sample), case.tolerance)


FOR_A_TPU = {
    (operator.name, "as_in_jax")
    for operator in OPERATORS.values()
    if "as_in_jax" in [candidate.name for candidate in operator.candidates]
}


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if s.name.startswith(("conv", "avg_pool", "sum_pool"))], ids=repr
)
def test_a_tpu_gets_jax_s_own_convolutions_and_sums(sample):
    program, args = with_derivatives(sample), arguments(sample)
    forms = set(map(form_of, lowerings_in(jax.make_jaxpr(program)(*args), "tpu")))
    assert forms & FOR_A_TPU
    exporter = jax.export.export(jax.jit(program), platforms=["tpu"], disabled_checks=ANYWHERE)
    assert_close(quick_jit(exporter(*args).call)(*args), right_answer(sample))


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=lambda operator: operator.name)
def test_a_list_names_each_form_once_and_ends_in_one_that_takes_any_call(operator):
    names = [candidate.name for candidate in operator.candidates]
    assert len(set(names)) == len(names)
    assert all(c.native == c.name.endswith("_kernel") for c in operator.candidates)
    last = operator.candidates[-1]
    assert (last.platforms, last.declines) == ((), accepts_all)
