"""Times jaxact, stock JAX and PyTorch side by side, forward and with all gradients."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import draw
import jax
import jax.numpy as jnp
import numpy as np
import report
import torch
from contenders import ON_GPU, Contender, in_jax, in_torch
from libraries import Jaxact, StockJax
from timing import best_times, keep_freed_memory
from workloads import NAMED, Workload

import jaxact
from jaxact.lowering._core.setting import IMPLEMENTATIONS, Setting
from jaxact.lowering._native.machine import cores


def on_gpu(rows: list[Workload]) -> list[Workload]:
    """The rows at 16 times the batch, in both types."""

    def scaled(row: Workload, dtype: str) -> Workload:
        data, *rest = row.operands
        operands = (data._replace(shape=(16 * data.shape[0], *data.shape[1:])), *rest)
        name = f"16 × ({row.name}), {dtype}"
        return row._replace(name=name, operands=operands, flops=16 * row.flops, dtype=dtype)

    return [scaled(row, dtype) for dtype in ("float32", "bfloat16") for row in rows]


def random_arrays(row: Workload) -> list[np.ndarray]:
    """A cotangent and the operands."""
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(x.shape, np.float32) for x in row.operands]
    for x, operand in zip(operands, row.operands, strict=True):
        x /= math.sqrt(math.prod(x.shape[operand.stacked : -1])) if operand.kind == "kernel" else 1
    result = jax.eval_shape(lambda *a: row.run(Jaxact(), *a), *operands)
    return [rng.standard_normal(result.shape, np.float32), *operands]


def check(row: Workload, contenders: dict[str, Contender]) -> None:
    # GPUs multiply float32 at reduced precision. Ties in a maximum may go either way, so the
    # comparison is of norms.
    tolerance = 0.3 if row.dtype == "bfloat16" else 1e-2 if ON_GPU else 2e-3
    for name, contender in contenders.items():
        pairs = list(zip(contenders["jaxact"].results, contender.results, strict=True))
        # PyTorch sums a bfloat16 layer norm's parameter gradients in bfloat16, where they stall.
        stalls = name.startswith("torch") and row.dtype == "bfloat16" and "layer_norm" in row.name
        for ours, theirs in pairs[:2] if stalls else pairs:
            if not np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs):
                raise AssertionError(f"{row.name}: jaxact and {name} disagree")


def measure(row: Workload, peers: list[str], setting: Setting, rounds: int) -> dict[str, Any]:
    arrays = random_arrays(row)
    contenders = {"jaxact": in_jax(row, Jaxact, setting, arrays)}
    for form in contenders["jaxact"].other_forms if "forms" in peers else ():
        contenders[form] = in_jax(row, Jaxact, setting._replace(form=form), arrays)
    if "jax" in peers:
        contenders["jax"] = in_jax(row, StockJax, setting, arrays)
    if "accelerate" in peers:
        contenders["accelerate"] = in_jax(row, StockJax, setting, arrays, jaxact.accelerate)
    if "torch" in peers:
        contenders["torch"] = in_torch(row, False, arrays)
        if arrays[1].ndim >= 4 and not row.first:
            contenders["torch, channels-last"] = in_torch(row, True, arrays)
    check(row, contenders)

    result, *operands = (x.size * jnp.dtype(row.dtype).itemsize for x in arrays)
    record: dict[str, Any] = {"family": row.family, "name": row.name, "steps": row.steps}
    for mode, flops, traffic in (
        ("forward", row.flops, result + sum(operands)),
        ("both", 3 * row.flops, 2 * (result + sum(operands))),
    ):
        times = best_times({name: getattr(c, mode) for name, c in contenders.items()}, rounds)
        if "torch, channels-last" in times:
            times["torch"] = min(times["torch"], times.pop("torch, channels-last"))
        record[mode] = {**times, "flops": flops, "bytes": traffic}
    return record


def ceilings() -> dict[str, float]:
    """Bytes per second of adding 1 to an array, and FLOP/s of a large matrix product."""
    values, size = (2**26, 8192) if ON_GPU else (2**22, 2048)
    x, a, add = jnp.ones(values), jnp.ones((size, size)), jax.jit(lambda x: x + 1)
    calls = {
        "add": lambda: add(x).block_until_ready(),
        "jax": lambda: (a @ a).block_until_ready(),
        "jaxact": lambda: jaxact.dense(a, a).block_until_ready(),
    }
    times = best_times(calls)
    return {"bytes": 8 * values / times.pop("add"), "flops": 2 * size**3 / min(times.values())}


def eager_overhead() -> dict[str, float]:
    """The cost of an eager call on 8 values, relative to jax.nn's."""
    x, ratios = jnp.ones(8), {}
    for name in ("relu", "sigmoid", "tanh", "softplus", "silu", "gelu", "softmax"):
        functions = {"jaxact": getattr(jaxact, name), "jax": getattr(jax.nn, name)}
        calls = {
            k: lambda f=f: [f(x) for _ in range(100)][-1].block_until_ready()
            for k, f in functions.items()
        }
        times = best_times(calls, rounds=3)
        ratios[name] = times["jaxact"] / times["jax"]
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="only rows whose set, family or name match"
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=["jax", "torch", "accelerate", "forms"],
        default=["jax", "torch", "accelerate"],
        help="'accelerate' is stock JAX's code, accelerated; 'forms' adds each other candidate of "
        "jaxact's that would take a row",
    )
    parser.add_argument("--implementation", type=str.lower, choices=IMPLEMENTATIONS, default="auto")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn rows")
    parser.add_argument("--count", type=int, default=154, help="of the drawn rows; a GPU gets none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    keep_freed_memory()

    rows, setting = [], Setting(args.implementation)
    sets = {
        "drawn": [draw.row(args.seed, i) for i in range(args.count)],
        "large activation": draw.large_activations(args.seed),
        "wide 3×3": [draw.wide_three_by_three(args.seed, i) for i in range(10)],
        "named": NAMED,
    }
    for label, workloads in ({"named": on_gpu(NAMED)} if ON_GPU else sets).items():
        for row in workloads:
            if re.search(args.pattern, f"{label} {row.family} {row.name}"):
                rows.append({"set": label, **measure(row, args.peers, setting, args.rounds)})
                print(report.line(rows[-1]), flush=True)
    print(report.summary(rows))
    if args.save:
        machine = f"{jax.devices()[0].device_kind}, {cores()} cores"
        versions = f"jax {jax.__version__}, torch {torch.__version__}"
        results = {
            "machine": machine,
            "versions": versions,
            "seed": args.seed,
            "ceilings": ceilings(),
            "eager": eager_overhead(),
            "rows": rows,
        }
        args.save.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
