"""The time to the first token on each workload, as bars."""

from pathlib import Path

from matplotlib.figure import Figure

from mlx_cache.bench.report import Spread, Table


def draw(tables: list[Table], path: Path) -> None:
    rows = next(table.rows for table in tables if "workload" in table.rows[0])
    times = {
        (r["workload"], r["cache"]): t for r in rows if isinstance(t := r["first token ms"], Spread)
    }
    workloads, caches = (list(dict.fromkeys(key[axis] for key in times)) for axis in (0, 1))
    figure = Figure(figsize=(8, 3.6), layout="constrained", dpi=110)
    axes, width = figure.subplots(), 0.8 / len(caches)
    for place, cache in enumerate(caches):
        ran = [idx for idx, workload in enumerate(workloads) if (workload, cache) in times]
        spreads = [times[workloads[idx], cache] for idx in ran]
        axes.bar(
            [idx - 0.4 + (place + 0.5) * width for idx in ran],
            [s.median for s in spreads],
            width,
            yerr=[[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]],
            error_kw={"linewidth": 0.7},
            label=str(cache),
        )
    axes.set_xticks(range(len(workloads)), list(map(str, workloads)))
    axes.set_ylabel("first token, ms (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)
