"""The C++ kernels: every instruction set, threads and memory."""

import concurrent.futures
import gzip
import json

import chex
import jax
import jax.numpy as jnp
import native_cases
import numpy as np
import pytest
from harness import on_cpu, python

import jaxact
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.lowering._native import library

# The libraries that this CPU runs. `make sanitize LANES=16` has AVX-512's vector width on any.
ISAS = library.Library("baseline").supported_isas()


@pytest.fixture(autouse=True)
def kernels_on_cpu():
    assert jaxact.load_native(), library.status().problem
    with on_cpu():
        yield


@pytest.mark.thorough
@pytest.mark.parametrize("isa", ISAS)
def test_each_instruction_set_agrees_with_the_portable_formulas(isa):
    output = python(
        native_cases.__file__, str(ISAS.index(isa)), "2", JAXACT_MAX_ISA=isa.upper()
    ).stdout
    assert output.startswith(f"{isa}: all")


@pytest.mark.parametrize("cap", library.ISAS)
def test_the_cap_picks_the_best_library_that_the_cpu_runs(cap, monkeypatch):
    monkeypatch.setenv("JAXACT_MAX_ISA", cap)
    monkeypatch.setattr(library.Library, "register", lambda self: None)
    monkeypatch.setattr(library.Library, "__init__", lambda self, isa: setattr(self, "isa", isa))
    for count, best in enumerate(library.ISAS, 1):
        monkeypatch.setattr(
            library.Library, "supported_isas", lambda self, n=count: library.ISAS[:n]
        )
        assert library.status.__wrapped__().library.isa == min(cap, best, key=library.ISAS.index)


@pytest.mark.thorough
def test_scratch_space_does_not_depend_on_the_instruction_set(monkeypatch):
    libraries, sizes = [library.Library(isa) for isa in ISAS], {}
    scratch_bytes = library.Library.scratch_bytes

    def on_every_library(self, kernel, attributes, threads):
        for count in 1, 64:
            (size,) = {scratch_bytes(other, kernel, attributes, count) for other in libraries}
            sizes[kernel] = max(sizes.get(kernel, 0), size)
        return scratch_bytes(self, kernel, attributes, threads)

    monkeypatch.setattr(library.Library, "scratch_bytes", on_every_library)
    rng = np.random.default_rng(7)
    for fn, shapes, form, _ in (case for _ in range(3) for case in native_cases.cases(rng)):
        operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        with use_setting(Setting("auto", form, ignores_speed=True)):
            jax.jit(lambda *a, fn=fn: jax.vjp(fn, *a)[1](fn(*a))).lower(*operands)
    native_cases.check_shared_tanh(rng)
    assert set(sizes) == set(libraries[0].kernels)
    assert all(
        sizes[kernel]
        for kernel in ("conv", "conv_kernel_grad", "depthwise_kernel_grad", "row_norm_grad")
    )


def test_xla_counts_scratch_space():
    x, kernel = jnp.ones((600, 1024)), jnp.ones((1, 1024, 1024))
    memory = jax.jit(jaxact.conv).lower(x, kernel).compile().memory_analysis()
    assert kernel.nbytes <= memory.temp_size_in_bytes < 2 * kernel.nbytes


UNDER_A_LIMIT = """
import json, pathlib, resource
import jax, jax.numpy as jnp, jaxact

x = jnp.ones((2, 8_000_000))
compiled = jax.jit(lambda x: jaxact.lrn(x, 5)).lower(x).compile()
jaxact.lrn(x[:, :200_000], 5).block_until_ready()  # Starts the threads.
memory = compiled.memory_analysis()
mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
limit = mapped + memory.output_size_in_bytes + memory.temp_size_in_bytes + 48 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
y = compiled(x).block_until_ready()
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(json.dumps([y[:, 2:-2].min().item(), y[:, 2:-2].max().item()]))
"""


def test_a_long_row_needs_no_memory_that_xla_has_not_counted():
    np.testing.assert_allclose(
        json.loads(python("-c", UNDER_A_LIMIT).stdout), 1.0001**-0.75, rtol=1e-6
    )


def test_many_threads_with_many_calls_neither_hang_nor_differ():
    rng = np.random.default_rng(0)
    images = list(jnp.asarray(rng.normal(size=(8, 4, 32, 32, 32)), jnp.float32))
    shapes = (3, 3, 1, 32), (3, 3, 32, 16)
    kernels = [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]

    def loss(kernels, x):
        x, _ = jaxact.batch_norm(jaxact.conv(x, kernels[0], groups=32))
        return jaxact.log_softmax(jaxact.max_pool(jaxact.conv(x, kernels[1]), (2, 2))).sum()

    step = jax.jit(lambda images: [jax.value_and_grad(loss)(kernels, x) for x in images])
    compiled = step.lower(images).compile()
    expected = jax.block_until_ready(compiled(images))
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        runs = threads.map(
            lambda _: jax.block_until_ready(compiled(images)), range(32), timeout=600
        )
        for result in runs:
            chex.assert_trees_all_equal(result, expected)


ON_A_POOL = """
import hashlib
import jax, numpy as np, jaxact
from jaxact.lowering._native import machine

def step(x, kernel):
    x, _ = jaxact.batch_norm(jaxact.conv(x, kernel, padding="SAME"))
    return jaxact.max_pool(x, (2, 2))

machine.cores = lambda: 7
rng = np.random.default_rng(0)
args = [rng.standard_normal(shape, np.float32) for shape in ((5, 40, 40, 48), (3, 3, 48, 80))]
both = jax.jit(lambda *args: (y := step(*args), *jax.vjp(step, *args)[1](y)))
runs = {b"".join(y.tobytes() for y in both(*args)) for _ in range(20)}
print(*(hashlib.sha256(run).hexdigest() for run in runs))
"""


def test_workers_that_take_from_each_other_s_shares_run_each_task_once():
    """PJRT_NPROC sets the size of XLA's pool, whatever the machine has."""
    alone, *shared = (python("-c", ON_A_POOL, PJRT_NPROC=size).stdout for size in "137")
    assert len(alone.split()) == 1
    assert shared == [alone, alone]


@pytest.mark.parametrize("outputs", [1, 20])
def test_a_long_product_does_not_drift(outputs):
    x, kernel = jnp.full((24, 2**18), 0.1), jnp.ones((2**18, outputs))
    assert jaxact.explain(jaxact.dense, x, kernel)[0].implementation == "native"
    np.testing.assert_allclose(jaxact.dense(x, kernel), 0.1 * 2**18, rtol=3e-5)


def test_an_activation_overwrites_a_kernel_s_result():
    def layers(x, kernel):
        return jaxact.max_pool(jaxact.relu(jaxact.conv(x, kernel)), (8, 8))

    compiled = jax.jit(layers).lower(jnp.ones((1, 64, 64, 4)), jnp.ones((1, 1, 4, 64))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 64**3 * 4


def test_the_profiler_names_each_kernel_after_its_operator(tmp_path):
    def loss(x, kernel):
        return jaxact.softmax(jaxact.conv(x, kernel, groups=32)).var()

    with on_cpu():
        args = jnp.ones((2, 32, 32, 32)), jnp.ones((3, 3, 1, 32))
        gradient = jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile()
        with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
            jax.block_until_ready(gradient(*args))
    (trace,) = tmp_path.rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    shown = {event.get("name", "").partition(".")[0] for event in events}
    kernels = {"conv", "conv_transpose", "conv_kernel_grad", "softmax", "softmax_grad"}
    assert shown >= {f"jaxact_{name}" for name in kernels}
