"""Handlers for the sliceable classes, which keep one row a token."""

from typing import Any

from mlx_lm.models.cache import ConcatenateKVCache, KVCache, QuantizedKVCache

from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState


class KVCacheHandler(CacheTypeHandler):
    cache_class = KVCache
    cache_type = CacheType.KVCACHE
    supports_block_slicing = True

    def capture(self, layer: Any) -> LayerState:
        if layer.keys is None:
            return LayerState({})
        return LayerState({"keys": layer.keys, "values": layer.values})

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        layer.state = state.arrays["keys"], state.arrays["values"], num_tokens

    def rewind(self, layer: Any, num_tokens: int) -> None:
        layer.trim(num_tokens)


class ConcatenateKVCacheHandler(KVCacheHandler):
    cache_class = ConcatenateKVCache
    cache_type = CacheType.CONCATENATE_KVCACHE

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        # It appends after its last row, whatever its offset says, so it can have no spare ones.
        layer.state = [state.arrays[name][..., :num_tokens, :] for name in ("keys", "values")]

    def rewind(self, layer: Any, num_tokens: int) -> None:
        self.restore(layer, self.capture(layer), layer.offset - num_tokens)


class QuantizedKVCacheHandler(CacheTypeHandler):
    cache_class = QuantizedKVCache
    cache_type = CacheType.QUANTIZED_KVCACHE
    supports_block_slicing = True

    _PARTS = ("packed", "scales", "biases")

    def capture(self, layer: Any) -> LayerState:
        if layer.keys is None:
            return LayerState({})
        return LayerState(
            {
                f"{name}_{part}": array
                for name in ("keys", "values")
                for part, array in zip(self._PARTS, getattr(layer, name), strict=True)
            }
        )

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        for name in ("keys", "values"):
            setattr(layer, name, tuple(state.arrays[f"{name}_{part}"] for part in self._PARTS))
        layer.offset = num_tokens

    def rewind(self, layer: Any, num_tokens: int) -> None:
        layer.trim(num_tokens)

    def settings(self, layer: Any) -> dict[str, Any]:
        return {"group_size": layer.group_size, "bits": layer.bits}
