"""Chunk-autoregressive flow sampling with staggered chunks (FlowCache, arXiv 2602.10825)."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from mlx_cache import checks
from mlx_cache.decode import KVCompressor
from mlx_cache.diffusion.cached_denoiser import CachedDenoiser
from mlx_cache.diffusion.chunk_context import Attend, ChunkContext
from mlx_cache.diffusion.output_cache import OutputCache
from mlx_cache.errors import InputError

Embed = Callable[[mx.array], mx.array]


class ChunkModel(Protocol):
    def __call__(self, x: mx.array, time: float, chunk: int, attend: Attend, /) -> mx.array:
        """Return the velocity, noise minus data, of chunk number ``chunk``. Time 1 is noise, 0 is
        data.

        Self-attention is ``attend(layer, queries, keys, values)``, which adds earlier chunks' keys
        and values. All are ``(batch, heads, rows, width)``, with positions already applied.
        """


def sample_chunks(
    model: ChunkModel,
    noise: Iterable[mx.array],
    *,
    steps: int | Sequence[float],
    window: int = 1,
    cache: OutputCache | None = None,
    embed: Embed | None = None,
    compressor: KVCompressor | None = None,
    unconditional: ChunkModel | None = None,
    cfg_scale: float = 0.0,
) -> Iterator[mx.array]:
    """Denoise each chunk of ``noise``, which may be endless, and yield it when it is finished.

    ``steps`` is a number of even Euler steps, or the falling times at their edges. ``window``
    chunks are in flight at once, so chunk ``c`` starts at step ``c * steps // window``.
    ``cache`` watches ``embed(x)``. ``compressor`` holds the finished chunks' keys and values to its
    budget, by the queries of one more pass over each. With ``cfg_scale``, the velocity gains that
    many times its difference from ``unconditional``'s.
    """
    times = _times(steps)
    if checks.whole("window", window) >= len(times):
        raise InputError(f"a window of {window} chunks needs as many steps, not {len(times) - 1}")
    if not isinstance(compressor, KVCompressor | None):
        raise InputError(f"compressor must be a KVCompressor or None, not {compressor!r}")
    branches = [_Branch(model, cache, embed, compressor)]
    if checks.non_negative("cfg_scale", cfg_scale):
        if unconditional is None:
            raise InputError("cfg_scale needs the unconditional model to guide away from")
        branches.append(_Branch(unconditional, cache, embed, compressor))
    for strategy in (cache, compressor):
        if strategy is not None:
            strategy.reset()
    return _sample(branches, iter(noise), times, window, cfg_scale)


class _Branch:
    """A guidance branch. It is its own key in the cache, so no other request gets its outputs."""

    def __init__(
        self,
        model: ChunkModel,
        cache: OutputCache | None,
        embed: Embed | None,
        compressor: KVCompressor | None,
    ) -> None:
        self._model, self._cache = model, cache
        self._context = ChunkContext(compressor)
        self._denoiser = CachedDenoiser(self._run, cache, embed)

    def velocity(self, chunk: "_Chunk", time: float) -> mx.array:
        return self._denoiser(
            chunk.x, time, chunk.index, step=chunk.step, chunk=chunk.index, branch=self
        )

    def forget(self, chunk: "_Chunk") -> None:
        if self._cache is not None:
            self._cache.forget((chunk.index, self))

    def finish(self, chunk: "_Chunk", time: float) -> None:
        """Run one more pass, so that later chunks see the result and not the last step's input."""
        self._run(chunk.x, time, chunk.index)
        self._context.finish(chunk.index)

    def _run(self, x: mx.array, time: float, index: int) -> mx.array:
        velocity = self._model(x, time, index, self._context.attention(index))
        if velocity.shape != x.shape:
            raise InputError(f"the model gave {velocity.shape} for a chunk of shape {x.shape}")
        return velocity


@dataclass
class _Chunk:
    index: int
    x: mx.array
    step: int = 0


def _sample(
    branches: list[_Branch],
    noise: Iterator[mx.array],
    times: list[float],
    window: int,
    cfg_scale: float,
) -> Iterator[mx.array]:
    num_steps = len(times) - 1
    waiting = itertools.starmap(_Chunk, enumerate(noise))
    upcoming = next(waiting, None)
    active: deque[_Chunk] = deque()
    tick = 0
    try:
        while active or upcoming:
            if upcoming and tick == upcoming.index * num_steps // window:
                active.append(upcoming)
                upcoming = next(waiting, None)
            for chunk in active:
                time, next_time = times[chunk.step : chunk.step + 2]
                velocity, *unguided = (branch.velocity(chunk, time) for branch in branches)
                if unguided:
                    velocity = velocity + cfg_scale * (velocity - unguided[0])
                chunk.x = chunk.x + (next_time - time) * velocity
                chunk.step += 1
            mx.async_eval([chunk.x for chunk in active])
            tick += 1
            if active[0].step == num_steps:
                done = active.popleft()
                for branch in branches:
                    branch.forget(done)
                    if active or upcoming:
                        branch.finish(done, times[-1])
                mx.eval(done.x)
                yield done.x
    finally:  # an endless run ends only so, and the cache's ids hold the branches' keys and values
        for branch, chunk in itertools.product(branches, active):
            branch.forget(chunk)


def _times(steps: int | Sequence[float]) -> list[float]:
    if isinstance(steps, str | bytes) or not isinstance(steps, Iterable):
        count = checks.whole("steps", steps)
        return [1 - step / count for step in range(count + 1)]
    times = [float(time) for time in steps]
    if len(times) < 2 or not all(a > b for a, b in itertools.pairwise(times)):
        raise InputError(f"steps must be a count, or two or more falling times, not {times}")
    return times
