"""A fixed-shape decode graph and the state that it runs on (after audio.cpp's runtime)."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_cache.decode import stock
from mlx_cache.decode.graph import Graph, State, is_attention, ring_of
from mlx_cache.decode.policy import CapacityPolicy, GrowingCapacity, Ring
from mlx_cache.errors import InputError
from mlx_cache.layers import LayerState


class CachedDecodeRuntime:
    """Steps ``graph`` on the state of a stock ``cache``, which is empty from import to export.

    The runtime is then the arrays' only owner, so MLX writes each new row in place. A layer with
    a window grows like any other until it reaches that window, and is a ring from there on.
    """

    def __init__(
        self, graph: Graph, cache: Sequence[Any], policy: CapacityPolicy | None = None
    ) -> None:
        self.policy = policy or GrowingCapacity()
        self.position = 0  # of the next token
        self.capacity = 0  # 0 while the cache has the state
        self._graph = graph
        self._layers = list(stock.leaves(cache))
        self._state: State = []

    def import_state(self) -> None:
        """Take over the cache's arrays, with room for one more token at least."""
        if self.capacity:
            raise InputError("the state has been imported already")
        states = [stock.handler_of(layer).capture(layer) for layer in self._layers]
        pairs = list(zip(self._layers, states, strict=True))
        lengths = {stock.handler_of(x).num_tokens(x) for x, state in pairs if state.arrays}
        if not lengths:
            raise InputError("the cache is empty: only an ordinary step can give its shapes")
        if len(counted := sorted(n for n in lengths if n is not None)) > 1:
            raise InputError(f"the cache's layers hold unequal numbers of tokens: {counted}")
        position = max(counted, default=0)
        capacity = self.policy.capacity(position + 1)
        if capacity <= position:
            raise InputError(f"{position + 1} tokens do not fit the policy's capacity, {capacity}")
        self._state = [
            _fixed(state, position, capacity, ring_of(layer))
            if state.arrays and is_attention(layer)
            else state.arrays
            for layer, state in pairs
        ]
        self.position, self.capacity = position, capacity
        for layer in self._layers:
            stock.clear(layer)

    def export_state(self) -> None:
        """Give the cache the exact state of every token so far, if it does not have it."""
        if not self.capacity:
            return
        for layer, arrays in zip(self._layers, self._state, strict=True):
            if arrays:
                state = _stock(arrays, self.position, ring_of(layer))
                stock.handler_of(layer).restore(layer, state, self.position)
        self._state, self.capacity = [], 0

    def grow_for_next_step(self) -> bool:
        """Move to the policy's next capacity if this one is full, and say whether it was."""
        if not self.capacity:
            raise InputError("the runtime has no state: call import_state first")
        if self.position < self.capacity:
            return False
        self.export_state()
        self.import_state()
        return True

    def step(self, token: mx.array) -> mx.array:
        """The logits ``(batch, 1, vocabulary)`` after ``token``, which is ``(batch, 1)``."""
        self.grow_for_next_step()
        # A prompt's tokens are signed and a sampler's are not: one dtype makes it one trace.
        logits, state = self._graph(token.astype(mx.int32), mx.array(self.position), self._state)
        self._state, self.position = state, self.position + 1
        return logits


def _fixed(
    state: LayerState, position: int, capacity: int, ring: Ring | None
) -> dict[str, mx.array]:
    """A stock layer's rows, padded to the capacity or turned to where ``Ring.slot`` has them."""

    def arrange(rows: mx.array) -> mx.array:
        if ring and position >= ring.window:
            turn = (ring.slot(position) - state.meta["next_slot"]) % (ring.window - ring.keep)
            if not turn:
                return rows
            turned = mx.roll(rows[:, :, ring.keep :], turn, axis=2)
            return mx.concatenate([rows[:, :, : ring.keep], turned], axis=2)
        size = min(capacity, ring.window) if ring else capacity
        return mx.pad(rows[:, :, :position], [(0, 0), (0, 0), (0, size - position), (0, 0)])

    return {name: arrange(rows) for name, rows in state.arrays.items()}


def _stock(arrays: dict[str, mx.array], position: int, ring: Ring | None) -> LayerState:
    if ring is None:
        return LayerState(arrays)
    filled = {name: rows[:, :, :position] for name, rows in arrays.items()}
    return LayerState(filled, {"next_slot": ring.slot(position - 1) + 1})
