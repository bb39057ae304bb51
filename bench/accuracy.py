"""Measures each activation's error on all 2**32 float32 inputs: its value and both derivatives.

    python bench/accuracy.py                  # every activation
    python bench/accuracy.py tanh gelu_erf    # only these
    python bench/accuracy.py --stride 1021    # a quick look, which saves nothing

Stock JAX and PyTorch go through the same sweep, with a stride. Results are saved after each
activation, and the tables and the plot of docs/accuracy.md are redrawn from them. The exit status
is 1 if jaxact misses a bound.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from tqdm import tqdm

import jaxact
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.lowering._native import library

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import accuracy_report as report
from fingerprints import fingerprint, kernel_fingerprint
from references import activations as references

RESULTS = Path(__file__).with_suffix(".json")
BLOCK = 1 << 17  # Inputs at a time, so that the float64 intermediates stay in cache.
SMALLEST_NORMAL, INFINITY, SIGN = 0x0080_0000, 0x7F80_0000, 0x8000_0000
XLA = references.Math(
    float, jnp.where, jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jax.scipy.special.erfc
)

# From inputs to the value and the two derivatives; None for one that a library does not offer.
Contender = Callable[[np.ndarray], list[Any]]


def programs(module: Any, name: str) -> list[Any]:
    """The value and two derivatives, each compiled on its own, as a user would get them."""
    value = references.function(module, name)
    first = jax.grad(value)
    return [jax.jit(f) for f in (value, jax.vmap(first), jax.vmap(jax.grad(first)))]


def jax_contender(module: Any, name: str, setting: str = "xla") -> Contender:
    """Under the setting "auto" these are jaxact's kernels, which have no second derivative."""
    compiled = programs(module, name)[: 2 if setting == "auto" else 3]

    def run(x: np.ndarray) -> list[Any]:
        with use_setting(Setting(setting, ignores_speed=True)):
            return [program(x) for program in compiled]

    return run


def torch_contender(name: str) -> Contender | None:
    import torch

    functional = torch.nn.functional
    spelling = {"softrelu": "softplus", "gelu_erf": "gelu", "gelu_tanh": "gelu"}.get(name, name)
    function = getattr(functional, spelling, None) or getattr(
        functional, name.replace("_", ""), None
    )
    if function is None:
        return None
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}

    def run(inputs: np.ndarray) -> list[Any]:
        x = torch.tensor(inputs, requires_grad=True)
        results = [function(x, **options)]
        for _ in range(1 if name == "hard_sigmoid" else 2):  # It has no second derivative there.
            total = results[-1].sum()
            results += torch.autograd.grad(total, x, create_graph=True, materialize_grads=True)
        return [*(y.detach().numpy() for y in results), None][:3]

    return run


def peers(name: str) -> dict[str, Contender]:
    """The same function in those of JAX and PyTorch that have it."""
    stock = SimpleNamespace(**vars(jax.nn), softrelu=jax.nn.softplus, softsign=jax.nn.soft_sign)
    found = {"torch": torch_contender(name)}
    if name.startswith("gelu") or hasattr(stock, name):
        found = {"jax": jax_contender(stock, name), **found}
    return {peer: contender for peer, contender in found.items() if contender is not None}


def straight_lines(name: str, start: int) -> np.ndarray | None:
    """(intercept, slope) of each true curve, if all three are straight across the bin at `start`.

    They are for most float32 numbers, which are tiny or huge, and a line is far quicker to evaluate
    than the formulas. Straight means to within 2**-16 ULP, at 65 points.
    """
    x = np.linspace(start, start + report.BIN - 1, 65).astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        true = references.in_float64(name, x)
        slope = (true[:, -1:] - true[:, :1]) / (x[-1] - x[0])
        intercept = true[:, :1] - slope * x[0]
        straight = np.abs(intercept + slope * x - true) <= 2.0**-40 * np.abs(true)
    return np.hstack([intercept, slope]) if straight.all() else None


@partial(jax.jit, static_argnums=0)
def compiled_errors(name: str, x: Any, results: list[Any], lines: Any) -> list[jax.Array]:
    x = x.astype(jnp.float64)
    if lines is None:
        truths = references.REFERENCES[name].formulas(XLA, x)
    else:
        truths = [intercept + slope * x for intercept, slope in lines]
    errors = []
    for order, (got, true) in enumerate(zip(results, truths, strict=False)):
        got, true = got.astype(jnp.float64), jnp.asarray(true, jnp.float64)
        error = references.ulp_error(name, order, x, got, true, np.float32, jnp)
        errors.append(error.astype(jnp.float32))
    return errors


def error_meter(name: str, start: int) -> Callable[[np.ndarray, list[Any]], list[np.ndarray]]:
    """A function from inputs in the bin at `start`, and their results, to errors in ULP."""
    lines = straight_lines(name, start)

    def errors(x: np.ndarray, results: list[Any]) -> list[np.ndarray]:
        if start % SIGN < SMALLEST_NORMAL:  # XLA would read these inputs as 0.
            in_numpy = references.measure(name, x)
            return [in_numpy(order, y) for order, y in enumerate(results)]
        with jax.enable_x64(True):
            return [np.asarray(error) for error in compiled_errors(name, x, results, lines)]

    return errors


