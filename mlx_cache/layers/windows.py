"""Handlers for the attention caches that forget old tokens."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ChunkedKVCache, RotatingKVCache

from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState
from mlx_cache.mlx_lm_compat import next_slot, set_next_slot


class RotatingKVCacheHandler(CacheTypeHandler):
    cache_class = RotatingKVCache
    cache_type = CacheType.ROTATING_KVCACHE

    def capture(self, layer: Any) -> LayerState:
        if layer.keys is None:
            return LayerState({})
        # A prefill leaves a whole chunk beyond the window, which no later token can see.
        excess = layer.keys.shape[2] - layer.max_size

        def window(rows: mx.array) -> mx.array:
            if excess <= 0:
                return rows[..., : layer.offset, :]
            kept, recent = rows[..., : layer.keep, :], rows[..., layer.keep + excess :, :]
            return mx.concatenate([kept, recent], axis=2) if layer.keep else recent

        return LayerState(
            {"keys": window(layer.keys), "values": window(layer.values)},
            {"next_slot": min(next_slot(layer), layer.max_size)},
        )

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        layer.keys, layer.values = state.arrays["keys"], state.arrays["values"]
        layer.offset = num_tokens
        set_next_slot(layer, state.meta["next_slot"])

    def settings(self, layer: Any) -> dict[str, Any]:
        return {"max_size": layer.max_size, "keep": layer.keep}

    def window_size(self, layer: Any) -> int:
        return int(layer.max_size)

    def split_limit(self, layer: Any, mask_window: int | None) -> int | None:
        # Inside a chunk the mask decides what a token sees; across chunks, what the ring still
        # holds. They differ when the ring keeps its first tokens, or the mask is the wider.
        if layer.keep or (mask_window or 0) > layer.max_size:
            return int(layer.max_size)
        return None

    def remember(self, layer: Any) -> Callable[[], LayerState]:
        def undo() -> LayerState:
            # The step overwrote only the row that was about to leave the window.
            earlier = copy.copy(layer)
            earlier.trim(1)
            return self.capture(earlier)

        return undo


class ChunkedKVCacheHandler(CacheTypeHandler):
    cache_class = ChunkedKVCache
    cache_type = CacheType.CHUNKED_KVCACHE

    def capture(self, layer: Any) -> LayerState:
        return self._capture(layer, layer.offset)

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        layer.keys, layer.values = state.arrays["keys"], state.arrays["values"]
        layer.offset, layer.start_position = num_tokens, num_tokens - layer.keys.shape[2]

    def settings(self, layer: Any) -> dict[str, Any]:
        return {"chunk_size": layer.chunk_size}

    def window_size(self, layer: Any) -> int:
        return int(layer.chunk_size)

    def remember(self, layer: Any) -> Callable[[], LayerState]:
        return lambda: self._capture(layer, layer.offset - 1)

    def _capture(self, layer: Any, num_tokens: int) -> LayerState:
        if layer.keys is None:
            return LayerState({})
        end = num_tokens - layer.start_position
        rows = slice(max(0, end - layer.chunk_size), end)
        return LayerState({"keys": layer.keys[..., rows, :], "values": layer.values[..., rows, :]})
