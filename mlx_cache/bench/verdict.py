"""The default benchmark's tables, in three sentences."""

from typing import Any

from mlx_cache.bench.report import Cell, Table, figure

_TIE = 1.15  # a smaller ratio is within a machine's noise
_PEERS = ("LRUPromptCache", "mlx-vlm APC")


def verdict(tables: list[Table]) -> str:
    if not all(row.get("same tokens", True) for row in _own_rows(tables)):
        return "mlx-cache gave other tokens than plain mlx-lm, so its times count for nothing."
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
    by = f", by up to {figure(1 / ratios[wins[0]])}× ({wins[0]})" if wins else ""
    return (
        f"A repeated prompt has its first token {figure(repeated[1]['× sooner'])}× sooner from "
        f"memory and {figure(repeated[2]['× sooner'])}× from disk, and a short miss takes "
        f"{figure(misses[0]['ratio'].median)}× plain mlx-lm's time. Against the fastest peer that "
        f"ran and was right, mlx-cache wins {len(wins)} of {len(ratios)} workloads{by}, ties "
        f"{len(ratios) - len(wins) - len(losses)} to within {_TIE - 1:.0%}, and loses "
        f"{' and '.join(reversed(losses)) or 'none'}. Its lead on restart and interleaved comes "
        "from the disk, which LRUPromptCache does not use; APC does, but runs here on plain "
        "attention only."
    )


def _own_rows(tables: list[Table]) -> list[dict[str, Cell]]:
    rows = (row for table in tables for row in table.rows)
    return [row for row in rows if row.get("cache", "mlx-cache") == "mlx-cache"]


def _ratios_to_best_peer(table: Table) -> dict[str, float]:
    """Of first tokens, for each workload on which a peer gave the right tokens."""
    times: dict[str, dict[str, float]] = {}
    for row in map(dict[str, Any], table.rows):
        if "workload" in row and row["same tokens"]:
            times.setdefault(row["workload"], {})[row["cache"]] = row["first token ms"].median
    return {
        workload: own["mlx-cache"] / min(peers)
        for workload, own in times.items()
        if (peers := [own[peer] for peer in _PEERS if peer in own])
    }
