import os

import hypothesis
import jax

os.environ["KERAS_BACKEND"] = "jax"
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
