"""Redraws the tables and the plot of docs/accuracy.md from the results of bench/accuracy.py."""

import re
from pathlib import Path
from typing import Any

import numpy as np

PAGE = Path(__file__).parents[1] / "docs/accuracy.md"
PLOT = PAGE.with_suffix(".png")

BIN = 1 << 21  # Bit patterns to a bin: a quarter of a binade.
LOST = 1e6  # In ULP. From here on a float32 result has hardly one correct digit.
ORDERS = ("value", "first derivative", "second derivative")
LIBRARIES = {
    "jax": ("JAX", "#e69f00"),
    "torch": ("PyTorch", "#cc79a7"),
    "jaxact": ("jaxact", "#0072b2"),
}

PLOTTED = ("softrelu", "sigmoid", "tanh", "silu", "mish", "gelu_erf")
_POSITIVE_BINS = range(*np.float32([2**-7, 2**7]).view(np.uint32).tolist(), BIN)
PLOTTED_BINS = [*(start + 2**31 for start in reversed(_POSITIVE_BINS)), *_POSITIVE_BINS]

Results = dict[str, dict[str, Any]]
Bounds = dict[str, tuple[int, int, int]]


def _figure(worst: dict[str, Any] | None) -> str:
    if worst is None:
        return "–"
    error = worst["ulp"]
    return "lost" if error >= LOST else f"{error:.2f}" if error < 100 else f"{error:,.0f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _own_table(results: Results, bounds: Bounds) -> str:
    rows = []
    for name in filter(results.get, bounds):
        rows.append([name])
        for worst in results[name]["jaxact"]["worst"]:
            rows[-1] += [_figure(worst), worst["x"] if worst["ulp"] and worst["x"] != "nan" else ""]
        kernel = results[name].get("kernel")
        rows[-1] += map(_figure, kernel["worst"][:2]) if kernel else ["", ""]
    header = ["", "value", "at", "first", "at", "second", "at", "kernel's value", "kernel's first"]
    return _table(header, rows)


def _peer_table(results: Results, bounds: Bounds) -> str:
    libraries = ("jaxact", "jax", "torch")
    rows = [
        [name, *(_figure(worst) for key in libraries for worst in results[name][key]["worst"])]
        for name in bounds
        if "jax" in results.get(name, ())
    ]
    titles = ((f"{LIBRARIES[key][0]}: value", "first", "second") for key in libraries)
    return _table(["", *(title for each in titles for title in each)], rows)


def _plot(results: Results, bounds: Bounds) -> None:
    from matplotlib.figure import Figure

    x = (np.array(PLOTTED_BINS, np.uint32) + BIN // 2).view(np.float32)
    figure = Figure(figsize=(11, 1.9 * len(PLOTTED)), layout="constrained")
    grid = figure.subplots(len(PLOTTED), len(ORDERS), sharex=True, sharey=True)
    for name, row in zip(PLOTTED, grid, strict=True):
        row[0].set_ylabel(f"{name}\nerror, ULP")
        for order, axes in enumerate(row if name in results else ()):
            for key, (label, color) in LIBRARIES.items():
                curve = np.array(results[name][key]["curves"][order].split(), float)
                axes.plot(x, np.maximum(curve, 0.25), color=color, label=label, linewidth=1.3)
            axes.axhline(bounds[name][order], color="gray", linestyle=":", label="jaxact's bound")
    corner = grid[0, 0]
    corner.set_xscale("symlog", linthresh=1)
    corner.set_yscale("log")
    corner.set_xticks([-100, -10, -1, 0, 1, 10, 100], ["-100", "-10", "-1", "0", "1", "10", "100"])
    corner.set_yticks([1, 100, 1e4, LOST], ["1", "100", "10,000", "lost"])
    for title, top, bottom in zip(ORDERS, grid[0], grid[-1], strict=True):
        top.set_title(title)
        bottom.set_xlabel("x")
    figure.legend(*corner.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(PLOT, dpi=90)


def write(results: Results, bounds: Bounds) -> None:
    page = PAGE.read_text()
    for marker, table in ("measured", _own_table), ("peers", _peer_table):
        between = rf"(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)"
        page = re.sub(between, table(results, bounds), page, count=1, flags=re.DOTALL)
    PAGE.write_text(page)
    _plot(results, bounds)
