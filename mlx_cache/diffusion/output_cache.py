"""Deciding when a denoiser's output can be predicted from its earlier ones."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.decode.strategy import CacheStrategy
from mlx_cache.errors import InputError


class OutputCache(CacheStrategy):
    """Decides for each ``chunk_id`` alone. A guidance branch has an id of its own.

    The residual is the model's output, such as a velocity, before the step size scales it.
    """

    @abstractmethod
    def should_reuse(self, chunk_id: Hashable, step: int, features: mx.array) -> bool:
        """Call once a step, with the embedded input. If false, compute and ``update_residual``."""

    @abstractmethod
    def update_residual(self, chunk_id: Hashable, residual: mx.array) -> None:
        """Keep a freshly computed output."""

    @abstractmethod
    def get_residual(self, chunk_id: Hashable) -> mx.array | None:
        """Return the output to reuse at the step last asked about, or None if none was kept."""

    @abstractmethod
    def forget(self, chunk_id: Hashable) -> None:
        """Free a finished chunk's state."""


@dataclass
class _Chunk:
    features: mx.array | None = None
    residual: mx.array | None = None
    residual_step: int = -1
    slope: mx.array | None = None  # the residual's change a step, between the last two computed
    is_steady: bool = False  # the last two slopes point the same way, to within a right angle
    drift: float = 0.0  # the features' relative change, summed since the residual was computed
    last_step: int = -1
    num_steps_seen: int = 0


class ChunkOutputCache(OutputCache):
    """Predicts a chunk's output at some steps, in place of computing it. Lossy.

    With ``extrapolate``, the prediction lies on the line through the last two computed outputs
    (TaylorSeer, at first order). Without, it is the last output, which amounts to a longer step.

    By default every other step is predicted, as long as the output keeps its direction. A fixed
    spacing keeps the chunks in flight in step.
    With a ``threshold``, steps are predicted until the input has drifted by that much (FlowCache,
    arXiv 2602.10825; after TeaCache), and 0 is exact.

    A chunk's first ``warmup`` steps are always computed, and given ``num_steps`` so is its last.
    Step 0 starts a chunk afresh.
    """

    def __init__(
        self,
        threshold: float | None = None,
        warmup: int = 5,
        num_steps: int | None = None,
        *,
        extrapolate: bool = False,
    ) -> None:
        self.threshold = None if threshold is None else checks.non_negative("threshold", threshold)
        self.warmup = checks.whole("warmup", warmup, minimum=0)
        self.num_steps = None if num_steps is None else checks.whole("num_steps", num_steps)
        self.extrapolate = extrapolate
        self.reset()

    def reset(self) -> None:
        self._chunks: dict[Hashable, _Chunk] = {}
        self.steps_computed = 0
        self.steps_total = 0

    def should_reuse(self, chunk_id: Hashable, step: int, features: mx.array) -> bool:
        if not self.enabled:
            return False
        if checks.whole("step", step, minimum=0) == 0:
            self.forget(chunk_id)
        chunk = self._chunks.setdefault(chunk_id, _Chunk())
        previous, was_computed = chunk.features, chunk.residual_step == chunk.last_step
        if step <= chunk.last_step:  # reusing here could hand one branch the other's output
            raise InputError(
                f"chunk {chunk_id!r} got step {step} after step {chunk.last_step}: give each "
                "guidance branch an id of its own, and start a new run at step 0 or with reset()"
            )
        if previous is not None and previous.shape != features.shape:
            raise InputError(
                f"the features of chunk {chunk_id!r} changed shape mid-run, "
                f"from {previous.shape} to {features.shape} at step {step}"
            )
        chunk.features = features.astype(mx.float32)  # a new handle, safe from the caller's `+=`
        chunk.last_step = step
        chunk.num_steps_seen += 1

        if previous is None or not self._may_reuse(chunk):
            reuse = False
        elif self.threshold is None:
            reuse = chunk.is_steady and was_computed
        else:
            change = mx.abs(chunk.features - previous).mean() / (mx.abs(previous).mean() + 1e-8)
            chunk.drift += float(change)
            reuse = chunk.drift < self.threshold
        if not reuse:
            chunk.drift = 0.0
            self.steps_computed += 1
        self.steps_total += 1
        return reuse

    def update_residual(self, chunk_id: Hashable, residual: mx.array) -> None:
        if not self.enabled:
            return
        chunk = self._chunks.setdefault(chunk_id, _Chunk())
        previous, gap = chunk.residual, chunk.last_step - chunk.residual_step
        if previous is not None and previous.shape != residual.shape:
            raise InputError(
                f"the output of chunk {chunk_id!r} changed shape mid-run, "
                f"from {previous.shape} to {residual.shape}"
            )
        if (self.extrapolate or self.threshold is None) and previous is not None and gap:
            slope = (residual - previous) / gap
            if self.threshold is None and chunk.slope is not None:
                chunk.is_steady = bool((slope.astype(mx.float32) * chunk.slope).sum() >= 0)
            chunk.slope = slope
        chunk.residual, chunk.residual_step = mx.array(residual), chunk.last_step

    def get_residual(self, chunk_id: Hashable) -> mx.array | None:
        chunk = self._chunks.get(chunk_id)
        if chunk is None or chunk.residual is None:
            return None
        if chunk.slope is None or not self.extrapolate:
            return mx.array(chunk.residual)
        return chunk.residual + (chunk.last_step - chunk.residual_step) * chunk.slope

    def forget(self, chunk_id: Hashable) -> None:
        self._chunks.pop(chunk_id, None)

    def _may_reuse(self, chunk: _Chunk) -> bool:
        is_last = self.num_steps is not None and chunk.last_step >= self.num_steps - 1
        return chunk.residual is not None and chunk.num_steps_seen > self.warmup and not is_last
