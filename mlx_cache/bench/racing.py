"""Running contestants by turns on the same prompts, and keeping their figures."""

import time
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step, generation_stream

from mlx_cache.bench.contestants import BenchRequest, NoCache
from mlx_cache.bench.report import Cell, Spread, milliseconds


def warm_up(model: Any) -> None:
    """Generate two tokens, so that no timed run pays for compiling MLX's kernels."""
    list(generate_step(mx.array([5, 6, 7]), model, max_tokens=2))


class Runner:
    def __init__(self, contestant: NoCache) -> None:
        self.contestant = contestant
        self.first_token_ms: list[float] = []
        self.tokens_per_s: list[float] = []
        self.whole_ms: list[float] = []  # with what a cache does after the last token
        self.replies: list[list[int]] = []
        self.skipped = 0
        self._start_ms = 0.0

    def restart(self) -> None:
        """Restart the contestant, and charge the time to its next request."""
        self.contestant.stop()
        self._start_ms = milliseconds(self.contestant.start)

    def serve(self, prompt: BenchRequest, *, measured: bool = True) -> list[int]:
        contestant, reply, stamps = self.contestant, [], []
        contestant.charged_ms = 0.0
        started = time.perf_counter()
        for token in contestant.stream(prompt):
            stamps.append(time.perf_counter())
            reply.append(token)
        mx.synchronize(generation_stream)
        self.whole_ms.append((time.perf_counter() - started) * 1e3)
        contestant.settle()
        self.replies.append(reply)
        self.skipped += contestant.skipped
        charged_ms, self._start_ms = contestant.charged_ms + self._start_ms, 0.0
        if measured:
            self.first_token_ms.append((stamps[0] - started) * 1e3 + charged_ms)
        if len(stamps) > 1:
            self.tokens_per_s.append((len(stamps) - 1) / (stamps[-1] - stamps[0]))
        return reply

    def finish(self, expected: list[list[int]], at: Sequence[int] | None = None) -> dict[str, Cell]:
        """Stop the contestant, and return its row. ``expected`` are the right replies to all
        requests, or to those ``at``."""
        self.contestant.stop()
        replies = self.replies if at is None else [self.replies[idx] for idx in at]
        return {
            "cache": self.contestant.name,
            "first token ms": Spread.of(self.first_token_ms),
            "skipped": self.skipped,
            "same tokens": replies == expected,
        }
