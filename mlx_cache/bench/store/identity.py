"""What hashing a model's weights costs, beside loading them."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlx_cache.bench.report import Cell, Progress, Spread, Table
from mlx_cache.models.identity.digests import Identity
from mlx_cache.sizes import format_size, parse_size
from mlx_cache.store.backends.mlx import MLXBackend

_SHAPE = 4096, 1024  # a matrix of 16 MiB, as in a 4-bit model of some 8 billion parameters


def time_hashing(args: argparse.Namespace, progress: Progress) -> Table:
    weight = mx.random.normal(_SHAPE)
    count = max(1, parse_size(args.weights, "--weights") // weight.nbytes)
    seconds: dict[str, list[float]] = {"load": [], "hash": []}
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        mx.save_safetensors(path, {f"w{idx}": weight for idx in range(count)})
        for repeat in range(args.repeats):
            progress(f"Loading and hashing, run {repeat + 1}")
            model = nn.Module()
            mx.clear_cache()
            model.weights = mx.load(path)
            identify = functools.partial(Identity(MLXBackend()).digest, model)
            for name, work in (("load", functools.partial(mx.eval, model)), ("hash", identify)):
                started = time.perf_counter()
                work()
                seconds[name].append(time.perf_counter() - started)
    table = Table(
        f"Identifying {format_size(count * weight.nbytes)} of weights",
        note="The file is in the page cache, which is the best case for loading.",
    )
    figures: dict[str, Cell] = {f"{name} s": Spread.of(values) for name, values in seconds.items()}
    ratios = (hashed / loaded for loaded, hashed in zip(*seconds.values(), strict=True))
    table.rows.append(figures | {"hash / load": Spread.of(ratios)})
    return table
