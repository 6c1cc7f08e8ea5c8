"""Tiny random-weight instances of mlx-lm's model classes, for runs that download nothing."""

import importlib
import json
from pathlib import Path
from typing import Any

from mlx_cache.loading import start_mlx

CONFIGS: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("tiny.json").read_text())


def tiny_model(arch: str, **changes: Any) -> Any:
    """The architecture with its entry of ``CONFIGS``, and the same weights every time."""
    start_mlx()
    import mlx.core as mx

    module = importlib.import_module(f"mlx_lm.models.{arch}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(CONFIGS[arch] | changes))
    model.eval()
    mx.eval(model.parameters())
    return model
