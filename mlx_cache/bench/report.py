"""What a benchmark measures with, and what it hands back."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

Progress = Callable[[str], None]  # told what is being measured now


@dataclass(frozen=True)
class Spread:
    """The median of some runs, and their extremes."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __str__(self) -> str:
        if self.low == self.high:
            return figure(self.median)
        return f"{figure(self.median)} ({figure(self.low)}–{figure(self.high)})"


Cell = str | int | float | bool | Spread | None


@dataclass
class Table:
    """Rows of cells by column name. A column's name carries its unit."""

    title: str
    rows: list[dict[str, Cell]] = field(default_factory=list)
    note: str = ""


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1e3


def in_turn(contestants: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, Spread]:
    """Take each contestant's figure ``repeats`` times, by turns, so that drift meets all alike."""
    runs: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, measure in contestants.items():
            runs[name].append(measure())
    return {name: Spread.of(values) for name, values in runs.items()}


def distinct_tokens(prompts: Iterable[list[int]]) -> int:
    """Count the tokens to prefill if every shared prefix is prefilled once: a trie's nodes."""
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = 0
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)
