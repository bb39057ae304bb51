import gc
import os
import zlib

import hypothesis
import jax
import plain_jax
import pytest

from jaxact._accelerate import context

pytest.register_assert_rewrite("random_programs")

# transformers would import any other framework that is installed.
os.environ.update(KERAS_BACKEND="jax", USE_TF="0", USE_TORCH="0")
jax.config.update("jax_num_cpu_devices", 4)

if jax.default_backend() != "cpu":
    # Accelerators multiply float32 at a lower precision by default, which no reference matches.
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def every_family_is_swapped_on_a_gpu(monkeypatch):
    if jax.default_backend() == "gpu":
        monkeypatch.setattr(context, "_gpu_refusals", list)


@pytest.fixture(autouse=True)
def data_does_not_depend_on_earlier_tests():
    plain_jax.reseed()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test with `many_cases`, all but the first and a fixed quarter are `thorough`."""
    seen = set()
    for item in items:
        if item.get_closest_marker("many_cases"):
            if item.function in seen and zlib.crc32(item.name.encode()) % 4:
                item.add_marker("thorough")
            seen.add(item.function)


def pytest_collection_finish():
    # Tracing makes many objects, and the collector would scan every module and cache for them.
    gc.freeze()
    gc.set_threshold(50_000, 10, 1000)


def pytest_sessionfinish():
    gc.freeze()  # Or the last collections would scan all that JAX has cached.
