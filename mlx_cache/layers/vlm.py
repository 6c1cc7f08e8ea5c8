"""Handlers for mlx-vlm's cache classes, which have the names and the fields of mlx-lm's."""

from typing import Any

from mlx_vlm.models import cache

from mlx_cache.layers import recurrent, rows, windows
from mlx_cache.layers.handler import LayerState
from mlx_cache.layers.registry import CacheTypeRegistry


class VLMKVCacheHandler(rows.KVCacheHandler):
    cache_class = cache.KVCache

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        layer.state = state.arrays["keys"], state.arrays["values"]
        layer.offset = num_tokens


class VLMQuantizedKVCacheHandler(rows.QuantizedKVCacheHandler):
    cache_class = cache.QuantizedKVCache


class VLMRotatingKVCacheHandler(windows.RotatingKVCacheHandler):
    cache_class = cache.RotatingKVCache

    def next_slot(self, layer: Any) -> int:
        return int(layer.meta_state[-1])

    def set_next_slot(self, layer: Any, slot: int) -> None:
        layer.meta_state = (*layer.meta_state[:-1], slot)


class VLMArraysCacheHandler(recurrent.ArraysCacheHandler):
    cache_class = cache.ArraysCache


def register_handlers() -> None:
    """Add them to the registry. A handler that the user has registered stays."""
    for handler in (
        VLMKVCacheHandler(),
        VLMQuantizedKVCacheHandler(),
        VLMRotatingKVCacheHandler(),
        VLMArraysCacheHandler(),
    ):
        CacheTypeRegistry._handlers.setdefault(handler.cache_class, handler)
