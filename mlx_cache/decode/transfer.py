"""Moving state between the layers of a stock cache and the fixed-shape arrays of a graph."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_cache.decode import stock
from mlx_cache.decode.graph import State, is_attention, ring_of
from mlx_cache.decode.policy import Ring
from mlx_cache.errors import InputError
from mlx_cache.layers import LayerState


def is_empty(layers: Sequence[Any]) -> bool:
    return not any(stock.handler_of(layer).capture(layer).arrays for layer in layers)


def count_tokens(layers: Sequence[Any]) -> int | None:
    """Count the tokens in the layers that are in use. Recurrent state alone gives None."""
    counts = {stock.handler_of(x).num_tokens(x) for x in layers if not is_empty([x])} or {0}
    if len(known := sorted(n for n in counts if n is not None)) > 1:
        raise InputError(f"the cache's layers hold unequal numbers of tokens: {known}")
    return max(known, default=None)


def to_fixed(layers: Sequence[Any], position: int, capacity: int) -> State:
    """Return the state of layers that hold ``position`` tokens. They are not changed."""
    states = [stock.handler_of(layer).capture(layer) for layer in layers]
    return [
        _fixed(state, position, capacity, ring_of(layer))
        if state.arrays and is_attention(layer)
        else state.arrays
        for layer, state in zip(layers, states, strict=True)
    ]


def to_stock(layers: Sequence[Any], state: State, position: int) -> None:
    for layer, arrays in zip(layers, state, strict=True):
        if arrays:
            layer_state = _stock(arrays, position, ring_of(layer))
            stock.handler_of(layer).restore(layer, layer_state, position)


def _fixed(
    state: LayerState, position: int, capacity: int, ring: Ring | None
) -> dict[str, mx.array]:
    """Pad a stock layer's rows to the capacity, or turn them to where ``Ring.slot`` has them."""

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
