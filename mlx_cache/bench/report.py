"""What a benchmark measures with, and what it hands back."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

Progress = Callable[[str], None]  # told what is being measured now
_Contestant = TypeVar("_Contestant")
_Result = TypeVar("_Result")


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

    @classmethod
    def of_ratios(cls, ours: Iterable[float], theirs: Iterable[float]) -> Self:
        """Divide the figures round by round, so that the machine's drift cancels out."""
        return cls.of(own / other for own, other in zip(ours, theirs, strict=True))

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


def milliseconds(work: Callable[..., object], *arguments: object) -> float:
    """Time a call. Freeing what it returns is not counted."""
    started = time.perf_counter()
    _kept = work(*arguments)
    return (time.perf_counter() - started) * 1e3


def in_turn(
    contestants: Sequence[_Contestant], measure: Callable[[_Contestant, int], _Result], rounds: int
) -> list[list[_Result]]:
    """Return each contestant's results, one a round. ``measure`` is also given the round's index.
    The contestants take turns at going first, so that drift meets all alike."""
    runs: list[list[_Result]] = [[] for _ in contestants]
    for round_idx in range(rounds):
        for turn in range(len(contestants)):
            which = (round_idx + turn) % len(contestants)
            runs[which].append(measure(contestants[which], round_idx))
    return runs


def distinct_tokens(prompts: Iterable[list[int]]) -> int:
    """Count the tokens to prefill if every shared prefix is prefilled once: a trie's nodes."""
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = 0
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)
