"""Exported programs: symbolic shapes, several platforms, and a process without jaxact."""

import pickle

import jax
import numpy as np
import pytest
from harness import (
    assert_close,
    cotangents,
    expected,
    floats,
    python,
    quick_jit,
    quick_options,
    with_gradients,
)
from jax import export
from operators import ONE_EACH, OPERATORS, SAMPLES, Sample, values

PLATFORMS = ["cpu", "cuda", "rocm", "tpu"]

CONSUMER = """
import collections, pickle, sys
sys.modules["jaxact"] = None  # Importing it now fails.
import jax

# What docs/transformations.md gives for reading batch_norm's statistics without jaxact.
Stats = collections.namedtuple("Stats", ["mean", "var", "count"])
jax.export.register_namedtuple_serialization(Stats, serialized_name="jaxact.BatchStats")

with open(sys.argv[1], "rb") as file:
    options, programs = pickle.load(file)
results = {
    name: jax.jit(jax.export.deserialize(blob).call, compiler_options=options)(*args)
    for name, (blob, args) in programs.items()
}
with open(sys.argv[1], "wb") as file:
    pickle.dump({name: jax.tree.leaves(jax.device_get(r)) for name, r in results.items()}, file)
"""


def like(x, shape):
    return jax.ShapeDtypeStruct(shape, x.dtype)


@pytest.mark.thorough
def test_a_symbolic_batch_on_every_platform_runs_without_jaxact(tmp_path):
    (batch,) = export.symbolic_shape("batch")
    programs = {}
    for sample in ONE_EACH:
        arrays, factors = args = sample.arrays(np.float32), cotangents(sample)
        batched = sample.operator.batched
        specs = [like(x, (batch, *x.shape[1:])) if i < batched else x for i, x in enumerate(arrays)]
        results = jax.eval_shape(sample, *specs)
        factors = [like(w, y.shape) for w, y in zip(factors, results, strict=False)]
        program = jax.jit(lambda a, w, s=sample: (s.result(*a), with_gradients(s)(a, w)[1]))
        exported = export.export(program, platforms=PLATFORMS)(specs, factors)
        programs[sample.name] = exported.serialize(), args
    path = tmp_path / "programs.pickle"
    path.write_bytes(pickle.dumps((quick_options(), programs)))
    python("-c", CONSUMER, str(path))
    results = pickle.loads(path.read_bytes())
    for sample in ONE_EACH:
        assert_close(results[sample.name], expected(sample), context=sample.name)


@pytest.mark.parametrize("sample", ONE_EACH, ids=repr)
def test_results_keep_their_containers_through_serialization(sample):
    arrays = sample.arrays(np.float32)
    loaded = export.deserialize(export.export(jax.jit(sample.result))(*arrays).serialize())
    assert loaded.out_tree == jax.tree.structure(jax.eval_shape(sample.result, *arrays))


def _sample(name, *shapes, **options):
    return Sample(OPERATORS[name], f"{name}-{options}", shapes, options)


@pytest.mark.parametrize(
    "sample",
    [
        _sample("conv", (2, 8, 2), (3, 2, 2), stride=2, padding="SAME"),
        _sample("conv", (2, 8, 2), (3, 1, 2), stride=2, padding=1, groups=2),
        _sample("conv", (2, 8, 2), (3, 2, 2), padding=1, padding_mode="replicate"),
        _sample("conv_transpose", (2, 8, 2), (3, 2, 2), stride=2, padding="SAME"),
        _sample("max_pool", (2, 8, 2), window=(3,), stride=2, padding="SAME"),
        _sample("max_pool_with_indices", (2, 8, 2), window=(2,)),
        _sample("avg_pool", (2, 8, 2), window=(3,), padding=1, count_include_pad=False),
        _sample("avg_pool", (2, 8, 2), window=(3,), ceil_mode=True),
        _sample("lp_pool", (2, 8, 2), window=(2,)),
        _sample("adaptive_avg_pool", (2, 8, 2), output_size=(1,)),
        _sample("adaptive_max_pool", (2, 8, 2), output_size=(1,)),
        _sample("softmax", (2, 8)),
        _sample("log_softmax", (2, 8)),
        _sample("layer_norm", (2, 8)),
        _sample("batch_norm", (2, 8, 2)),
        _sample("group_norm", (2, 8, 2), groups=2),
        _sample("lrn", (2, 8), size=3, alpha=1.0),
    ],
    ids=repr,
)
@pytest.mark.many_cases
def test_a_symbolic_length(sample):
    x, *weights = sample.arrays(np.float32)

    def program(x):
        results = sample(x, *weights)
        return with_gradients(sample)([x, *weights], floats(results))

    spec = like(
        x, export.symbolic_shape("_, length, ...", like=x.shape, constraints=["length >= 4"])
    )
    exported = export.export(jax.jit(program), platforms=PLATFORMS)(spec)
    x = np.float32(values((2, 11, *x.shape[2:])))
    assert_close(quick_jit(exported.call)(x), quick_jit(program)(x))


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.name in ("conv-1", "gelu-0")], ids=repr)
def test_a_serialized_program_can_be_differentiated(sample):
    arrays = sample.arrays(np.float32)
    blob = export.export(jax.jit(sample))(*arrays).serialize(vjp_order=1)
    program = with_gradients(export.deserialize(blob).call)
    assert_close(quick_jit(program)(arrays, cotangents(sample)), expected(sample))
