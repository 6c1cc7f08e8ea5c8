"""The cache engine for MLX: never prefill the same prompt twice."""

import importlib
from typing import TYPE_CHECKING, Any

from mlx_cache.dependencies import mlx_lm_version as _mlx_lm_version
from mlx_cache.errors import CacheError, InputError, UnsupportedError

if TYPE_CHECKING:
    from mlx_cache.api.cache_engine import CacheEngine
    from mlx_cache.api.chat_reply import ChatChunk, ChatReply
    from mlx_cache.api.dropin import batch_generate, generate, generate_step, stream_generate
    from mlx_cache.api.installing import install
    from mlx_cache.api.scoring import Score
    from mlx_cache.api.torch_engine import TorchEngine as TorchEngine
    from mlx_cache.layers import (
        CacheType,
        CacheTypeHandler,
        CacheTypeRegistry,
        LayerCacheConfig,
        LayerState,
        ModelCacheConfig,
        create_default_kvcache_config,
    )
    from mlx_cache.reuse.export_import import import_bundle
    from mlx_cache.reuse.report import Explanation, Hit, Reuse

__version__ = "0.4.0"

# TorchEngine is public too, but `import *` must work without torch.
__all__ = [
    "CacheEngine",
    "CacheError",
    "CacheType",
    "CacheTypeHandler",
    "CacheTypeRegistry",
    "ChatChunk",
    "ChatReply",
    "Explanation",
    "Hit",
    "InputError",
    "LayerCacheConfig",
    "LayerState",
    "ModelCacheConfig",
    "Reuse",
    "Score",
    "UnsupportedError",
    "batch_generate",
    "create_default_kvcache_config",
    "generate",
    "generate_step",
    "import_bundle",
    "install",
    "stream_generate",
]

_WITHOUT_MLX = {
    "Explanation": "reuse.report",
    "Hit": "reuse.report",
    "Reuse": "reuse.report",
    "TorchEngine": "api.torch_engine",
    "import_bundle": "reuse.export_import",
    "install": "api.installing",
}
_DROP_INS = ("generate", "generate_step", "stream_generate", "batch_generate")
_ENGINE = {
    "CacheEngine": "api.cache_engine",
    "ChatChunk": "api.chat_reply",
    "ChatReply": "api.chat_reply",
    "Score": "api.scoring",
    **dict.fromkeys(_DROP_INS, "api.dropin"),
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that a torch user never imports MLX, nor an MLX user torch,
    and a command can load OpenBLAS before MLX."""
    if name in _DROP_INS:
        from mlx_cache.api import passthrough

        if why := passthrough.why_unavailable("mlx_cache.api.dropin"):
            return globals().setdefault(name, passthrough.mlx_lm_function(name, why))
    elif name not in _WITHOUT_MLX:
        if name not in __all__:
            raise AttributeError(f"module 'mlx_cache' has no attribute {name!r}")
        _mlx_lm_version()
    module = (_WITHOUT_MLX | _ENGINE).get(name, "layers")
    globals()[name] = value = getattr(importlib.import_module(f"mlx_cache.{module}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
