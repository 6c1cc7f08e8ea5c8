"""The default benchmark's tables, in three sentences."""

from typing import Any

from mlx_cache.bench.report import Table, figure

_TIE = 1.15  # a smaller ratio is within a machine's noise
_PEERS = ("LRUPromptCache", "mlx-vlm APC")


def verdict(tables: list[Table]) -> str:
    repeated, misses = ([dict[str, Any](row) for row in table.rows] for table in tables[:2])
    ratios = {
        f"{workload} on {table.title.removeprefix('Workloads on ')}": ratio
        for table in tables
        for workload, ratio in _ratios_to_best_peer(table).items()
    }
    ranked = sorted(ratios, key=ratios.__getitem__)
    wins = [name for name in ranked if ratios[name] < 1 / _TIE]
    losses = [
        f"{name} ({figure(ratios[name])}× the time)" for name in ranked if ratios[name] > _TIE
    ]
    margins = [figure(1 / ratios[name]) for name in wins]
    by = f", by {margins[-1]}× to {margins[0]}× ({wins[0]})," if wins else ""
    return (
        f"A repeated prompt has its first token {figure(repeated[1]['× sooner'])}× sooner from "
        f"memory and {figure(repeated[2]['× sooner'])}× from disk, and a miss takes "
        f"{figure(misses[0]['ratio'].median)}× plain mlx-lm's time. Against the fastest other "
        f"prefix cache, mlx-cache wins {len(wins)} of {len(ratios)} workloads{by} and ties "
        f"{len(ratios) - len(wins) - len(losses)} to within {_TIE - 1:.0%}. "
        f"It loses {', '.join(reversed(losses)) or 'none'}."
    )


def _ratios_to_best_peer(table: Table) -> dict[str, float]:
    """Of first tokens, by workload. A peer that gave wrong tokens counts as no cache."""
    times: dict[str, dict[str, float]] = {}
    for row in map(dict[str, Any], table.rows):
        if "workload" in row and (row["same tokens"] or row["cache"] == "mlx-cache"):
            times.setdefault(row["workload"], {})[row["cache"]] = row["first token ms"].median
    return {
        workload: own["mlx-cache"] / min(own.get(peer, own["no cache"]) for peer in _PEERS)
        for workload, own in times.items()
    }
