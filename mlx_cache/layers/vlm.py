"""Handlers for mlx-vlm's cache classes, which have the names and the fields of mlx-lm's."""

from typing import Any

from mlx_vlm.models import cache

from mlx_cache.layers import recurrent, rows, windows
from mlx_cache.layers.handler import LayerState
from mlx_cache.layers.registry import CacheTypeRegistry


class KVCacheHandler(rows.KVCacheHandler):
    cache_class = cache.KVCache

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        layer.state = state.arrays["keys"], state.arrays["values"]
        layer.offset = num_tokens


class QuantizedKVCacheHandler(rows.QuantizedKVCacheHandler):
    cache_class = cache.QuantizedKVCache


class RotatingKVCacheHandler(windows.RotatingKVCacheHandler):
    cache_class = cache.RotatingKVCache


class ArraysCacheHandler(recurrent.ArraysCacheHandler):
    cache_class = cache.ArraysCache


def register_handlers() -> None:
    """Add them to the registry. A handler that the user has registered stays."""
    for handler in (
        KVCacheHandler(),
        QuantizedKVCacheHandler(),
        RotatingKVCacheHandler(),
        ArraysCacheHandler(),
    ):
        CacheTypeRegistry._handlers.setdefault(handler.cache_class, handler)
