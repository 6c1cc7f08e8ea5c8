"""The time to the first token on each workload, as bars, with one panel a model."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mlx_cache.bench.report import Spread, Table


def draw(tables: list[Table], path: Path) -> None:
    panels = [table for table in tables if "workload" in table.rows[0]]
    caches = list(dict.fromkeys(str(row["cache"]) for table in panels for row in table.rows))
    figure = Figure(figsize=(8, 1.2 + 2.2 * len(panels)), layout="constrained", dpi=100)
    for table, [axes] in zip(panels, figure.subplots(len(panels), squeeze=False), strict=True):
        _draw_panel(axes, table, caches)
    figure.supxlabel("workload")
    figure.supylabel("first token, ms (log scale; shorter is better)")
    keys = [Patch(color=f"C{place}", label=cache) for place, cache in enumerate(caches)]
    figure.legend(handles=keys, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path)


def _draw_panel(axes: Any, table: Table, caches: list[str]) -> None:
    times = {
        (row["workload"], row["cache"]): spread
        for row in table.rows
        if isinstance(spread := row["first token ms"], Spread)
    }
    workloads, width = list(dict.fromkeys(workload for workload, _ in times)), 0.8 / len(caches)
    for place, cache in enumerate(caches):
        ran = [idx for idx, workload in enumerate(workloads) if (workload, cache) in times]
        spreads = [times[workloads[idx], cache] for idx in ran]
        axes.bar(
            [idx - 0.4 + (place + 0.5) * width for idx in ran],
            [s.median for s in spreads],
            width,
            yerr=[[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]],
            error_kw={"linewidth": 0.7},
            color=f"C{place}",
        )
    axes.set_xticks(range(len(workloads)), list(map(str, workloads)))
    axes.set_yscale("log")
    axes.set_title(table.title, loc="left", fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
