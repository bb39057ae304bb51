"""Turns the results that speed.py saved into the tables and the chart of docs/speed.md."""

import argparse
import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]
MODES = ("forward", "both")
PEERS = {"torch": "PyTorch", "jax": "stock JAX"}


# Below this, PyTorch's time for a call is mostly Python's.
LEAST_TORCH_SECONDS = 2e-4


def speedups(rows: list[Row], peer: str, ours: str = "jaxact") -> list[float]:
    """Those of the pairs that both contenders ran, and that are fair to PyTorch."""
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


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def summary(rows: list[Row]) -> str:
    """jaxact's speed over each peer's: the geometric mean, the worst pair, and how many lose."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(f"all {row['set']} rows", []).append(row)
        if row["set"] == "drawn":
            groups.setdefault(row["family"], []).append(row)

    def cell(ratios: list[float]) -> str:
        if not ratios:
            return ""
        losses = f"{sum(ratio < 0.8 for ratio in ratios)} of {len(ratios)}"
        return f"{geometric_mean(ratios):.2f}×, {min(ratios):.2f}×, {losses}"

    comparisons = {
        "against PyTorch": ("torch",),
        "against stock JAX": ("jax",),
        "`accelerate` against stock JAX": ("jax", "accelerate"),
    }
    lines = [
        [name, *(cell(speedups(group, *pair)) for pair in comparisons.values())]
        for name, group in groups.items()
    ]
    return _table(["rows", *comparisons], lines)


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
    return _table(
        header, [[row["name"], *cells(row["forward"]), *cells(row["both"])] for row in rows]
    )


def chart(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 1 + 0.22 * len(rows)), layout="constrained")
    for mode, marker in zip(MODES, "os", strict=True):
        for name, color in (("jaxact", "tab:blue"), ("jax", "tab:gray")):
            ratios = [row[mode]["torch"] / row[mode][name] for row in rows]
            face = color if mode == "both" else "none"
            label = f"{PEERS.get(name, name)}, {mode}"
            axes.scatter(
                ratios, range(len(rows)), 18, face, marker=marker, edgecolors=color, label=label
            )
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=7)
    axes.set(
        xscale="log", xlabel="speed relative to PyTorch (right is faster)", ylim=(len(rows), -1)
    )
    axes.grid(alpha=0.2)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("page", type=Path, help="a page with <!-- name --> ... <!-- end --> blocks")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    rows, ceilings = results["rows"], results["ceilings"]
    eager, named = results["eager"], [row for row in rows if row["set"] == "named"]
    blocks = {
        "summary": summary(rows),
        "ceilings": f"{ceilings['bytes'] / 1e9:.0f} GB/s and {ceilings['flops'] / 1e9:.0f} GFLOP/s",
        "eager": _table(list(eager), [[f"{ratio:.2f}" for ratio in eager.values()]]),
        "named": details(named, ceilings),
    }
    text = args.page.read_text()
    for name, block in blocks.items():
        text = re.sub(f"(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{block}\n\2", text, flags=re.S)
    args.page.write_text(text)
    chart(named, args.page.with_suffix(".png"))


if __name__ == "__main__":
    main()
