"""Writes what a release stores, for ``test_stored.py``. Run it in a checkout of that release:

PYTHONPATH=. python PATH/TO/fixtures.py PATH/TO/stored-VERSION
"""

import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlx_cache import CacheEngine
from tests.support import build, shared, tokens

# Blocks alone, blocks with checkpoints, and blocks with window blocks.
MODELS = ["llama", "lfm2", "gemma3_text"]
PROMPT, LONG_PROMPT = tokens(11), tokens(50)
SALT = "fixture"


def engine_for(name, **options):
    """A ``model_id`` keeps the keys the same under any version of mlx-lm."""
    return CacheEngine(shared(name), block_size=8, model_id=name, **options)


def large(name):
    """A model whose MLPs have weights of over 4 MiB, with the same bits on every device."""
    wide = {"intermediate_size": 20480, "block_ff_dim": 20480, "block_auto_adjust_ff_dim": False}
    model, draw = build(name, **wide), np.random.RandomState(0)

    def drawn(weight):
        values = draw.randint(-256, 257, weight.shape) / 128
        return mx.array(1 + values / 16 if weight.ndim < 2 else values / weight.shape[-1] ** 0.5)

    model.update(tree_map(drawn, model.parameters()))
    return model


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for name in MODELS:
        with engine_for(name, cache_dir=target / "cache") as engine:
            engine.prefill(PROMPT, pin=True, salt=SALT)
        with CacheEngine(large(name), cache_dir=target / "by-content", block_size=32) as engine:
            engine.prefill(LONG_PROMPT, pin=True)
    engine_for("lfm2").export_bundle(target / "lfm2.bundle", PROMPT, salt=SALT)
