"""Output reuse on the wave model, beside the full run and fewer steps for the same work."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_cache.bench.diffusion.wave_model import CHANNELS, CHUNK_ROWS, NUM_CHUNKS, WaveModel, train
from mlx_cache.bench.report import Progress, Spread, Table, in_turn, milliseconds
from mlx_cache.decode import ImportanceCompressor
from mlx_cache.diffusion import ChunkOutputCache, sample_chunks

STEPS, WINDOW, BATCH_SIZE = 48, 2, 16
KV_BUDGET = 2 * CHUNK_ROWS
FULL = "every step"


def measure(num_seeds: int, num_updates: int, threshold: float, progress: Progress) -> Table:
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(num_seeds):
        progress(f"flow model, seed {seed + 1} of {num_seeds}")
        for method, row in _compare(train(seed, num_updates), threshold).items():
            for column, value in row.items():
                figures[method][column].append(value)
    return Table(
        "Output reuse: a small flow model, trained here",
        [
            {"method": method, **{column: Spread.of(values) for column, values in row.items()}}
            for method, row in figures.items()
        ],
        f"Median (range) over {num_seeds} seeds, each with its own model and noise; {NUM_CHUNKS} "
        f"chunks, {WINDOW} in flight, {STEPS} steps. Error is the "
        "distance from the first row's sample, relative to its norm, and its ratio is to that "
        "of fewer steps, which does the work that reuse does.",
    )


def _compare(model: WaveModel, threshold: float) -> dict[str, dict[str, float]]:
    noise = list(mx.random.normal((NUM_CHUNKS, BATCH_SIZE, CHUNK_ROWS, CHANNELS)))
    sample = partial(_sample, model, noise)
    held = ChunkOutputCache(num_steps=STEPS)
    moved = ChunkOutputCache(num_steps=STEPS, extrapolate=True)
    drifting = ChunkOutputCache(threshold, num_steps=STEPS, extrapolate=True)
    compressor = ImportanceCompressor(KV_BUDGET, keep_first=0, keep_recent=CHUNK_ROWS // 2)
    for cache in (held, moved):
        sample(STEPS, cache=cache)
    fewer = math.ceil(max(held.steps_computed, moved.steps_computed) / NUM_CHUNKS)
    methods = {
        FULL: partial(sample, STEPS),
        "threshold 0": partial(sample, STEPS, cache=ChunkOutputCache(0, extrapolate=True)),
        "fewer steps": partial(sample, min(fewer, STEPS - 1)),
        "reuse, held": partial(sample, STEPS, cache=held),
        "reuse, extrapolated": partial(sample, STEPS, cache=moved),
        f"the same, {KV_BUDGET} KV rows": partial(
            sample, STEPS, cache=moved, compressor=compressor
        ),
        f"threshold {threshold:g}, extrapolated": partial(sample, STEPS, cache=drifting),
    }
    results: dict[str, tuple[mx.array, int]] = {}

    def timed(name: str) -> float:
        return milliseconds(lambda: results.update({name: methods[name]()}))

    times = in_turn({name: partial(timed, name) for name in methods}, repeats=3)
    reference, most = results[FULL]
    errors = {
        name: float(mx.linalg.norm(output - reference) / mx.linalg.norm(reference))
        for name, (output, _) in results.items()
    }
    return {
        name: {
            "evaluations": evaluations,
            "× fewer": most / evaluations,
            "error": errors[name],
            "error ratio": errors[name] / errors["fewer steps"],
            "time ms": times[name].median,
            "speedup": times[FULL].median / times[name].median,
        }
        for name, (_, evaluations) in results.items()
    }


def _sample(
    model: WaveModel, noise: list[mx.array], steps: int, **options: Any
) -> tuple[mx.array, int]:
    """The sample, and how often the model really ran."""
    evaluations = 0

    def counted(*args: Any) -> mx.array:
        nonlocal evaluations
        evaluations += 1
        return model(*args)

    chunks = sample_chunks(counted, noise, steps=steps, window=WINDOW, embed=model.embed, **options)
    return mx.stack(list(chunks)), evaluations
