"""The only code that knows mlx-lm's cache classes."""

from mlx_cache.dependencies import mlx_lm_version

mlx_lm_version()  # before any import that another version would break less clearly

from mlx_cache.layers.config import (  # noqa: E402
    LayerCacheConfig,
    ModelCacheConfig,
    create_default_kvcache_config,
)
from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState  # noqa: E402
from mlx_cache.layers.registry import CacheTypeRegistry  # noqa: E402

__all__ = [
    "CacheType",
    "CacheTypeHandler",
    "CacheTypeRegistry",
    "LayerCacheConfig",
    "LayerState",
    "ModelCacheConfig",
    "create_default_kvcache_config",
]
