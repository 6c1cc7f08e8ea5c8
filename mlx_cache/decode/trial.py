"""Deciding whether the fixed-shape step is right for a model, by trying it on a few tokens."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_cache.decode import stock, transfer
from mlx_cache.decode.graph import FixedLayer, Graph, State, make_graph
from mlx_cache.decode.probe import Uncounted, failing_as
from mlx_cache.errors import UnsupportedError

_NUM_POISONED_ROWS = 4096
_BEYOND_ANY_WINDOW = 1 << 17


def try_fixed_step(model: Any, cache: Sequence[Any]) -> None:
    """Raise ``UnsupportedError`` unless it traces, and gives the ordinary step's logits.

    A model that branches on its position in Python cannot be traced. One that counts its rows
    meets ``Uncounted``. One that drops the mask, or takes the last row for the newest, goes wrong
    among the poisoned spare rows.
    """
    graph = make_graph(model, cache, _WaryLayer)
    token = mx.array([[4]])
    ordinary = stock.map_leaves(stock.empty_like, cache)

    def traced(token: mx.array, position: mx.array, state: State) -> tuple[mx.array, State]:
        logits, after = mx.compile(graph)(token, position, state)
        if tree_map(lambda a: a.shape, after) != tree_map(lambda a: a.shape, state):
            raise UnsupportedError("its state changes shape from one token to the next")
        return logits, after

    def step(graph: Graph, capacity: int) -> mx.array:
        layers = list(stock.leaves(copy.deepcopy(ordinary)))
        position = transfer.count_tokens(layers) or 0
        return graph(token, mx.array(position), transfer.to_fixed(layers, position, capacity))[0]

    with failing_as("it cannot be traced with fixed shapes and its position as an array"):
        model(mx.array([[1, 2, 3]]), cache=ordinary)
        step(traced, _BEYOND_ANY_WINDOW)  # never evaluated, so it allocates and builds nothing
        got, expected = step(graph, 16), model(token, cache=ordinary)
        mx.eval(got, expected)
    states = [stock.handler_of(layer).capture(layer) for layer in stock.leaves(ordinary)]
    arrays = [expected, *(array for state in states for array in state.arrays.values())]
    eps = max(mx.finfo(a.dtype).eps for a in arrays if mx.issubdtype(a.dtype, mx.floating))
    largest = mx.where(mx.isfinite(expected), mx.abs(expected), 0).max()
    if not mx.allclose(got, expected, rtol=0, atol=float(largest) * eps**0.5):
        raise UnsupportedError("a trial of the fixed-shape step gave other logits than its own")


class _WaryLayer(FixedLayer):
    """Shows the model a large capacity, which exists for one layer's attention at a time."""

    def make_mask(self, *args: Any, **kwargs: Any) -> mx.array:
        return mx.pad(super().make_mask(*args, **kwargs), [(0, 0), (0, _NUM_POISONED_ROWS)])

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        keys, values = super().keys_and_values()
        spare = [(0, 0), (0, 0), (0, _NUM_POISONED_ROWS), (0, 0)]
        return Uncounted(mx.pad(keys, spare)), Uncounted(mx.pad(values, spare, constant_values=100))
