"""Running contestants by turns on the same prompts, and keeping their figures."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
from mlx_lm.generate import generation_stream

from mlx_cache.bench.contestants import NoCache, Prompt
from mlx_cache.bench.report import Cell, Spread


@dataclass
class Runner:
    contestant: NoCache
    first_token_ms: list[float] = field(default_factory=list)
    tokens_per_s: list[float] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)
    skipped: int = 0
    peak_nbytes: int = 0
    _files: dict[Path, int] = field(default_factory=dict)

    def serve(self, prompt: Prompt, *, measured: bool = True) -> list[int]:
        contestant, reply, stamps = self.contestant, [], []
        others = mx.get_active_memory() - contestant.held_nbytes()
        mx.reset_peak_memory()
        started = time.perf_counter()
        for token in contestant.stream(prompt):
            stamps.append(time.perf_counter())
            reply.append(token)
        mx.synchronize(generation_stream)
        contestant.settle()
        self.peak_nbytes = max(self.peak_nbytes, mx.get_peak_memory() - others)
        folder = contestant.setting.folder / contestant.name
        self._files |= {path: path.stat().st_size for path in folder.rglob("*.safetensors")}
        self.replies.append(reply)
        self.skipped += contestant.skipped
        if measured:
            self.first_token_ms.append((stamps[0] - started) * 1e3)
        if len(stamps) > 1:
            self.tokens_per_s.append((len(stamps) - 1) / (stamps[-1] - stamps[0]))
        return reply

    def figures(self, oracle: "Runner") -> dict[str, Cell]:
        return {
            "cache": self.contestant.name,
            "first token ms": Spread.of(self.first_token_ms),
            "skipped": self.skipped,
            "decode tok/s": Spread.of(self.tokens_per_s) if self.tokens_per_s else None,
            "held MB": self.contestant.held_nbytes() / 1e6,
            "peak MB": self.peak_nbytes / 1e6,
            "written MB": sum(self._files.values()) / 1e6,
            "same tokens": self.replies == oracle.replies,
        }
