"""Every candidate of every primitive under a transformation, across devices and through export."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    LOWERINGS,
    assert_close,
    choices,
    cotangents,
    expected,
    floats,
    form_of,
    lowered_as,
    on_platform_of,
    quick_jit,
    reference_tangents,
    run,
    setting_and_platform,
    uses_of,
    with_gradients,
)
from jax.sharding import NamedSharding, PartitionSpec as P
from operators import OPERATORS as TABLE, TYPICAL, Sample

import jaxact
from jaxact.lowering._core.dispatch import accepts_all
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.primitives._core.operator import OPERATORS
from jaxact.primitives._core.uses import lowerings_in

every_typical = pytest.mark.parametrize("sample", TYPICAL, ids=repr)
HALF_ONLY = ("bfloat16_kernel", "short_formula", "cudnn")  # These have tests of their own.


class Program(NamedTuple):
    fn: Callable
    args: tuple
    # What it is traced with, if not the arguments.
    types: Any = None
    target: dict = {}


def with_derivatives(fn):
    """`(arrays, cotangents, directions) -> (results, (results, gradients), tangents)`."""

    def program(arrays, cotangents, directions):
        tangents = jax.jvp(lambda *a: floats(fn(*a)), arrays, directions)[1]
        return fn(*arrays), with_gradients(fn)(arrays, cotangents), tangents

    return program


def arguments(sample):
    return sample.arrays(np.float32), cotangents(sample), sample.arrays(np.float32, seed=1)


def right_answer(sample):
    tangents = reference_tangents(sample, sample.arrays(), sample.arrays(seed=1))
    return expected(sample)[0], expected(sample), tangents


def transformed(sample):
    """Under `vmap` over x, with x second, in a `checkpoint` in a `scan`."""

    def fn(x, *weights):
        @jax.checkpoint
        def step(_, xs):
            return None, jax.vmap(lambda x: sample(x, *weights))(xs)

        other = jax.lax.stop_gradient(x[::-1])
        return [y[0, 1] for y in jax.lax.scan(step, None, jnp.stack([other, x])[None])[1]]

    return Program(with_derivatives(fn), arguments(sample))


def sharded(sample):
    """Under `shard_map`, with its checks, and an example on each device."""
    mesh = jax.make_mesh(
        (4,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    specs = [P("batch") if i < sample.operator.batched else P() for i in range(len(sample.shapes))]
    local, out_specs = sample, P("batch")
    if sample.operator.name == "batch_norm":
        out_specs = [P("batch"), P(), P(), P()]

        def local(*arrays):
            return jax.tree.leaves(jaxact.batch_norm(*arrays, axis_name="batch"))

    fn = jax.shard_map(local, mesh=mesh, in_specs=tuple(specs), out_specs=out_specs)
    arrays, factors, directions = arguments(sample)
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    args = jax.device_put(arrays, shardings), factors, jax.device_put(directions, shardings)
    return Program(with_derivatives(fn), args, target={"partitioned": True})


def exported(sample):
    """With a symbolic batch."""
    (batch,) = jax.export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct(
            (batch, *shape[1:]) if i < sample.operator.batched else shape, np.float32
        )
        for i, shape in enumerate(sample.shapes)
    ]
    results = floats(jax.eval_shape(sample, *types))
    types = types, [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in results], types
    return Program(with_derivatives(sample), arguments(sample), types, {"exported": True})


@functools.cache
def plan(make, sample):
    """The program, and the lowerings that each reach a further form in it, with those forms."""
    program = make(sample)
    uses, reached, lowerings = uses_of(program.fn, *(program.types or program.args)), set(), {}
    names = {candidate.name for use in uses for candidate in use.operator.candidates}
    for name in *LOWERINGS, *(f"native:{form}" for form in sorted(names)):
        forms = set(map(form_of, choices(uses, name, **program.target)))
        if not lowerings or not forms <= reached:
            lowerings[name] = forms
            reached |= forms
    return program, lowerings


@every_typical
@pytest.mark.many_cases
def test_transformed(sample):
    program, lowerings = plan(transformed, sample)
    for lowering in lowerings:
        assert_close(
            run(lowering, program.fn, *program.args), right_answer(sample), context=lowering
        )


@every_typical
@pytest.mark.many_cases
def test_sharded(sample):
    program, lowerings = plan(sharded, sample)
    for lowering, forms in lowerings.items():
        # The devices are CPUs, also where there is a GPU.
        fn = (
            lowered_as(lowering, program.fn)
            if setting_and_platform(lowering)[1] == "cpu"
            else export(lowering, program).call
        )
        compiled = quick_jit(fn).lower(*program.args).compile()
        assert_close(compiled(*program.args), right_answer(sample), context=lowering)
        text = compiled.as_text()
        assert (
            "all-gather" not in text
            and "all-to-all" not in text
            and "collective-permute" not in text
        )
        has_kernel = any(form.endswith("_kernel") for _, form in forms)
        assert ('custom_call_target="jaxact' in text) == has_kernel


def export(lowering, program):
    setting, platform = setting_and_platform(lowering)
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    with use_setting(setting):
        exporter = jax.export.export(
            jax.jit(program.fn), platforms=[platform], disabled_checks=anywhere
        )
        return exporter(*(program.types or program.args))


@every_typical
@pytest.mark.many_cases
def test_exported(sample):
    program, lowerings = plan(exported, sample)
    for lowering in lowerings:
        loaded = jax.export.deserialize(export(lowering, program).serialize())
        assert "custom_call @jaxact" not in loaded.mlir_module()
        with on_platform_of(lowering):
            assert_close(
                quick_jit(loaded.call)(*program.args), right_answer(sample), context=lowering
            )


@pytest.mark.parametrize("make", [transformed, sharded])
@pytest.mark.parametrize(
    "name, shapes", [("dense", ((4, 2, 16), (16, 2))), ("conv", ((4, 3, 16), (2, 16, 2)))]
)
def test_the_products_that_take_only_bfloat16(name, shapes, make):
    sample = Sample(TABLE[name], name, shapes, {})
    fn, args, _, target = make(sample)
    args, lowering = jax.tree.map(lambda x: x.astype(jnp.bfloat16), args), "native:bfloat16_kernel"
    reached = set(map(form_of, choices(uses_of(fn, *args), lowering, **target)))
    assert [form for _, form in reached] == ["bfloat16_kernel"] * 3
    # Shares of a tangent, and of a gradient across devices, are rounded before they are added.
    assert_close(run(lowering, fn, *args), right_answer(sample), 2**-7)


@pytest.mark.parametrize("name", ["gelu", "silu"])
def test_the_activation_formulas_that_take_only_half_precision(name):
    sample = next(sample for sample in TYPICAL if sample.operator.name == name)
    fn, args, *_ = transformed(sample)
    args = jax.tree.map(lambda x: x.astype(jnp.bfloat16), args)
    assert {form for _, form in map(form_of, choices(uses_of(fn, *args), "gpu"))} == {
        "short_formula"
    }
    assert_close(run("gpu", fn, *args), right_answer(sample), 2**-11)


@pytest.mark.parametrize("make", [transformed, sharded, exported])
@pytest.mark.thorough
def test_the_typical_samples_reach_every_candidate(make):
    """An exported program calls no kernel. If this fails, add a typical sample to the table."""
    reached = {form for s in TYPICAL for forms in plan(make, s)[1].values() for form in forms}
    declared = {
        (operator.name, candidate.name)
        for operator in OPERATORS.values()
        for candidate in operator.candidates
        if not (candidate.native and make is exported) and candidate.name not in HALF_ONLY
    }
    assert declared - reached == FOR_A_TPU


FOR_A_TPU = {
    (operator.name, "as_in_jax")
    for operator in OPERATORS.values()
    if "as_in_jax" in [candidate.name for candidate in operator.candidates]
}


def test_the_forms_for_swaps_that_turn_out_to_be_for_a_tpu():
    def program(sample):
        def swapped(*args):
            with use_setting(Setting(is_swap=True)):
                return with_gradients(sample)(*args)

        return swapped

    reached, anywhere = set(), [jax.export.DisabledSafetyCheck.platform()]
    for sample in TYPICAL:
        fn, args = program(sample), (sample.arrays(np.float32), cotangents(sample))
        jaxpr = jax.make_jaxpr(fn)(*args)
        if forms := set(map(form_of, lowerings_in(jaxpr, "tpu"))) & FOR_A_TPU - reached:
            reached |= forms
            export = jax.export.export(jax.jit(fn), platforms=["tpu"], disabled_checks=anywhere)
            assert_close(quick_jit(export(*args).call)(*args), expected(sample), context=sample)
    assert reached == FOR_A_TPU


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=lambda operator: operator.name)
def test_a_list_names_each_form_once_and_ends_in_one_that_takes_any_call(operator):
    names = [candidate.name for candidate in operator.candidates]
    assert len(set(names)) == len(names)
    assert all(c.native == c.name.endswith("_kernel") for c in operator.candidates)
    last = operator.candidates[-1]
    assert (last.platforms, last.declines) == ((), accepts_all)
