"""A model's compiled step, with its traces kept from request to request."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx

from mlx_cache.decode import stock
from mlx_cache.decode.graph import Graph, State, is_attention, make_graph, ring_of
from mlx_cache.decode.trial import try_fixed_step
from mlx_cache.errors import CacheError
from mlx_cache.layers import ModelCacheConfig

# By id(model), since a module is a dict and has no hash: its last fingerprint, and for each
# layout of its cache a graph, or the reason why there is none. An entry goes with its model.
_known: dict[int, tuple[str, dict[Hashable, Graph | str]]] = {}


def graph_or_reason(model: Any, cache: Sequence[Any], fingerprint: str | None) -> Graph | str:
    if fingerprint is None:
        return _compile(model, cache)
    known = _known.get(id(model))
    if known is None:
        weakref.finalize(model, _known.pop, id(model), None)
    if known is None or known[0] != fingerprint:
        known = _known[id(model)] = fingerprint, {}
    graphs = known[1]
    layout = model.training, *map(str, ModelCacheConfig.from_cache_list(cache).layer_configs)
    if layout not in graphs:
        graphs[layout] = _compile(model, cache)
    return graphs[layout]


def _compile(model: Any, cache: Sequence[Any]) -> Graph | str:
    try:
        for layer in filter(is_attention, stock.leaves(cache)):
            ring_of(layer)
        try_fixed_step(model, cache)
    except CacheError as error:
        return f"this model cannot take the compiled step: {error}"
    return _CompiledGraph(make_graph(model, cache))


class _CompiledGraph(threading.local):
    """A compiled graph of which each thread has its own. MLX traces it once for each capacity.

    MLX keeps traces by thread and by the function's address, and when a function dies it forgets
    them on one thread only. Those of a shared function would stay, with their weights.
    """

    def __init__(self, graph: Graph) -> None:
        self._compiled: Graph = mx.compile(lambda *inputs: graph(*inputs))

    def __call__(self, token: mx.array, position: mx.array, state: State) -> tuple[mx.array, State]:
        return self._compiled(token, position, state)
