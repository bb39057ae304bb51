"""Runs programs on each lowering, differentiates them and their references, and compares."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.sharding import PartitionSpec as P
from operators import values

import jaxact
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.primitives._core.uses import lowerings_of, uses_in

ROOT = Path(__file__).parents[1]

# For each lowering, the setting and the platform that select it. A name such as "cpu:phases" also
# has the candidate "phases" asked first. Under "native", kernels take calls of any size.
LOWERINGS = {
    "native": ("auto", "cpu"),
    "portable": ("portable", "cpu"),
    "cpu": ("xla", "cpu"),
    "gpu": ("auto", "cuda"),
}
CPU_LOWERINGS = [name for name, (_, platform) in LOWERINGS.items() if platform == "cpu"]


def setting_and_platform(lowering):
    name, _, form = lowering.partition(":")
    implementation, platform = LOWERINGS[name]
    return Setting(implementation, form or None, ignores_speed=name == "native"), platform


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@functools.cache
def quick_options():
    """Compiler options that spare LLVM's work. XLA's own rewrites and fusions still run."""
    if jax.default_backend() != "cpu":
        return {}
    options = {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    # Only older versions have this choice.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.jit(jnp.sin).lower(1.0).compile({"xla_cpu_use_fusion_emitters": False})
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def quick_jit(fn, **options):
    """`jax.jit` for the many small programs whose compilation takes far longer than their run."""
    return jax.jit(fn, compiler_options=quick_options(), **options)


def temporary_bytes(fn, *args, **options):
    """The memory that the compiled program needs besides its arguments and results."""
    return quick_jit(fn, **options).lower(*args).compile().memory_analysis().temp_size_in_bytes


def in_turns(*choices):
    """Combinations that hold each choice at least once, for a test that need not cross them."""
    count = max(map(len, choices))
    return list(zip(*(itertools.islice(itertools.cycle(c), count) for c in choices), strict=True))


def with_kernels():
    """A context in which the kernels take calls of any size."""
    return use_setting(setting_and_platform("native")[0])


@functools.lru_cache(16)  # So that running a function on other data compiles nothing.
def lowered_as(lowering, fn):
    """`fn`, traced with one lowering. Without a GPU, the GPU's StableHLO runs on the CPU."""
    setting, platform = setting_and_platform(lowering)

    def traced(*args):
        with use_setting(setting):
            if platform == "cpu" or jax.default_backend() == "gpu":
                return fn(*args)
            anywhere = [jax.export.DisabledSafetyCheck.platform()]
            export = jax.export.export(jax.jit(fn), platforms=[platform], disabled_checks=anywhere)
            return export(*args).call(*args)

    return traced


def on_platform_of(lowering):
    return on_cpu() if setting_and_platform(lowering)[1] == "cpu" else contextlib.nullcontext()


def run(lowering, fn, *args, jit=quick_jit):
    with on_platform_of(lowering):
        return jax.device_get(jit(lowered_as(lowering, fn))(*args))


def uses_of(fn, *args):
    return list(uses_in(jax.make_jaxpr(fn)(*args)))


_INNER_USES = {}


def inner_uses(lowered):
    """The primitives in a composite candidate, which is traced once for all lowerings."""
    use, (_, operands, params, choice, _) = lowered
    key = use.operator, choice.candidate.name, use.vmaps, *operands, *params.items()
    if key not in _INNER_USES:
        _INNER_USES[key] = list(uses_in(lowered.trace()))
    return _INNER_USES[key]


def choices(uses, lowering, **target):
    """What each of the uses runs under a lowering, followed by what the primitives in that do."""
    (setting, platform), found = setting_and_platform(lowering), []
    for use in uses:
        lowered = next(lowerings_of(use._replace(setting=setting), platform, **target))
        found.append(lowered)
        if lowered.choice.candidate.composite:
            inner_target = {**target, "partitioned": lowered.target.partitioned}
            found += choices(inner_uses(lowered), lowering, **inner_target)
    return found


def form_of(lowered):
    return lowered.use.operator.name, lowered.choice.candidate.name


def forms_of(uses, lowering, **target):
    return set(map(form_of, choices(uses, lowering, **target)))


def distinct_lowerings(fn, *args, among=LOWERINGS):
    """The lowerings of `fn`, less those that choose the same candidates as an earlier one."""
    uses, found = uses_of(fn, *args), {}
    for name in among:
        runs_on_cpu = name in CPU_LOWERINGS or jax.default_backend() == "cpu"
        found.setdefault((tuple(map(form_of, choices(uses, name))), runs_on_cpu), name)
    return list(found.values())


def every_form(fn, *args):
    """The distinct lowerings, and one for each candidate that takes a call but is never first."""
    uses = uses_of(fn, *args)
    lowered = {name: choices(uses, name) for name in LOWERINGS}
    chosen = {form_of(one) for each in lowered.values() for one in each}
    others = {}
    for name, each in lowered.items():
        for one in each:
            for form in one.forms():
                if (one.use.operator.name, form) not in chosen:
                    others.setdefault(form, f"{name}:{form}")
    return [*distinct_lowerings(fn, *args), *others.values()]


