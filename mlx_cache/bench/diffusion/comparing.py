"""Running the methods of a diffusion benchmark side by side."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from mlx_cache.bench.report import Cell, Progress, Spread

_Case = TypeVar("_Case")
Figures = dict[str, dict[str, float]]  # by method, then by column


class Sample(NamedTuple):
    tokens: list[int]  # that took the masks' places
    num_rows: int  # that went through a layer


def compare_samplers(
    methods: Mapping[str, Callable[[_Case], Sample]], cases: Sequence[_Case], progress: Progress
) -> tuple[list[dict[str, Cell]], list[list[int]]]:
    """Return each method's figures relative to the first's, and its tokens for all cases."""
    tokens: dict[str, list[int]] = {name: [] for name in methods}
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    num_rows, first = dict.fromkeys(methods, 0), next(iter(methods))
    for number, case in enumerate(cases, 1):
        for name, method in methods.items():  # by turns, so that drift meets all alike
            progress(f"{name}, run {number} of {len(cases)}")
            started = time.perf_counter()
            sample = method(case)
            seconds[name].append(time.perf_counter() - started)
            tokens[name] += sample.tokens
            num_rows[name] += sample.num_rows
    rows: list[dict[str, Cell]] = [
        {
            "method": name,
            "rows recomputed %": 100 * num_rows[name] / num_rows[first],
            "unchanged %": percent_equal(tokens[name], tokens[first]),
            "time s": Spread.of(seconds[name]),
            "speedup": Spread.of(a / b for a, b in zip(seconds[first], seconds[name], strict=True)),
        }
        for name in methods
    ]
    return rows, list(tokens.values())


def percent_equal(tokens: Sequence[int], others: Sequence[int]) -> float:
    return 100 * sum(a == b for a, b in zip(tokens, others, strict=True)) / len(tokens)


def over_seeds(runs: Sequence[Figures]) -> list[dict[str, Cell]]:
    """Return a row for each method, with the spread of each figure that some seed gave it."""
    columns = dict.fromkeys(column for run in runs for own in run.values() for column in own)

    def spread(method: str, column: str) -> Spread | None:
        values = [run[method][column] for run in runs if column in run[method]]
        return Spread.of(values) if values else None

    return [{"method": method, **{c: spread(method, c) for c in columns}} for method in runs[0]]
