"""How many rows a fixed-shape step has, and which of them a token takes. Integers only."""

from dataclasses import dataclass
from typing import Any, Protocol

from mlx_cache import checks
from mlx_cache.errors import InputError


class CapacityPolicy(Protocol):
    def capacity(self, num_tokens: int, /) -> int:
        """Return at least that many rows to allocate. Each new answer costs a trace."""


@dataclass(frozen=True)
class GrowingCapacity:
    """Capacities spaced evenly between powers of two, and at least ``minimum`` apart.

    Attention reads spare rows too, so plain doubling (``steps_per_doubling=1``) can double its
    cost. Eight steps waste an eighth at most.
    """

    minimum: int = 64
    steps_per_doubling: int = 8

    def __post_init__(self) -> None:
        checks.whole("minimum", self.minimum)
        checks.whole("steps_per_doubling", self.steps_per_doubling)

    def capacity(self, num_tokens: int) -> int:
        num_tokens = max(num_tokens, 1)
        power_below = (1 << (num_tokens - 1).bit_length()) // 2
        spacing = max(self.minimum, power_below // self.steps_per_doubling)
        return -(-num_tokens // spacing) * spacing


@dataclass(frozen=True)
class Ring:
    """A layer of ``window`` rows. Once full, it overwrites its oldest after the first ``keep``."""

    window: int
    keep: int = 0

    def __post_init__(self) -> None:
        checks.whole("the window", self.window)
        if self.window <= self.keep:
            raise InputError(
                f"a window of {self.window} tokens is too small: it must exceed the first "
                f"{self.keep}, which always stay"
            )

    def slot(self, position: Any) -> Any:
        """Return the row of the token at ``position``. It has no branch, so a traced array will
        do."""
        lap = self.window - self.keep
        return position - (position >= self.window) * ((position - self.keep) // lap * lap)
