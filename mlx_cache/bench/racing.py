"""Running contestants by turns on the same prompts, and keeping their figures."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step, generation_stream

from mlx_cache.bench.contestants import BenchRequest, NoCache
from mlx_cache.bench.report import Cell, Spread, milliseconds
from mlx_cache.models.compat import counting_passes


def warm_up(model: Any) -> None:
    """Generate two tokens, so that no timed run pays for compiling MLX's kernels."""
    list(generate_step(mx.array([5, 6, 7]), model, max_tokens=2))


class Runner:
    passes: int
    peak_nbytes: int

    def __init__(self, contestant: NoCache) -> None:
        self.contestant = contestant
        self._files: dict[Path, int] = {}
        self._start_ms = 0.0
        self._reset()

    @property
    def skipped(self) -> int:
        return sum(self.skips)

    def count_from_here(self) -> None:
        """Leave all that has been served out of the figures."""
        self.contestant.flush()
        self._note_files()
        self._reset()

    def restart(self) -> None:
        """Restart the contestant, and charge the time to its next request."""
        self.contestant.stop()
        self._start_ms = milliseconds(self.contestant.start)

    def serve(self, prompt: BenchRequest, *, measured: bool = True) -> list[int]:
        contestant, reply, stamps = self.contestant, [], []
        others = mx.get_active_memory() - contestant.device_nbytes()
        contestant.charged_ms = 0.0
        mx.reset_peak_memory()
        with counting_passes(contestant.setting.model) as passes:
            started = time.perf_counter()
            for token in contestant.stream(prompt):
                stamps.append(time.perf_counter())
                reply.append(token)
        mx.synchronize(generation_stream)
        contestant.settle()
        self.peak_nbytes = max(self.peak_nbytes, mx.get_peak_memory() - others)
        self._note_files()
        self.replies.append(reply)
        self.skips.append(contestant.skipped)
        self.passes += len(passes) - len(reply) + bool(contestant.charged_ms)
        charged_ms, self._start_ms = contestant.charged_ms + self._start_ms, 0.0
        if measured:
            self.first_token_ms.append((stamps[0] - started) * 1e3 + charged_ms)
        if len(stamps) > 1:
            self.tokens_per_s.append((len(stamps) - 1) / (stamps[-1] - stamps[0]))
        return reply

    def bytes_figures(self) -> dict[str, Cell]:
        """Stop the contestant, which finishes its writes, and return what it held and wrote."""
        held = self.contestant.held_nbytes() - self._held_before
        self.contestant.stop()
        self._note_files()
        written = sum(self._files.values()) - self._written_before
        return {"held MB": held / 1e6, "written MB": written / 1e6}

    def figures(
        self, expected: list[list[int]], at: Sequence[int] | None = None
    ) -> dict[str, Cell]:
        """Return a table's row. ``expected`` are the right replies to all requests, or ``at``."""
        replies = self.replies if at is None else [self.replies[idx] for idx in at]
        return {
            "cache": self.contestant.name,
            "first token ms": Spread.of(self.first_token_ms),
            "skipped": self.skipped,
            "passes": self.passes,
            "decode tok/s": Spread.of(self.tokens_per_s) if self.tokens_per_s else None,
            "peak MB": self.peak_nbytes / 1e6,
            **self.bytes_figures(),
            "same tokens": replies == expected,
        }

    def _reset(self) -> None:
        self.first_token_ms: list[float] = []
        self.tokens_per_s: list[float] = []
        self.replies: list[list[int]] = []
        self.skips: list[int] = []
        self.passes = self.peak_nbytes = 0
        self._held_before = self.contestant.held_nbytes()
        self._written_before = sum(self._files.values())

    def _note_files(self) -> None:
        folder = self.contestant.setting.folder / self.contestant.name
        self._files |= {path: path.stat().st_size for path in folder.rglob("*.safetensors")}
