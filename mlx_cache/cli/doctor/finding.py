"""The outcome of one check."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from mlx_cache.errors import first_line


class Result(StrEnum):
    PASS = "pass"
    FAIL = "FAIL"
    SLOW = "slow"  # the answers are right, but a fast path is not to be had
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    result: Result
    note: str = ""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    difference: float | None = None  # the largest, of any log-probability from a cold run's
    speedup: float | None = None  # of the first token

    @classmethod
    def of(cls, holds: object, otherwise: Result = Result.FAIL) -> "Finding":
        return cls(Result.PASS if holds else otherwise)


def attempt(check: Callable[[], Finding]) -> Finding:
    """Run a check. One that raises has failed, and the others still run."""
    try:
        return check()
    except Exception as error:
        return Finding(Result.FAIL, f"{type(error).__name__}: {first_line(error)}")
