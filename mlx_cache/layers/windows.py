"""Handlers for the attention caches that forget old tokens."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ChunkedKVCache, RotatingKVCache

from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState


class WindowHandler(CacheTypeHandler):
    """A token's key and value do not depend on where the layer keeps them. So the last rows before
    a position, in the order of time, are all that it takes to resume there."""

    @abstractmethod
    def first_row(self, layer: Any) -> int:
        """Return the position of the oldest token that the layer still holds."""

    @abstractmethod
    def rows(self, layer: Any, start: int, end: int) -> dict[str, mx.array]:
        """The rows of the tokens in ``[start, end)``, which the layer must still hold."""

    def state_from_rows(self, layer: Any, rows: dict[str, mx.array]) -> LayerState:
        """Return what ``capture`` would give after the last of these rows."""
        size = self.window_size(layer) or 0
        return LayerState(
            {n: a[..., -size:, :] if a.shape[-2] > size else a for n, a in rows.items()}
        )


class RotatingKVCacheHandler(WindowHandler):
    cache_class = RotatingKVCache
    cache_type = CacheType.ROTATING_KVCACHE

    def next_slot(self, layer: Any) -> int:
        """Return where in the ring the layer will write its next row."""
        return int(layer.state[-1])

    def set_next_slot(self, layer: Any, slot: int) -> None:
        layer.state = (*layer.state[:-1], slot)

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
            {"next_slot": min(self.next_slot(layer), layer.max_size)},
        )

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        layer.keys, layer.values = state.arrays["keys"], state.arrays["values"]
        layer.offset = num_tokens
        self.set_next_slot(layer, state.meta["next_slot"])

    def first_row(self, layer: Any) -> int:
        size = layer.keys.shape[2]
        # A full ring's next slot is out of the window, and an undone step may have written it.
        return max(0, int(layer.offset - size) + (self.next_slot(layer) < size))

    def rows(self, layer: Any, start: int, end: int) -> dict[str, mx.array]:
        size = layer.keys.shape[2]
        first = (self.next_slot(layer) - (layer.offset - start)) % size
        wrapped = first + end - start - size  # how many of them lie at the ring's start

        def in_order(ring: mx.array) -> mx.array:
            head = ring[..., first : first + end - start, :]
            return mx.concatenate([head, ring[..., :wrapped, :]], axis=2) if wrapped > 0 else head

        return {"keys": in_order(layer.keys), "values": in_order(layer.values)}

    def state_from_rows(self, layer: Any, rows: dict[str, mx.array]) -> LayerState:
        arrays = super().state_from_rows(layer, rows).arrays
        return LayerState(arrays, {"next_slot": arrays["keys"].shape[2]})

    def rewind(self, layer: Any, num_tokens: int) -> None:
        # A pass of several tokens leaves the whole window before them, in the order of time.
        size = layer.keys.shape[2] - num_tokens
        layer.keys, layer.values = layer.keys[..., :size, :], layer.values[..., :size, :]
        layer.trim(num_tokens)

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


class ChunkedKVCacheHandler(WindowHandler):
    cache_class = ChunkedKVCache
    cache_type = CacheType.CHUNKED_KVCACHE

    def capture(self, layer: Any) -> LayerState:
        return self._capture(layer, layer.offset)

    def restore(self, layer: Any, state: LayerState, num_tokens: int) -> None:
        layer.keys, layer.values = state.arrays["keys"], state.arrays["values"]
        layer.offset, layer.start_position = num_tokens, num_tokens - layer.keys.shape[2]

    def first_row(self, layer: Any) -> int:
        return int(layer.start_position)

    def rows(self, layer: Any, start: int, end: int) -> dict[str, mx.array]:
        rows = slice(start - layer.start_position, end - layer.start_position)
        return {"keys": layer.keys[..., rows, :], "values": layer.values[..., rows, :]}

    def rewind(self, layer: Any, num_tokens: int) -> None:
        layer.trim(num_tokens)

    def settings(self, layer: Any) -> dict[str, Any]:
        return {"chunk_size": layer.chunk_size}

    def window_size(self, layer: Any) -> int:
        return int(layer.chunk_size)

    def remember(self, layer: Any) -> Callable[[], LayerState]:
        return lambda: self._capture(layer, layer.offset - 1)

    def _capture(self, layer: Any, num_tokens: int) -> LayerState:
        if layer.keys is None:
            return LayerState({})
        start = max(layer.start_position, num_tokens - layer.chunk_size)
        return LayerState(self.rows(layer, start, num_tokens))


def layer_with_fewer_rows(keys: mx.array, values: mx.array, num_tokens: int) -> Any:
    """A stock layer that has seen ``num_tokens``, holds only these rows, and keeps all later ones.

    ``ChunkedKVCache`` is the one class that can. It drops rows only when its model asks it to.
    """
    layer = ChunkedKVCache(chunk_size=(1 << 31) - 1)
    state = LayerState({"keys": mx.contiguous(keys), "values": mx.contiguous(values)})
    ChunkedKVCacheHandler().restore(layer, state, num_tokens)
    return layer