def local_form(sample, axis):
    """The sample as one device runs it on its part of the batch, and its results' specs."""
    if sample.operator.name == "batch_norm":
        normalize = functools.partial(jaxact.batch_norm, axis_name=axis)
        return lambda *arrays: jax.tree.leaves(normalize(*arrays)), [P(axis), P(), P(), P()]
    return sample, P(axis)


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@contextlib.contextmanager
def flags(*names):
    """Turns on some of JAX's options, which are off by default."""
    try:
        for name in names:
            jax.config.update(name, True)
        jax.clear_caches() if names else None
        yield
    finally:
        for name in names:
            jax.config.update(name, False)
        jax.clear_caches() if names else None


def floats(arrays):
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]


def weights(results, seed=1):
    """A cotangent for each float result, exact in every type."""
    return [values(y.shape, [seed, i]) / 4 for i, y in enumerate(floats(results))]


def cotangents(sample, dtype=np.float32):
    return [w.astype(dtype) for w in weights(sample.reference(*sample.arrays()))]


def with_gradients(fn):
    """`(arrays, cotangents) -> (results, gradients)`, for a `fn` that lists its results."""

    def both(arrays, cotangents):
        def differentiable(*arrays):
            results = fn(*arrays)
            return floats(results), results

        outputs, pullback, results = jax.vjp(differentiable, *arrays, has_aux=True)
        # Adding to zeros gives each cotangent its result's sharding and varying axes.
        pairs = zip(outputs, cotangents, strict=True)
        return results, list(pullback([jnp.zeros_like(y) + w.astype(y.dtype) for y, w in pairs]))

    return both


def difference(fn, step=1e-6):
    """The derivative at 0 of a function from a number to a tree of arrays."""
    with np.errstate(invalid="ignore"):
        return jax.tree.map(
            lambda a, b: np.where(a == b, 0, (a - b) / (2 * step)), fn(step), fn(-step)
        )


def moved(arrays, directions, distance):
    return [x + distance * direction for x, direction in zip(arrays, directions, strict=True)]


def reference_tangents(sample, arrays, directions):
    return difference(lambda h: floats(sample.reference(*moved(arrays, directions, h))))


@functools.cache
def expected(sample):
    """What `with_gradients(sample)` should give: the reference, and its finite differences."""
    arrays = sample.arrays()
    results = sample.reference(*arrays)
    factors, gradients = weights(results), [np.zeros_like(x) for x in arrays]
    directions = [np.zeros_like(x) for x in arrays]
    for direction, gradient in zip(directions, gradients, strict=True):
        for index in np.ndindex(direction.shape):
            direction[index] = 1
            gradient[index] = sum(
                map(np.vdot, factors, reference_tangents(sample, arrays, directions))
            )
            direction[index] = 0
    return results, gradients


def assert_close(actual, desired, tolerance=None, context=""):
    """Compares trees of arrays, to `tolerance` times an array's largest entry or 1.

    The default allows for 32 float32 roundings, or in float64 for finite differences. A
    half-precision entry gets half a unit in its last place on top: one rounding, and no more.
    """
    leaves = jax.tree.leaves_with_path(desired)
    for got, (path, want) in zip(jax.tree.leaves(actual), leaves, strict=True):
        got, want = np.asarray(got), np.asarray(want)
        message = f"{context} {jax.tree_util.keystr(path)} ({got.dtype})"
        assert got.shape == want.shape, message
        if not floats([got]):
            np.testing.assert_array_equal(got, want, message)
            continue
        info = ml_dtypes.finfo(got.dtype)
        got, want = (x.astype(complex if np.iscomplexobj(got) else float) for x in (got, want))
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite], message)
        got, want = got[finite], want[finite]
        default = 1e-7 if info.bits == 64 else 2.0**-19
        bound = (default if tolerance is None else tolerance) * np.max(abs(want), initial=1)
        if info.bits == 16:
            bound += np.ldexp(float(info.eps) / 4, np.frexp(np.maximum(abs(want), 2.0**-14))[1])
        error = np.where(np.isnan(got), np.inf, abs(got - want) - bound)
        if np.any(error > 0):
            i = error.argmax()
            raise AssertionError(f"{message}: {(error > 0).sum()} off, as {got[i]} for {want[i]}")


def python(*arguments, check=True, **environment):
    """Runs a fresh interpreter on the CPU, with warnings as errors."""
    inherited = {k: v for k, v in os.environ.items() if k != "JAXACT_IMPLEMENTATION"}
    process = subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        env={**inherited, "JAX_PLATFORMS": "cpu", **environment},
        capture_output=True,
        text=True,
    )
    assert not check or process.returncode == 0, process.stderr
    return process
