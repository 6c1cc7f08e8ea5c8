"""Prefilling several short prompts in one pass, which reads the weights once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import mlx.core as mx

from mlx_cache.layers import LayerState
from mlx_cache.layers.state import Cache
from mlx_cache.models.batching.batches import Batching, batching_verdict
from mlx_cache.models.batching.one_pass import OnePass
from mlx_cache.models.batching.padding import PaddedCaches
from mlx_cache.models.runner import MLXRunner, finish_step
from mlx_cache.reuse.passes import spaced_cuts


@dataclass
class Row:
    """One sequence's part in a shared pass, which sets ``cache`` and ``captured``."""

    inputs: mx.array  # of shape (1, count)
    cache: Cache
    cuts: Sequence[int] = ()  # where it wants a checkpoint, counted from the first input
    captured: dict[int, LayerState] = field(default_factory=dict)  # at or just before each cut


class SharedPrefill(ABC):
    max_tokens: ClassVar[int]  # of one row; a longer prefill is as fast in a pass of its own

    @abstractmethod
    def __call__(self, rows: Sequence[Row]) -> None: ...


class UnpaddedPrefill(SharedPrefill):
    """Each sequence keeps its own cache. The model has no recurrent layer, and so no cuts."""

    max_tokens = 64

    def __init__(self, runner: MLXRunner) -> None:
        self._one_pass = OnePass(runner.target.model)

    def __call__(self, rows: Sequence[Row]) -> None:
        self._one_pass.prefill([row.inputs for row in rows], [row.cache for row in rows])
        finish_step([layer for row in rows for layer in row.cache])


class PaddedPrefill(SharedPrefill):
    """The caches are copied into mlx-lm's padded ones for the pass, and out again."""

    max_tokens = 256

    def __init__(self, runner: MLXRunner) -> None:
        self._runner = runner
        runner.prepare_for_padding()

    def __call__(self, rows: Sequence[Row]) -> None:
        lengths, padded = [row.inputs.shape[1] for row in rows], PaddedCaches()
        width = max(lengths)
        padding = [width - length for length in lengths]
        padded.extend([row.cache for row in rows], spare_tokens=width)
        model, layers, states = self._runner.target.model, padded.layers, None
        if wanted := spaced_cuts(
            ((cut, n) for n, row in enumerate(rows) for cut in row.cuts), width
        ):
            model, states = self._runner.in_segments(layers, wanted)
        for layer in layers if any(padding) else ():
            layer.prepare(lengths=lengths, right_padding=padding)
        inputs = [
            mx.pad(row.inputs, [(0, 0), (0, n)]) for row, n in zip(rows, padding, strict=True)
        ]
        model(mx.concatenate(inputs), cache=layers)
        for layer in layers if any(padding) else ():
            layer.finalize()
        for idx, row in enumerate(rows):
            row.cache = padded.extract(idx)
        for (cut, idx), state in (states or {}).items():
            rows[idx].captured[cut] = state
        finish_step([layer for row in rows for layer in row.cache])


def new_shared_prefill(runner: MLXRunner, wanted: Batching | None = None) -> SharedPrefill | None:
    """Return the way that goes with that kind of batch, or None if it is not exact."""
    if wanted == Batching.SEPARATE or runner.draft or runner.ranks.size > 1:
        return None
    verdict = batching_verdict(runner)
    if wanted == Batching.PADDED and verdict.allows_padding:
        return PaddedPrefill(runner)
    return UnpaddedPrefill(runner) if verdict.prefills_together else None
