"""Measures the errors of softmax and log_softmax, beside JAX's, as docs/softmax.md tabulates them.

python bench/softmax_accuracy.py [--dtype float32]
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxact

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from references.softmax import Truth, results, sample  # noqa: E402

LENGTHS = (10, 1000, 10**6)


def shares(truth: Truth, name: str, fn: Callable[..., jax.Array], *inputs: np.ndarray) -> list:
    """The worst errors of the value and of the derivatives, as shares of their bounds."""
    actual = jax.device_get(jax.jit(partial(results, fn))(*inputs))
    value, *derivatives = (truth.errors(name, actual) / truth.bounds()).max(1)
    return [value, np.max(derivatives)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    types = ("float16", "bfloat16", "float32", "float64")
    parser.add_argument("--dtype", choices=types, default="float32")
    dtype = jnp.dtype(parser.parse_args().dtype)
    jax.config.update("jax_enable_x64", dtype == np.float64)

    print(f"Worst error as a share of its bound; {dtype}, jax {jax.__version__}")
    titles = (f"{name}: value | derivatives" for name in ("auto", "portable", "jax.nn"))
    print(f"| operator | entries | {' | '.join(titles)} |\n{'|---' * 8}|")
    for length in LENGTHS:
        inputs = sample(length, dtype, repeats=max(1, 10**5 // length))
        truth = Truth(*inputs)
        for name in ("softmax", "log_softmax"):
            cells = []
            for module, implementation in (jaxact, "auto"), (jaxact, "portable"), (jax.nn, "auto"):
                with jaxact.implementation(implementation):
                    worst = shares(truth, name, getattr(module, name), *inputs)
                cells += [f"{share:.2g}" for share in worst]
            print(f"| `{name}` | {length:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
