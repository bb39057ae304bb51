"""Turns the results that speed.py saved into the tables of the manual and the README."""

import argparse
import json
import re
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

Row = dict[str, Any]
MODES = ("forward", "both")
PEERS = {"torch": "PyTorch", "jax": "stock JAX"}

ROOT = Path(__file__).parents[1]
# Each has blocks between <!-- name --> and <!-- end -->.
PAGES = (ROOT / "README.md", ROOT / "docs/speed.md", ROOT / "docs/programs.md")

# Below this, PyTorch's time for a call is mostly Python's.
LEAST_TORCH_SECONDS = 2e-4


def speedups(rows: list[Row], peer: str, ours: str = "jaxact") -> list[float]:
    """Those of the cases that both contenders ran, and that are fair to PyTorch."""
    return [
        times[peer] / times[ours]
        for row in rows
        for times in map(row.get, MODES)
        if {peer, ours} <= set(times) and (peer != "torch" or _is_fair_to_torch(row, times))
    ]


def _is_fair_to_torch(row: Row, times: dict[str, float]) -> bool:
    """Leaves out short calls, and those for which it has no fast kernel."""
    if re.search(r"lrn|rms_norm|depthwise \d+[ ,]|weights", row["name"]):
        return False
    return times["torch"] / row["steps"] >= LEAST_TORCH_SECONDS


def line(row: Row) -> str:
    def cells(times: dict[str, float]) -> str:
        ours = times["jaxact"]
        peers = [name for name in times if name not in ("jaxact", "flops", "bytes")]
        return f"{ours * 1e3:7.2f} ms" + "".join(
            f" {name} {times[name] / ours:6.2f}×" for name in peers
        )

    return f"{row['name']:62} forward{cells(row['forward'])} | both{cells(row['both'])}"


def table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def summary(rows: list[Row]) -> str:
    """jaxact's speed over each peer's: the geometric mean, the worst case, and how many lose."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(f"all {row['set']} rows", []).append(row)
        if row["set"] == "drawn":
            groups.setdefault(row["family"], []).append(row)

    def cells(ratios: list[float]) -> list[str]:
        mean, losses = geometric_mean(ratios), sum(ratio < 0.8 for ratio in ratios)
        return [str(len(ratios)), f"{mean:.2f}×", f"{min(ratios):.2f}×", str(losses)]

    comparisons = {
        "against PyTorch": ("torch",),
        "against stock JAX": ("jax",),
        "`accelerate` against stock JAX": ("jax", "accelerate"),
    }
    tables = []
    for title, contenders in comparisons.items():
        ratios = {name: speedups(group, *contenders) for name, group in groups.items()}
        if lines := [[name, *cells(each)] for name, each in ratios.items() if each]:
            tables.append(table([title, "cases", "mean", "worst", "cases under 0.8"], lines))
    return "\n\n".join(tables)


def headline(rows: list[Row]) -> str:
    lines = []
    for peer in ("jax", "torch"):
        ratios = speedups(rows, peer)
        figures = (f"{summarize(ratios):.2f}×" for summarize in (geometric_mean, median, min))
        lines.append([PEERS[peer], str(len(ratios)), *figures])
    return table(["speed over", "cases", "geometric mean", "median", "worst"], lines)


def details(rows: list[Row], ceilings: dict[str, float]) -> str:
    def cells(times: dict[str, float]) -> list[str]:
        ours = times["jaxact"]
        floor = max(times[resource] / rate for resource, rate in ceilings.items())
        peers = [
            f"**{times[p] * 1e3:.2f}**" if times[p] < ours else f"{times[p] * 1e3:.2f}"
            for p in PEERS
        ]
        return [f"{ours * 1e3:.2f}", *peers, f"{floor / ours:.0%}"]

    columns = [*PEERS.values(), "ceiling"]
    header = ["workload", "jaxact forward", *columns, "jaxact both", *columns]
    return table(
        header, [[row["name"], *cells(row["forward"]), *cells(row["both"])] for row in rows]
    )


def chart(rows: list[Row], path: Path) -> None:
    """A dot for each case, and a bar at each family's geometric mean."""
    import matplotlib.pyplot as plt

    families = list(dict.fromkeys(row["family"] for row in rows))
    figure, panels = plt.subplots(1, 2, figsize=(9, 2.7), sharey=True, layout="constrained")
    for axes, peer in zip(panels, ("jax", "torch"), strict=True):
        for height, family in enumerate(families):
            ratios = speedups([row for row in rows if row["family"] == family], peer)
            heights = height + np.linspace(-0.25, 0.25, len(ratios))
            colors = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
            axes.scatter(ratios, heights, 9, colors, alpha=0.7, linewidths=0)
            axes.vlines(geometric_mean(ratios), height - 0.4, height + 0.4, "black", linewidth=2)
        axes.axvline(1, color="gray", linewidth=1)
        axes.set(xscale="log", title=f"jaxact's speed over {PEERS[peer]}'s")
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.spines[["top", "right"]].set_visible(False)
    labels = [family.replace("grouped", "grouped conv") for family in families]
    panels[0].set_yticks(range(len(families)), labels)
    panels[0].invert_yaxis()
    legend = "A dot is one random call, forward or with gradients. A bar is the geometric mean."
    figure.supxlabel(legend, fontsize=9)
    figure.savefig(path, dpi=130)


def fill_in(blocks: dict[str, str]) -> None:
    for page in PAGES:
        text = page.read_text()
        for name, block in blocks.items():
            marked = f"(<!-- {name} -->).*?(<!-- end -->)"
            text = re.sub(marked, rf"\1\n{block}\n\2", text, flags=re.S)
        page.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    rows, ceilings = results["rows"], results["ceilings"]
    eager, named = results["eager"], [row for row in rows if row["set"] == "named"]
    drawn = [row for row in rows if row["set"] == "drawn"]
    blocks = {
        "headline": headline(drawn),
        "summary": summary(rows),
        "ceilings": f"{ceilings['bytes'] / 1e9:.0f} GB/s and {ceilings['flops'] / 1e9:.0f} GFLOP/s",
        "eager": table(list(eager), [[f"{ratio:.2f}" for ratio in eager.values()]]),
        "named": details(named, ceilings),
    }
    fill_in(blocks)
    chart(drawn, ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
