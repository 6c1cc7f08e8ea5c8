"""The cache engine for MLX: never prefill the same prompt twice."""

import importlib
from typing import TYPE_CHECKING, Any

from mlx_cache.errors import CacheError, InputError, UnsupportedError
from mlx_cache.loading.packages import mlx_lm_version as _mlx_lm_version

if TYPE_CHECKING:
    from mlx_cache.engine.export_import import import_bundle
    from mlx_cache.engine.reuse import Explanation, Hit, Reuse
    from mlx_cache.frontends.cache_engine import CacheEngine
    from mlx_cache.frontends.dropin import batch_generate, generate, generate_step, stream_generate
    from mlx_cache.frontends.installing import install
    from mlx_cache.frontends.scoring import Score
    from mlx_cache.frontends.torch_engine import TorchEngine as TorchEngine
    from mlx_cache.layers import (
        CacheType,
        CacheTypeHandler,
        CacheTypeRegistry,
        LayerCacheConfig,
        LayerState,
        ModelCacheConfig,
        create_default_kvcache_config,
    )

__version__ = "0.3.0"

# TorchEngine is public too, but `import *` must work without torch.
__all__ = [
    "CacheEngine",
    "CacheError",
    "CacheType",
    "CacheTypeHandler",
    "CacheTypeRegistry",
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
    "Explanation": "engine.reuse",
    "Hit": "engine.reuse",
    "Reuse": "engine.reuse",
    "TorchEngine": "frontends.torch_engine",
    "import_bundle": "engine.export_import",
    "install": "frontends.installing",
}
_DROP_INS = ("generate", "generate_step", "stream_generate", "batch_generate")
_ENGINE = {
    "CacheEngine": "frontends.cache_engine",
    "Score": "frontends.scoring",
    **dict.fromkeys(_DROP_INS, "frontends.dropin"),
}


def __getattr__(name: str) -> Any:
    """Names load on first use: a torch user never imports MLX, nor an MLX user torch, and a
    command can load OpenBLAS before MLX."""
    if name in _DROP_INS:
        from mlx_cache.frontends import passthrough

        if why := passthrough.why_unavailable("mlx_cache.frontends.dropin"):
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
