"""What hashing a model's weights costs, beside loading them."""

import argparse
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlx_cache.bench.report import Progress, Spread, Table, milliseconds
from mlx_cache.models.identity.digests import Identity
from mlx_cache.sizes import format_size, parse_size
from mlx_cache.store.backends.mlx import MLXBackend

_SHAPE = 4096, 1024  # a matrix of 16 MiB, as in a 4-bit model of some 8 billion parameters


def time_hashing(args: argparse.Namespace, progress: Progress) -> Table:
    weight = mx.random.normal(_SHAPE)
    count = max(1, parse_size(args.weights, "--weights") // weight.nbytes)
    load_s, hash_s = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        mx.save_safetensors(path, {f"w{idx}": weight for idx in range(count)})
        for repeat in range(args.repeats):
            progress(f"Loading and hashing, run {repeat + 1}")
            model = nn.Module()
            mx.clear_cache()
            model.weights = mx.load(path)
            load_s.append(milliseconds(mx.eval, model) / 1e3)
            hash_s.append(milliseconds(Identity(MLXBackend()).digest, model) / 1e3)
    return Table(
        f"Identifying {format_size(count * weight.nbytes)} of weights",
        [{"load s": Spread.of(load_s), "hash s": Spread.of(hash_s)}],
        "The file is in the page cache, which is the best case for loading.",
    )
