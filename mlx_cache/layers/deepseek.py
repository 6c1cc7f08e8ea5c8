"""The handler for DeepSeek V4.1's own cache class: a window beside compressed groups."""

from typing import Any

from mlx_lm.models.deepseek_v41 import LayerCache

from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState

_FIELDS = ("window", "compress_kv", "index_k", "pending_kv", "pending_gate")


class LayerCacheHandler(CacheTypeHandler):
    cache_class = LayerCache
    cache_type = CacheType.LAYER_CACHE

    def capture(self, layer: Any) -> LayerState:
        return LayerState({name: a for name in _FIELDS if (a := getattr(layer, name)) is not None})

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        for name in _FIELDS:
            setattr(layer, name, state.arrays.get(name))
        layer.offset = num_tokens

    def settings(self, layer: Any) -> dict[str, Any]:
        return {"window_size": layer.window_size}

    def window_size(self, layer: Any) -> int:
        return int(layer.window_size)


HANDLER = LayerCacheHandler()
