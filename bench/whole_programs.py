"""Times whole programs with and without `accelerate`, with glibc's allocator as users have it.

Each program runs in a process of its own. `--save` keeps the results for programs_report.py.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from programs import PROGRAMS
from programs.common import Job, Wrap
from timing import best_times

import jaxact

CONTENDERS: dict[str, Wrap] = {"jax": lambda fn: fn, "jaxact": jaxact.accelerate}
_ENVIRONMENT = {"KERAS_BACKEND": "jax", "USE_TF": "0", "USE_TORCH": "0"}


def compiled(job: Job, wrap: Wrap) -> tuple[Any, float]:
    """The executable, and the time that tracing and compiling it take with empty caches."""
    jax.clear_caches()
    start = time.perf_counter()
    executable = jax.jit(job.function(wrap)).lower(*job.args).compile()
    return executable, time.perf_counter() - start


def check_agreement(ours: Any, theirs: Any) -> None:
    """Compares the first results, which are a model's output or a step's loss."""
    got, want = (np.asarray(jax.tree.leaves(results)[0]) for results in (ours, theirs))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3 * np.abs(want).max())


def measure(name: str, rounds: int) -> dict[str, Any]:
    program = PROGRAMS[name]
    jax.config.update("jax_enable_x64", program.is_float64)
    # Some programs take their gradient inside on purpose.
    warnings.filterwarnings("ignore", "accelerate cannot swap")
    job = program.build()
    jax.eval_shape(job.function(CONTENDERS["jax"]), *job.args)  # Finishes the libraries' imports.
    row: dict[str, Any] = {"name": name, "held out": program.is_held_out}
    calls: dict[str, Callable[[], Any]] = {}
    for label, wrap in CONTENDERS.items():
        executable, seconds = compiled(job, wrap)
        calls[label] = partial(lambda run: jax.block_until_ready(run(*job.args)), executable)
        row[label] = {"compile": seconds, "bytes": executable.memory_analysis().temp_size_in_bytes}
    results = {label: call() for label, call in calls.items()}
    if not program.is_chaotic:
        check_agreement(results["jaxact"], results["jax"])
    for label, seconds in best_times(calls, rounds, turn=0.2).items():
        row[label]["run"] = seconds
    return row


def line(row: dict[str, Any]) -> str:
    ours, theirs = row["jaxact"], row["jax"]
    return (
        f"{row['name'] + ' *' * row['held out']:54}{ours['run'] * 1e3:8.2f} ms"
        f"{theirs['run'] / ours['run']:6.2f}× as fast |"
        f"{ours['bytes'] / 2**20:7.1f} MiB for{theirs['bytes'] / 2**20:7.1f} |"
        f" compiles in{ours['compile']:5.1f} s,{ours['compile'] / theirs['compile']:5.2f}× as long"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--held-out", action="store_true", help="also those marked *")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", type=Path, help="a JSON file, whose other rows stay")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.pattern, args.rounds)))
        return

    rows = []
    for name, program in PROGRAMS.items():
        if re.search(args.pattern, name) and (args.held_out or not program.is_held_out):
            command = [sys.executable, __file__, "--child", name, f"--rounds={args.rounds}"]
            child = subprocess.run(
                command, env=os.environ | _ENVIRONMENT, capture_output=True, text=True
            )
            if child.returncode:
                print(f"{name} failed: {child.stderr[-600:]}", flush=True)
                continue
            rows.append(json.loads(child.stdout.splitlines()[-1]))
            print(line(rows[-1]), flush=True)
    if args.save:
        saved = json.loads(args.save.read_text()) if args.save.exists() else {}
        by_name = {row["name"]: row for row in (*saved.get(jax.__version__, ()), *rows)}
        saved[jax.__version__] = [by_name[name] for name in PROGRAMS if name in by_name]
        args.save.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
