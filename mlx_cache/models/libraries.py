"""Telling mlx-vlm's models from mlx-lm's, without importing mlx-vlm."""

from typing import Any

from mlx_cache.errors import InputError


def is_vlm(model: Any) -> bool:
    return any(cls.__module__.startswith("mlx_vlm.") for cls in type(model).__mro__)


def require_text_model(model: Any) -> None:
    if is_vlm(model):
        raise InputError(
            "this model is mlx-vlm's, and this function is for mlx-lm's: "
            "use mlx_cache.vlm.generate or mlx_cache.vlm.stream_generate"
        )
