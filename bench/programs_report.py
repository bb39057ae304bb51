"""Turns the results that whole_programs.py saved into the chart and the tables of the manual."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from report import ROOT, fill_in, table

Row = dict[str, Any]


def speed(row: Row) -> float:
    return row["jax"]["run"] / row["jaxact"]["run"]


def compile_ratio(row: Row) -> float:
    return row["jaxact"]["compile"] / row["jax"]["compile"]


def summary(results: dict[str, list[Row]]) -> str:
    lines = []
    for version, rows in results.items():
        for label, is_held_out in ("tuned on", False), ("held out", True):
            group = [row for row in rows if row["held out"] == is_held_out]
            speeds, compiling = list(map(speed, group)), list(map(compile_ratio, group))
            figures = [
                geometric_mean(speeds),
                median(speeds),
                min(speeds),
                median(compiling),
                max(compiling),
            ]
            lines.append([version, label, str(len(group)), *(f"{x:.2f}×" for x in figures)])
    speeds_header = ["mean speed", "median speed", "worst speed"]
    return table(
        [
            "jax",
            "programs",
            "how many",
            *speeds_header,
            "median compile time",
            "worst compile time",
        ],
        lines,
    )


def details(results: dict[str, list[Row]], is_held_out: bool) -> str:
    (_, rows), *others = results.items()

    def cells(row: Row) -> list[str]:
        later = [
            next((f"{speed(x):.2f}×" for x in each if x["name"] == row["name"]), "")
            for _, each in others
        ]
        memory = [f"{row[who]['bytes'] / 2**20:.1f}" for who in ("jaxact", "jax")]
        milliseconds = f"{row['jaxact']['run'] * 1e3:.1f}"
        return [
            row["name"],
            f"{speed(row):.2f}×",
            *later,
            milliseconds,
            *memory,
            f"{compile_ratio(row):.2f}×",
        ]

    speeds = [f"speed on {version}" for version in results]
    header = ["program", *speeds, "ms", "MiB", "stock JAX's MiB", "compile time"]
    return table(header, [cells(row) for row in rows if row["held out"] == is_held_out])


def chart(version: str, rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(11, 5), sharex=True, layout="constrained")
    for axes, (title, is_held_out) in zip(
        panels, [("Tuned on", False), ("Held out", True)], strict=True
    ):
        group = sorted((row for row in rows if row["held out"] == is_held_out), key=speed)
        speeds = list(map(speed, group))
        names = [row["name"].replace(", by the recipe", "*") for row in group]
        colors = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in speeds]
        bars = axes.barh(names, [ratio - 1 for ratio in speeds], left=1, color=colors)
        for bar, ratio in zip(bars, speeds, strict=True):
            axes.text(
                1.04 * max(ratio, 1), bar.get_center()[1], f"{ratio:.2f}×", va="center", size=8
            )
        axes.axvline(1, color="gray", linewidth=1)
        axes.set(xscale="log", title=title, xlim=(0.6, 2 * max(map(speed, rows))))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    legend = f"Speed with accelerate over that without, on jax {version}. * By a recipe."
    figure.supxlabel(legend, fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    results = json.loads(parser.parse_args().results.read_text())
    blocks = {
        "programs": summary(results),
        "tuned programs": details(results, is_held_out=False),
        "held-out programs": details(results, is_held_out=True),
    }
    fill_in(blocks)
    chart(*next(iter(results.items())), ROOT / "docs/programs.png")


if __name__ == "__main__":
    main()
