"""Running every check, and describing what they ran on."""

import functools
import math
import platform
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_cache import __version__
from mlx_cache.cli.doctor import device
from mlx_cache.cli.doctor.decode_ways import BatchingChecks, Timing, advice
from mlx_cache.cli.doctor.finding import Finding, Result, attempt
from mlx_cache.cli.doctor.long_context import check_memory
from mlx_cache.cli.doctor.reuse import ReuseChecks
from mlx_cache.engine.drafts.trial import draft_verdict
from mlx_cache.errors import UnsupportedError, first_line
from mlx_cache.models.batching.batches import Batching, batching_verdict
from mlx_cache.models.runner import MLXRunner


@dataclass(frozen=True)
class Report:
    setting: dict[str, str]
    findings: dict[str, Finding]
    noise: float  # how far stock mlx-lm is from itself when the prefill is split elsewhere
    tolerance: float
    timings: list[Timing]  # of a decode step, in each way that is exact
    advice: str  # the value for ``serve --batching``

    @property
    def failures(self) -> list[str]:
        return [name for name, found in self.findings.items() if found.result is Result.FAIL]


def examine(model: Any, tokenizer: Any, num_tokens: int | None = None) -> Report:
    findings = {name: attempt(check) for name, check in device.CHECKS.items()}
    with tempfile.TemporaryDirectory(prefix="mlx-cache-doctor-") as folder:
        try:
            checks = ReuseChecks(model, tokenizer, folder, num_tokens)
        except (RuntimeError, ValueError) as error:  # its only passes so far are stock mlx-lm's
            raise UnsupportedError(
                f"mlx-lm cannot run this model here: {first_line(error)}"
            ) from error
        with checks.engine:
            if math.isnan(checks.noise):
                raise UnsupportedError(
                    "this model gives NaN without the cache too: try another --dtype"
                )
            if refusal := checks.runner.refusal(1):
                findings["the model can be cached"] = Finding(Result.FAIL, refusal)
            else:
                findings |= {name: attempt(check) for name, check in checks.all().items()}
    runner = checks.runner
    batching, sound = BatchingChecks(runner, checks.prompt, checks.tolerance), []
    for way in batching.ways:
        if way is not Batching.SEPARATE:  # which the others are held to
            findings[f"{way} decoding"] = attempt(functools.partial(batching.check, way))
        has_passed = way is Batching.SEPARATE or findings[f"{way} decoding"].result is Result.PASS
        if all(runner.ranks.gather(has_passed)):
            sound.append(way)
    findings["a step's memory"] = attempt(functools.partial(check_memory, runner, checks.prompt))
    draft_verdict(runner).measure(runner)
    timings = batching.timings(sound)
    best = advice([each.step_ms for each in timings], batching_verdict(runner).batching)
    return Report(_setting(runner), findings, checks.noise, checks.tolerance, timings, best)


def _setting(runner: MLXRunner) -> dict[str, str]:
    """Describe the machine and the model, with no path, since people paste this in public."""
    model, layout = runner.target.model, runner.target.layout
    versions = [f"{name} {metadata.version(name)}" for name in ("mlx-lm", "mlx", "numpy")]
    weights: Any = tree_flatten(model.parameters())
    kinds = {str(array.dtype).rpartition(".")[2] for _, array in weights} - {"uint32"}
    kinds |= {f"{part.bits}-bit" for part in model.modules() if hasattr(part, "bits")}
    layers = Counter(map(str, layout.config.layer_configs))
    setting = {
        "versions": ", ".join([f"mlx-cache {__version__}", *versions]),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "device": f"{mx.default_device().type.name}, {mx.device_info().get('device_name')}",
        "model": f"{runner.name} ({layout.config.model_name}; {', '.join(sorted(kinds))})",
        "layout": ", ".join(f"{count} × {layer}" for layer, count in layers.items()),
        "batching": batching_verdict(runner).describe(),
        "drafts": draft_verdict(runner).describe(),
    }
    if layout.needs_checkpoint and not layout.window:
        alone, batched = (
            "captured inside a pass" if is_inside else "each cuts the prefill"
            for is_inside in (layout.segmented, runner.captures_inside)
        )
        pads = batching_verdict(runner).allows_padding
        setting["checkpoints"] = f"{alone}; in a padded batch, {batched}" if pads else alone
    return setting
