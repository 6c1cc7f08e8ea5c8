"""Output reuse on a pretrained image model, beside plain steps and a second-order solver."""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, UNet2DModel

from mlx_cache.bench.report import Progress, Spread, Table
from mlx_cache.diffusion import CachedDenoiser, ChunkOutputCache

NAME = "google/ddpm-cifar10-32"
STEPS, CONVERGED_STEPS = 50, 200
FULL = "every step"

Sample = tuple[np.ndarray, int]  # (height, width, 3) from 0 to 1, and the network's evaluations


def load() -> tuple[Any, dict[str, Any]]:
    """Return the network and its noise schedule."""
    network = UNet2DModel.from_pretrained(NAME, low_cpu_mem_usage=False)
    return network.requires_grad_(False), DPMSolverMultistepScheduler.load_config(NAME)


def measure(
    network: Any, schedule: dict[str, Any], num_seeds: int, picture: Path | None, progress: Progress
) -> Table:
    runs, converged = [], []
    for seed in range(num_seeds):
        progress(f"{NAME}, seed {seed + 1} of {num_seeds}")
        runs.append(_compare(network, schedule, seed))
        converged.append(_sample(network, schedule, seed, CONVERGED_STEPS, order=2)[0])
    images = {method: [run[method][0] for run in runs] for method in runs[0]}
    if picture:
        _draw(images, picture)
    table = Table(
        f"Output reuse: {NAME}",
        note=f"Median (range) over {num_seeds} seeds; {STEPS} DDIM steps. Figures in dB are peak "
        "signal-to-noise ratios, so higher is closer. The converged sample is the second-order "
        f"solver's in {CONVERGED_STEPS} steps.",
    )
    for method, own in images.items():
        table.rows.append(
            {
                "method": method,
                "evaluations": Spread.of(run[method][1] for run in runs),
                "dB to converged": Spread.of(map(_psnr, own, converged)),
            }
        )
        if method != FULL:
            table.rows[-1]["dB to every step"] = Spread.of(map(_psnr, own, images[FULL]))
    return table


def _compare(network: Any, schedule: dict[str, Any], seed: int) -> dict[str, Sample]:
    def reusing(**settings: Any) -> Sample:
        cache = ChunkOutputCache(num_steps=STEPS, **settings)
        return _sample(network, schedule, seed, STEPS, cache=cache)

    predicted = reusing(extrapolate=True)
    return {
        FULL: _sample(network, schedule, seed, STEPS),
        "fewer steps": _sample(network, schedule, seed, predicted[1]),
        "reuse, extrapolated": predicted,
        "reuse, held": reusing(),
        "threshold 0.05, extrapolated": reusing(threshold=0.05, extrapolate=True),
        "second-order solver": _sample(network, schedule, seed, predicted[1], order=2),
    }


def _sample(
    network: Any,
    schedule: dict[str, Any],
    seed: int,
    steps: int,
    order: int = 1,
    cache: ChunkOutputCache | None = None,
) -> Sample:
    """Sample with DPM-Solver++, which at first order is DDIM, from one starting time."""
    solver = DPMSolverMultistepScheduler.from_config(
        schedule, solver_order=order, timestep_spacing="trailing"
    )
    solver.set_timesteps(steps)
    evaluations, size = 0, network.config.sample_size

    def predict_noise(x: mx.array, time: Any) -> mx.array:
        nonlocal evaluations
        evaluations += 1
        return mx.array(network(torch.tensor(np.array(x)), time).sample.numpy())

    denoise = CachedDenoiser(predict_noise, cache)
    x = torch.randn((1, 3, size, size), generator=torch.Generator().manual_seed(seed))
    for step, time in enumerate(solver.timesteps):
        noise = denoise(mx.array(x.numpy()), time, step=step)
        x = solver.step(torch.tensor(np.array(noise)), time, x).prev_sample
    return (x[0].permute(1, 2, 0).numpy() / 2 + 0.5).clip(0, 1), evaluations


def _psnr(image: np.ndarray, reference: np.ndarray) -> float:
    error = float(np.mean((image - reference) ** 2))
    return -10 * math.log10(error) if error else math.inf


def _draw(images: dict[str, list[np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.2), layout="constrained", dpi=100)
    grid = figure.subplots(len(images), 2)
    for (method, samples), (left, right) in zip(images.items(), grid, strict=True):
        left.imshow(strip := np.hstack(samples))
        right.imshow((10 * np.abs(strip - np.hstack(images[FULL]))).clip(0, 1))
        left.set_ylabel(method, rotation=0, ha="right", va="center", fontsize=9)
        for axes in (left, right):
            axes.set(xticks=[], yticks=[])
    grid[0][0].set_title("samples, one seed a column", fontsize=9)
    grid[0][1].set_title("10 × the difference from every step (darker is closer)", fontsize=9)
    figure.savefig(path)
