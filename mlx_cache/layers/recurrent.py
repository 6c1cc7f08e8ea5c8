"""The handler for state-space, convolution and linear-attention layers."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState


class ArraysCacheHandler(CacheTypeHandler):
    cache_class = ArraysCache
    cache_type = CacheType.ARRAYS_CACHE

    def capture(self, layer: Any) -> LayerState:
        state = LayerState({})
        for slot, value in enumerate(layer.cache):
            if value is not None:
                (state.arrays if isinstance(value, mx.array) else state.meta)[str(slot)] = value
        return state

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        for slot, value in (state.arrays | state.meta).items():
            layer[int(slot)] = value

    def settings(self, layer: Any) -> dict[str, Any]:
        return {"size": len(layer.cache)}
