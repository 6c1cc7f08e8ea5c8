"""Each exact way of decoding together, held to each sequence alone and timed on this device."""

import copy
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_cache.cli.doctor import replies
from mlx_cache.cli.doctor.finding import Finding, Result
from mlx_cache.layers.state import Cache
from mlx_cache.models.batching.batches import Batching, DecodeBatch, new_decode_batch
from mlx_cache.models.runner import MLXRunner, feed

_SEQUENCES = 4
_LONG, _SHORT = 3, 0.25  # the unequal lengths, in multiples of the test prompt's
_PREFILL_STEP = 512
_ROUNDS, _STEPS = 3, 4
_CLEAR_GAIN = 0.95  # a smaller gain over the default may be noise


@dataclass(frozen=True)
class Timing:
    lengths: tuple[int, ...]
    step_ms: dict[Batching, float]


class BatchingChecks:
    def __init__(self, runner: MLXRunner, prompt: list[int], tolerance: float) -> None:
        self._runner, self._prompt, self._tolerance = runner, prompt, tolerance
        length = len(prompt)
        self._equal = (length,) * _SEQUENCES
        self._unequal = (_LONG * length, *[int(_SHORT * length)] * (_SEQUENCES - 1))
        self._caches: dict[int, Cache] = {}
        self._tokens = {row: mx.array(prompt[-1 - row :][:1]) for row in range(_SEQUENCES)}
        self.ways = [way for way in Batching if new_decode_batch(runner, way).batching is way]

    def check(self, way: Batching) -> Finding:
        """Compare that way with each sequence alone, at lengths beyond the engine's trial."""
        batch, alone = (self._batch(each, self._unequal) for each in (way, Batching.SEPARATE))
        steps = [[each.step(self._tokens) for _ in range(_STEPS)] for each in (batch, alone)]
        gap = replies.difference(*(mx.concatenate(each).astype(mx.float32) for each in steps))
        if gap <= self._tolerance:
            return Finding(Result.PASS, difference=gap)
        return Finding(Result.FAIL, "it differs from each sequence alone", difference=gap)

    def timings(self, ways: Sequence[Batching]) -> list[Timing]:
        """Time the ways in turns, so that a device that warms up slows them alike."""
        timings = []
        for lengths in (self._equal, self._unequal):
            batches = {way: self._batch(way, lengths) for way in ways}
            rounds = [list(map(self._step_ms, batches.values())) for _ in range(1 + _ROUNDS)]
            medians = map(statistics.median, zip(*rounds[1:], strict=True))  # the first warms up
            timings.append(Timing(lengths, dict(zip(ways, medians, strict=True))))
        return timings

    def _step_ms(self, batch: DecodeBatch) -> float:
        """Time a step as generation runs it: Python prepares one while the device runs another."""
        started, running = time.perf_counter(), None
        for _ in range(_STEPS):
            logits = batch.step(self._tokens)
            mx.async_eval(logits)
            mx.eval(running)
            running = logits
        mx.eval(running)
        return (time.perf_counter() - started) * 1000 / _STEPS

    def _batch(self, way: Batching, lengths: Sequence[int]) -> DecodeBatch:
        batch = new_decode_batch(self._runner, way)
        for row, length in enumerate(lengths):
            if length not in self._caches:
                cache = self._caches[length] = self._runner.new_cache()
                tokens = np.resize(self._prompt, length)
                for start in range(0, length, _PREFILL_STEP):
                    feed(self._runner.target.model, cache, tokens[start : start + _PREFILL_STEP])
            batch.add(row, copy.deepcopy(self._caches[length]))
        return batch


def advice(timings: Sequence[Mapping[Batching, float]], default: Batching) -> str:
    """Return the value for ``serve --batching``. Equal and unequal lengths count alike."""
    costs = {way: math.prod(each[way] for each in timings) for way in timings[0]}
    best = min(costs, key=costs.__getitem__)
    is_clear = costs[best] < costs.get(default, math.inf) * _CLEAR_GAIN ** len(timings)
    return str(best) if is_clear else "auto"