def blocks(start: int, stride: int) -> Iterator[np.ndarray]:
    """Every `stride`-th input of the bin that begins at the bit pattern `start`."""
    # A strided sweep steps over the kinks, where the libraries choose different slopes.
    patterns = np.arange(start + stride // 2, start + report.BIN, stride, dtype=np.uint32)
    for first in range(0, len(patterns), BLOCK):
        yield patterns[first : first + BLOCK].view(np.float32)


def sweep(
    name: str, contender: Contender, stride: int, label: str, normal_only: bool = False
) -> dict[str, Any]:
    """The worst error of each order with its input, and the worst in each plotted bin."""
    starts = list(range(0, 2**32, report.BIN))
    if normal_only:
        starts = [start for start in starts if SMALLEST_NORMAL <= start % SIGN < INFINITY]
    peaks = {start: [0.0] * 3 for start in starts}
    worst: list[Any] = [None] * 3
    count = 0
    for start in tqdm(starts, f"{name}, {label}", leave=False, unit="bin"):
        meter = error_meter(name, start)
        for x in blocks(start, stride):
            count += len(x)
            results = contender(x)
            errors = meter(x, [x if y is None else y for y in results])
            for order in (order for order, y in enumerate(results) if y is not None):
                at = errors[order].argmax()
                error = min(float(errors[order][at]), report.LOST)
                peaks[start][order] = max(peaks[start][order], error)
                if worst[order] is None or error > worst[order]["ulp"]:
                    worst[order] = {"ulp": error, "x": str(x[at])}
    record = {"stride": stride, "inputs": count, "worst": worst}
    if name in report.PLOTTED:
        curves = zip(*(peaks[start] for start in report.PLOTTED_BINS), strict=True)
        record["curves"] = [" ".join(f"{error:.3g}" for error in curve) for curve in curves]
    return record


def meets_bounds(name: str, form: str, record: dict[str, Any]) -> bool:
    bounds = references.REFERENCES[name].bounds
    pairs = [pair for pair in zip(record["worst"], bounds, strict=True) if pair[0]]
    met = all(worst["ulp"] <= bound for worst, bound in pairs)
    cells = (f"{worst['ulp']:5.2f} of {bound:<2} at {worst['x']:<15}" for worst, bound in pairs)
    print(f"{name:17}{form:7}", *cells, "ok" if met else "MISSED", flush=True)
    return met


def load() -> report.Results:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = ", ".join(references.REFERENCES)
    parser.add_argument("names", nargs="*", metavar="activation", help=f"any of {known}")
    parser.add_argument("--stride", type=int, default=1, help="take every n-th bit pattern")
    parser.add_argument("--peer-stride", type=int, default=251, help="the same for JAX and PyTorch")
    parser.add_argument(
        "--resume", action="store_true", help="skip activations unchanged since their saved sweep"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(references.REFERENCES):
        parser.error(f"unknown activation {', '.join(sorted(unknown))}; choose from {known}")
    if not all(1 <= stride <= report.BIN for stride in (arguments.stride, arguments.peer_stride)):
        parser.error(f"a stride must be between 1 and {report.BIN}")
    return arguments


def save(name: str, records: dict[str, Any]) -> None:
    results = load()
    results[name] = {**results.get(name, {}), **records}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


def check_formulas(name: str, arguments: argparse.Namespace) -> bool:
    """Sweeps the StableHLO, and the peers with it."""
    entry, digest = load().get(name, {}), fingerprint(references.function(jaxact, name))
    if not (arguments.resume and entry.get("fingerprint") == digest):
        ours = sweep(name, jax_contender(jaxact, name), arguments.stride, "jaxact")
        entry = {"fingerprint": digest, "jax_version": jax.__version__, "jaxact": ours}
        if arguments.stride == 1:
            for peer, contender in peers(name).items():
                stride = arguments.peer_stride
                entry[peer] = sweep(name, contender, stride, peer, normal_only=True)
            save(name, entry)
    return meets_bounds(name, "", entry["jaxact"])


def check_kernels(name: str, arguments: argparse.Namespace) -> bool:
    """Sweeps the kernels, if the activation has any and they run here."""
    function = references.function(jaxact, name)
    with use_setting(Setting(ignores_speed=True)):
        (use,) = jaxact.explain(function, np.ones(1, np.float32))
    if use.implementation != "native":
        return True
    record, digest = load().get(name, {}).get("kernel", {}), kernel_fingerprint(function)
    if not (arguments.resume and record.get("fingerprint") == digest):
        record = sweep(name, jax_contender(jaxact, name, "auto"), arguments.stride, "kernel")
        record = {"fingerprint": digest, "isa": library.status().library.isa, **record}
        record.pop("curves", None)
        if arguments.stride == 1:
            save(name, {"kernel": record})
    return meets_bounds(name, "kernel", record)


def main() -> int:
    arguments = parse_arguments()
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    all_met = True
    for name in arguments.names or references.REFERENCES:
        all_met &= check_formulas(name, arguments) & check_kernels(name, arguments)
    if arguments.stride == 1:
        report.write(load(), {name: r.bounds for name, r in references.REFERENCES.items()})
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
