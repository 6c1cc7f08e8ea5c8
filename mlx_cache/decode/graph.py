"""One decode step of an unmodified mlx-lm model, as a pure function of fixed-shape arrays."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_cache.decode import stock
from mlx_cache.decode.policy import Ring
from mlx_cache.errors import UnsupportedError
from mlx_cache.layers import CacheType, LayerState

State = list[dict[str, mx.array]]  # each leaf's arrays, by its handler's names
Graph = Callable[[mx.array, mx.array, State], tuple[mx.array, State]]

_ATTENTION = (CacheType.KVCACHE, CacheType.ROTATING_KVCACHE)


def is_attention(layer: Any) -> bool:
    """Tell whether the layer has rows. If not, it has recurrent state, whose shape is fixed
    already."""
    cache_type = stock.handler_of(layer).cache_type
    if cache_type not in (*_ATTENTION, CacheType.ARRAYS_CACHE):
        raise UnsupportedError(f"the cache class {type(layer).__name__} has no fixed-shape form")
    return cache_type in _ATTENTION


def ring_of(layer: Any) -> Ring | None:
    handler = stock.handler_of(layer)
    window = handler.window_size(layer)
    return None if window is None else Ring(window, handler.settings(layer)["keep"])


class FixedLayer:
    """Stands in for an attention layer's cache during one step. A mask hides its spare rows."""

    def __init__(self, rows: dict[str, mx.array], position: mx.array, ring: Ring | None) -> None:
        self.keys, self.values = rows["keys"], rows["values"]
        self._position, self._ring = position, ring
        self._num_written = 0

    @property
    def offset(self) -> mx.array:
        # A new array each time, since `offset += n` in a model would change it in place.
        return self._position + 1 if self._num_written else mx.array(self._position)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        slots = mx.arange(self.keys.shape[2])[None]
        mask = slots <= self._position
        if window_size is None or (self._ring and window_size >= self._ring.window):
            return mask
        if self._ring:
            raise UnsupportedError("its attention window is narrower than its cache's")
        return mask & (slots > self._position - window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._num_written += keys.shape[2]
        if self._num_written != 1:
            raise UnsupportedError("it writes more than one row for a token")
        slot = (self._ring.slot(self._position) if self._ring else self._position)[None]
        self.keys = mx.slice_update(self.keys, keys, slot, axes=(2,))
        self.values = mx.slice_update(self.values, values, slot, axes=(2,))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys, self.values


def make_graph(model: Any, cache: Sequence[Any], fixed: type[FixedLayer] = FixedLayer) -> Graph:
    """Build ``(token, position, state) → (logits, state)``, which keeps no argument alive."""
    model_ref = weakref.ref(model)
    layout = stock.map_leaves(stock.empty_like, cache)

    def graph(token: mx.array, position: mx.array, state: State) -> tuple[mx.array, State]:
        remaining = iter(state)

        def stand_in(template: Any) -> Any:
            arrays, layer = next(remaining), stock.empty_like(template)
            if arrays and is_attention(layer):
                return fixed(arrays, position, ring_of(layer))
            if arrays:
                stock.handler_of(layer).restore(layer, LayerState(arrays), 0)
            return layer

        layers = stock.map_leaves(stand_in, layout)
        if (live := model_ref()) is None:
            raise ReferenceError("the model of this graph no longer exists")
        return live(token, cache=layers), [_arrays(layer) for layer in stock.leaves(layers)]

    return graph


def _arrays(layer: Any) -> dict[str, mx.array]:
    if isinstance(layer, FixedLayer):
        return {"keys": layer.keys, "values": layer.values}
    state = stock.handler_of(layer).capture(layer)
    if state.meta:
        raise UnsupportedError("its recurrent state holds values that are not arrays")
    return state.arrays
