"""The handler for a layer that has several caches."""

from collections.abc import Sequence
from typing import Any

from mlx_lm.models.cache import CacheList

from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState


class CacheListHandler(CacheTypeHandler):
    """Handles a ``CacheList``, whose members are each sliced or checkpointed on their own."""

    cache_class = CacheList
    cache_type = CacheType.CACHE_LIST

    def members(self, layer: Any) -> Sequence[Any]:
        return tuple(layer.caches)

    def capture(self, layer: Any) -> LayerState:
        return LayerState({})

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        return
