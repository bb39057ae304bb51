"""Choosing and seeing the lowering."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import cotangents, on_cpu, python, with_gradients
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from operators import ONE_EACH, values

import jaxact
from jaxact.lowering._core import missing
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.lowering._native import library
from jaxact.primitives._core.uses import lowerings_in

X = np.float32(values((4, 6, 2)))
WIDE = np.tile(X, 256)  # Enough work for a kernel, on each of four devices too.
CONV_KERNELS = [
    f"{name}_kernel" for name in ("plane", "depthwise", "bfloat16", "winograd", "matrix")
]


@pytest.fixture(autouse=True)
def _automatic_choice_on_cpu():
    with on_cpu(), jaxact.implementation("auto"):
        yield


def pool(x):
    return jaxact.max_pool(x, (2,))


def choices(fn, *args, platform="cpu"):
    return [(r.operator, r.implementation) for r in jaxact.explain(fn, *args, platform=platform)]


def calls_a_kernel(lowered):
    return "custom_call @jaxact" in lowered.as_text()


@pytest.mark.parametrize(
    "setting, on_cpu, on_gpu",
    [
        ("auto", "native", "gpu"),
        ("XLA", "cpu", "gpu"),
        ("portable", "portable", "portable"),
    ],
)
def test_settings(setting, on_cpu, on_gpu):
    with jaxact.implementation(setting):
        for platform, name in {
            "cpu": on_cpu,
            "gpu": on_gpu,
            "ROCm": on_gpu,
            "tpu": "portable",
        }.items():
            assert choices(pool, WIDE, platform=platform) == [("jaxact_max_pool", name)]


def test_explain_defaults_to_the_platform_that_would_run(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert choices(pool, WIDE, platform=None) == [("jaxact_max_pool", "native")]
    with jax.default_device(None):
        assert choices(pool, WIDE, platform=None) == [("jaxact_max_pool", "gpu")]
        committed = jax.device_put(WIDE, jax.devices("cpu")[0])
        assert choices(pool, committed, platform=None) == [("jaxact_max_pool", "native")]


def test_unknown_names():
    with pytest.raises(ValueError, match="implementation: unknown name 'fast'.*'portable'"):
        jaxact.implementation("fast")
    with pytest.raises(ValueError, match="explain: unknown platform 'metal'.*'cuda'"):
        jaxact.explain(pool, X, platform="metal")


def test_the_setting_nests_and_is_in_jit_s_cache_key():
    jitted = jax.jit(pool)
    with jaxact.implementation("portable"):
        assert not calls_a_kernel(jitted.lower(WIDE))
        with jaxact.implementation("auto"):
            assert calls_a_kernel(jitted.lower(WIDE))
        assert not calls_a_kernel(jitted.lower(WIDE))
    assert calls_a_kernel(jitted.lower(WIDE))


def test_the_setting_is_thread_local():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        before = executor.submit(choices, pool, WIDE).result()
        with jaxact.implementation("xla" if before[0][1] == "portable" else "portable"):
            assert executor.submit(choices, pool, WIDE).result() == before != choices(pool, WIDE)


@pytest.mark.parametrize("sample", ONE_EACH, ids=repr)
def test_the_setting_reaches_derivatives_taken_outside_its_context(sample):
    def inside(*arrays):
        with jaxact.implementation("portable"):
            return sample(*arrays)

    def second(arrays):
        return jax.jvp(
            lambda a: with_gradients(inside)(a, cotangents(sample))[1], [arrays], [arrays]
        )

    assert {name for _, name in choices(second, sample.arrays(np.float32))} <= {"portable"}


def test_explain_records_and_table():
    with jax.enable_x64(True):
        records = jaxact.explain(pool, np.float64(X), platform="cpu")
    (record,) = records
    assert isinstance(records, list)
    assert (record.operator, record.implementation) == ("jaxact_max_pool", "cpu")
    assert (record.shapes, record.dtypes) == (((4, 6, 2),), ("float64",))
    assert record.declined == {"native": "kernels do not take float64"}
    assert str(records).splitlines() == [
        "operator         implementation  form      operands        declined",
        "jaxact_max_pool  cpu             portable  float64[4,6,2]  "
        "native: kernels do not take float64",
    ]
    assert jaxact.explain(jnp.sin, X) == []


@pytest.mark.parametrize(
    "kernel, groups, setting, form, declined",
    [
        ((3, 1, 2), 2, "auto", "depthwise_kernel", CONV_KERNELS[:1]),
        ((3, 2, 32), 1, "auto", "matrix_kernel", CONV_KERNELS[:-1]),
        ((3, 1, 2), 2, "xla", "shifted_slices", CONV_KERNELS),
        ((1, 2, 2), 1, "xla", "pointwise", [*CONV_KERNELS, "shifted_slices"]),
    ],
)
def test_explain_names_the_form_and_those_that_declined(kernel, groups, setting, form, declined):
    with jaxact.implementation(setting):
        (record,) = jaxact.explain(
            lambda *a: jaxact.conv(*a, groups=groups), X, np.ones(kernel, "f")
        )
    assert record.form == form
    assert [name for name, reason in record.declined_forms if reason] == declined
    assert list(record.declined) == ([] if setting == "auto" else ["native"])


def test_explain_follows_a_decomposition():
    def forms(axis):
        return [
            (r.operator, r.form)
            for r in jaxact.explain(lambda x: jaxact.layer_norm(x, axis=axis), np.tile(X, 64))
        ]

    assert forms(-1) == [("jaxact_layer_norm", "row_kernel")]
    assert forms(1) == [
        ("jaxact_layer_norm", "decomposition"),
        ("jaxact_moments", "reduction_kernel"),
        ("jaxact_affine", "portable"),
    ]


def test_a_form_can_be_asked_first():
    def depthwise(x):
        return jaxact.conv(x, np.ones((3, 1, 2), "f"), groups=2)

    for form, target in ("matrix_kernel", "@jaxact_conv("), ("pointwise", "@jaxact_depthwise("):
        with use_setting(Setting("auto", form)):
            assert target in jax.jit(depthwise).lower(X).as_text()


def test_a_call_lists_the_forms_that_could_take_it():
    (lowered,) = lowerings_in(jax.make_jaxpr(pool)(WIDE), "cpu")
    assert lowered.forms() == ["plane_kernel", "window_kernel", "portable"]


def test_explain_looks_into_control_flow_and_gradients():
    def model(x):
        x = jax.lax.scan(lambda x, _: (jax.checkpoint(jaxact.relu)(x), None), x, length=2)[0]
        return jax.lax.cond(x[0, 0, 0] > 0, pool, lambda x: x[:, :3], x).sum()

    assert choices(model, WIDE) == [("jaxact_relu", "cpu"), ("jaxact_max_pool", "native")]
    assert ("jaxact_max_pool_grad", "native") in choices(jax.grad(model), WIDE)


def test_explain_takes_any_argument():
    def model(inputs, name, p, axis):
        pooled = jaxact.lp_pool(inputs["x"], (2,), p=p)
        return jaxact.softmax(jaxact.activation(pooled, name), axis), name

    inputs = {"x": jax.ShapeDtypeStruct((2**33, 6, 2), np.float32)}
    operators = [name for name, _ in choices(model, inputs, "tanh", 3.0, np.int64(1))]
    assert operators == ["jaxact_lp_pool", "jaxact_tanh", "jaxact_softmax"]
    assert choices(jax.grad(jaxact.tanh), 1.0)[-1] == ("jaxact_tanh_grad", "cpu")


@pytest.mark.parametrize("sample", ONE_EACH, ids=repr)
def test_explain_agrees_with_the_program(sample):
    arrays = sample.arrays(np.float32)
    has_kernel = "native" in dict(choices(sample, *arrays)).values()
    assert calls_a_kernel(jax.jit(sample).lower(*arrays)) == has_kernel


def test_one_function_run_exported_and_sharded_in_turn():
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    jitted, sharded = jax.jit(pool), jax.device_put(WIDE, NamedSharding(mesh, P("batch")))
    manual = jax.shard_map(jitted, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    for _ in range(2):
        assert calls_a_kernel(jitted.lower(WIDE))
        assert not calls_a_kernel(jitted.lower(sharded))
        assert "custom_call" not in jax.export.export(jitted, platforms=["cpu"])(WIDE).mlir_module()
        assert calls_a_kernel(jax.jit(manual).lower(sharded))
    assert "shard_map" in jaxact.explain(jitted, sharded, platform="cpu")[0].declined["native"]
    assert choices(manual, sharded) == [("jaxact_max_pool", "native")]


def test_without_kernels_explain_says_why(monkeypatch):
    monkeypatch.setattr(library, "status", lambda: library.Status(problem="they were not built"))
    assert not jaxact.load_native()
    (record,) = jaxact.explain(pool, WIDE[:1], platform="cpu")
    assert (record.implementation, record.declined) == ("cpu", {"native": "they were not built"})


def test_without_kernels_the_first_call_that_wants_one_warns(monkeypatch):
    monkeypatch.setattr(library, "status", lambda: library.Status(problem="they were not built"))
    missing._warn_once.cache_clear()
    x, kernel = np.ones((3, 16, 16, 24), np.float32), np.ones((3, 3, 1, 24), np.float32)

    def depthwise(x):
        return jaxact.conv(x, kernel, groups=24)

    def lower(fn, x, **options):  # Each `lambda` is new to JAX's caches.
        return jax.jit(lambda x: fn(x)).trace(x).lower(**options)

    lower(jaxact.softmax, x[0, 0, 0])  # No kernel takes so few values.
    lower(depthwise, x.astype(np.complex64))
    lower(depthwise, x, lowering_platforms=("cuda",))
    jax.export.export(jax.jit(depthwise), platforms=["cpu"])(x)
    with jaxact.implementation("xla"):
        lower(depthwise, x)
    assert jaxact.explain(depthwise, x)[0].declined == {"native": "they were not built"}
    with pytest.warns(RuntimeWarning, match="because they were not built") as caught:
        lower(depthwise, x)
        lower(pool, x)
    assert len(caught) == 1


def test_python_m_jaxact():
    report = python("-m", "jaxact", JAXACT_MAX_ISA="baseline", JAXACT_IMPLEMENTATION="XLA").stdout
    assert f"jaxact {jaxact.__version__}, jax {jax.__version__}" in report
    assert "devices: cpu:0" in report.lower().replace("tfrt_cpu_", "cpu:")
    assert "implementation: xla" in report
    assert "native kernels (baseline):" in report and "depthwise" in report


def test_a_misspelt_default_is_refused():
    process = python("-c", "import jaxact", check=False, JAXACT_IMPLEMENTATION="fast")
    assert "unknown JAXACT_IMPLEMENTATION 'fast'" in process.stderr
