"""Describing a model that the caller has loaded, as a served one is described."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_lm.processors import load_processor
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_cache.errors import InputError
from mlx_cache.models.libraries import is_vlm
from mlx_cache.models.loading.served import Loaded, ModelKey, described
from mlx_cache.models.options import Options
from mlx_cache.models.runner import MLXRunner
from mlx_cache.models.tracked import TrackedModel


def described_as_given(tracked: TrackedModel, model: Any) -> Loaded:
    """Look at the model as it is now, and return what the engine needs to run its chats."""
    if tracked.tokenizer is None:
        raise InputError("a chat needs a tokenizer: give the engine one")
    folder = Path(getattr(tracked.tokenizer, "name_or_path", ""))  # a model does not know its own
    key, config = ModelKey(tracked.name, folder), _config_of(model)
    if not is_vlm(model):
        tokenizer = tracked.tokenizer
        if not isinstance(tokenizer, TokenizerWrapper):
            tokenizer = TokenizerWrapper(tokenizer)
        runner = MLXRunner(tracked, Options(), tokenizer)
        return Loaded(described(key, runner, config, load_processor(model, config)), runner)
    from mlx_cache.models.vision.loading import as_given

    seeing, vision_processor = as_given(tracked)
    info = replace(described(key, seeing, config, None), vision_processor=vision_processor)
    return Loaded(info, seeing, seeing)


def _config_of(model: Any) -> dict[str, Any]:
    """Return the fields of the model's config, which mlx-lm and mlx-vlm keep as objects."""
    config = _fields(getattr(model, "args", None) or getattr(model, "config", None))
    return config | {"text_config": _fields(config.get("text_config"))}


def _fields(config: Any) -> dict[str, Any]:
    return config if isinstance(config, dict) else getattr(config, "__dict__", {})
