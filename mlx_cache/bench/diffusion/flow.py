"""Output reuse on the wave model, beside the full run and fewer steps for the same work."""

import math
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_cache.bench.diffusion.comparing import Figures, over_seeds
from mlx_cache.bench.diffusion.wave_model import CHANNELS, CHUNK_ROWS, NUM_CHUNKS, WaveModel, train
from mlx_cache.bench.report import Progress, Table
from mlx_cache.decode import ImportanceCompressor
from mlx_cache.diffusion import ChunkOutputCache, sample_chunks

STEPS, WINDOW, BATCH_SIZE = 48, 2, 16
KV_BUDGET = 2 * CHUNK_ROWS


def measure(num_seeds: int, num_updates: int, threshold: float, progress: Progress) -> Table:
    runs = []
    for seed in range(num_seeds):
        progress(f"flow model, seed {seed + 1} of {num_seeds}")
        runs.append(_compare(train(seed, num_updates), threshold))
    return Table(
        "Output reuse: a small flow model, trained here",
        over_seeds(runs),
        f"Median (range) over {num_seeds} seeds, each with its own model and noise; {NUM_CHUNKS} "
        f"chunks, {WINDOW} in flight, {STEPS} steps. Error is the "
        "distance from the first row's sample, relative to its norm, and its ratio is to that "
        "of fewer steps, which does the work that reuse does.",
    )


def _compare(model: WaveModel, threshold: float) -> Figures:
    noise = list(mx.random.normal((NUM_CHUNKS, BATCH_SIZE, CHUNK_ROWS, CHANNELS)))
    sample = partial(_sample, model, noise)
    moved = ChunkOutputCache(num_steps=STEPS, extrapolate=True)
    drifting = ChunkOutputCache(threshold, num_steps=STEPS, extrapolate=True)
    compressor = ImportanceCompressor(KV_BUDGET, keep_first=0, keep_recent=CHUNK_ROWS // 2)
    reusing = {
        "reuse, extrapolated": sample(STEPS, cache=moved),
        f"the same, {KV_BUDGET} KV rows": sample(STEPS, cache=moved, compressor=compressor),
        f"threshold {threshold:g}, extrapolated": sample(STEPS, cache=drifting),
    }
    num_steps = math.ceil(moved.steps_computed / NUM_CHUNKS)
    full, fewer = sample(STEPS), sample(min(num_steps, STEPS - 1))

    def error(output: mx.array) -> float:
        return float(mx.linalg.norm(output - full[0]) / mx.linalg.norm(full[0]))

    return {
        name: {"evaluations": count, "error": error(x), "error ratio": error(x) / error(fewer[0])}
        for name, (x, count) in {"every step": full, "fewer steps": fewer, **reusing}.items()
    }


def _sample(
    model: WaveModel, noise: list[mx.array], steps: int, **options: Any
) -> tuple[mx.array, int]:
    """Return the sample, and how often the model really ran."""
    evaluations = 0

    def counted(*args: Any) -> mx.array:
        nonlocal evaluations
        evaluations += 1
        return model(*args)

    chunks = sample_chunks(counted, noise, steps=steps, window=WINDOW, embed=model.embed, **options)
    return mx.stack(list(chunks)), evaluations
