"""Writes what a release stores, for ``test_stored.py``. Run it in a checkout of that release:

PYTHONPATH=. python PATH/TO/fixtures.py PATH/TO/stored-VERSION
"""

import sys
from pathlib import Path

from mlx_cache import CacheEngine
from tests.support import shared, tokens

# Blocks alone, blocks with checkpoints, and blocks with window blocks.
MODELS = ["llama", "lfm2", "gemma3_text"]
PROMPT = tokens(11)
SALT = "fixture"


def engine_for(name, **options):
    """A ``model_id`` keeps the keys the same under any version of mlx-lm."""
    return CacheEngine(shared(name), block_size=8, model_id=name, **options)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for name in MODELS:
        with engine_for(name, cache_dir=target / "cache") as engine:
            engine.prefill(PROMPT, pin=True, salt=SALT)
    engine_for("lfm2").export_bundle(target / "lfm2.bundle", PROMPT, salt=SALT)
