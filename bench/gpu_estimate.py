"""Estimates jaxact's and stock JAX's times on an H200, forward and with all gradients.

No GPU is needed, and nothing is timed: see gpu_compiler.py. Products are left out, since the
estimate cannot see into cuBLAS and cuDNN.
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import draw
import jax
from gpu_compiler import Estimate, estimate
from libraries import ACTIVATIONS, Jaxact, StockJax
from workloads import Workload, first_order, norm, pool, softmax, unary, variant

import jaxact
from jaxact._accelerate import context

MODES = ("forward", "both")
_MOST_VALUES = 2**26
_SHORT_ROW = 1024  # The estimate does not hold for a softmax over shorter rows.

NAMED = [
    *(unary("activation", name, _MOST_VALUES) for name in ACTIVATIONS),
    softmax("softmax", (1024, 50257), 1),
    softmax("log_softmax", (1024, 50257), 1),
    norm("batch_norm", (64, 112, 112, 64)),
    norm("group_norm", (128, 56, 56, 128)),
    norm("layer_norm", (64, 1024, 768)),
    norm("rms_norm", (64, 256, 4096)),
    pool("avg_pool", 3, (64, 112, 112, 64)),
    pool("max_pool", 2, (64, 112, 112, 64)),
    pool("max_pool", 3, (64, 112, 112, 64)),
]


def _softmax_of_norm(library: Any, *operands: jax.Array) -> jax.Array:
    return library.softmax(library.layer_norm(*operands))


# Their times are not to be trusted, but their kernels and their compile times are.
UNRATED = [
    softmax("softmax", (65536, 1000), 1),
    softmax("softmax", (302592, 197), 1),
    norm("lrn", (128, 55, 55, 96)),
    variant(norm("layer_norm", (65536, 768)), "then softmax", run=_softmax_of_norm),
]


def _long_softmax(source: draw.Draw) -> Workload:
    length = source.length(_SHORT_ROW, 200_000)
    shape = (*source.rows(length), length)
    return softmax(source.one_of(["softmax", "log_softmax"]), shape, len(shape) - 1)


def drawn(seed: int, index: int) -> Workload:
    families = [draw.activation, _long_softmax, draw.pool, draw.norm, draw.norm]
    row = families[index % len(families)](draw.Draw(seed, index, _MOST_VALUES))
    return row._replace(dtype=("bfloat16", "float32")[index // len(families) % 2])


def in_both_types(rows: list[Workload]) -> list[Workload]:
    return [row._replace(dtype=dtype) for row in rows for dtype in ("bfloat16", "float32")]


def _operands(row: Workload) -> Iterator[jax.ShapeDtypeStruct]:
    for kind, shape, _ in row.operands:
        order = first_order(kind if row.first else "plain", len(shape))
        yield jax.ShapeDtypeStruct([shape[axis] for axis in order], row.dtype)


def estimates(forward: Callable[..., jax.Array], row: Workload) -> dict[str, Estimate]:
    def both(cotangent: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        y, pullback = jax.vjp(forward, *operands)
        return [y, *pullback(cotangent)]

    operands = list(_operands(row))
    cotangent = jax.eval_shape(forward, *operands)
    return {"forward": estimate(forward, *operands), "both": estimate(both, cotangent, *operands)}


def measure(row: Workload, accelerated: bool, verbose: bool) -> dict[str, Any]:
    stock = partial(row.run, StockJax(row.first))
    programs = {"jaxact": partial(row.run, Jaxact(row.first)), "jax": stock}
    programs |= {"accelerate": jaxact.accelerate(stock)} if accelerated else {}
    record: dict[str, Any] = {"family": row.family, "name": row.name, "dtype": row.dtype}
    for library, program in programs.items():
        for mode, result in estimates(program, row).items():
            record.setdefault(mode, {})[library] = {
                "microseconds": round(result.seconds * 1e6, 1),
                "kernels": len(result.kernels),
                "compile_seconds": round(result.compile_seconds, 2),
            }
            if verbose:
                print(f"{library}, {mode}:", *result.kernels, sep="\n")
    return record


def speedup(case: dict[str, Any], library: str = "jaxact") -> float:
    return case["jax"]["microseconds"] / case[library]["microseconds"]


def slowdown_of_compiling(case: dict[str, Any]) -> float:
    return case["jaxact"]["compile_seconds"] / case["jax"]["compile_seconds"]


def line(record: dict[str, Any]) -> str:
    def cell(case: dict[str, Any]) -> str:
        times = "/".join(f"{each['microseconds']:.0f}" for each in case.values())
        return f"{times:>14} µs {speedup(case):5.2f}× (compile {slowdown_of_compiling(case):.1f}×)"

    return f"{' '.join(cell(record[mode]) for mode in MODES)}  {record['name']}, {record['dtype']}"


def summary(records: list[dict[str, Any]]) -> Iterator[str]:
    rated = [record for record in records if record["set"] != "unrated"]
    for library in ("jaxact", "accelerate"):
        for family in [*dict.fromkeys(record["family"] for record in rated), "all"]:
            cases = (r[mode] for r in rated if family in (r["family"], "all") for mode in MODES)
            if ratios := [speedup(case, library) for case in cases if library in case]:
                yield (
                    f"{library}, {family}: {statistics.geometric_mean(ratios):.2f} of stock JAX's "
                    f"speed, {min(ratios):.2f} at worst, {sum(r < 0.9 for r in ratios)} of "
                    f"{len(ratios)} under 0.9"
                )
    ratios = [slowdown_of_compiling(record[mode]) for record in records for mode in MODES]
    yield (
        f"compiling: {statistics.geometric_mean(ratios):.2f} of stock JAX's time, "
        f"{max(ratios):.2f} at worst, {sum(r > 2 for r in ratios)} of {len(ratios)} over 2"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="only rows whose set, family, name or type match"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the drawn rows")
    parser.add_argument("--count", type=int, default=40, help="of the drawn rows")
    parser.add_argument("--accelerate", action="store_true", help="add stock code, accelerated")
    parser.add_argument("--kernels", action="store_true", help="list each program's kernels")
    parser.add_argument("--save", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    context.default_platform = lambda: "cuda"  # `accelerate` chooses its swaps as on a GPU.
    estimate(jax.numpy.exp, jax.ShapeDtypeStruct((8,), "float32"))  # The first compiles slowly.

    sets = {
        "named": in_both_types(NAMED),
        "drawn": [drawn(args.seed, i) for i in range(args.count)],
        "unrated": in_both_types(UNRATED),
    }
    records = []
    for label, rows in sets.items():
        for row in rows:
            if re.search(args.pattern, f"{label} {row.family} {row.name} {row.dtype}"):
                records.append({"set": label, **measure(row, args.accelerate, args.kernels)})
                print(line(records[-1]), flush=True)
    if not records:
        parser.error(f"no row matches {args.pattern!r}")
    print(*summary(records), sep="\n")
    if args.save:
        results = {"jax": jax.__version__, "seed": args.seed, "rows": records}
        args.save.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
