"""Handing the compiled step to stock mlx-lm, and keeping its traces from request to request."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from mlx_cache.decode import stock
from mlx_cache.decode.graph import Graph, State, is_attention, make_graph, ring_of
from mlx_cache.decode.policy import CapacityPolicy
from mlx_cache.decode.runtime import CachedDecodeRuntime
from mlx_cache.decode.trial import try_fixed_step
from mlx_cache.errors import CacheError, UnsupportedError
from mlx_cache.layers import ModelCacheConfig

# By id(model), since a module is a dict and has no hash: its last fingerprint, and for each
# layout of its cache a graph, or the reason why there is none. An entry goes with its model.
_known: dict[int, tuple[str, dict[Hashable, Graph | str]]] = {}


def why_not_compiled(
    model: Any, cache: Sequence[Any], fingerprint: str | None = None
) -> str | None:
    """Why this model cannot take the compiled step with such a cache. The cache is not changed."""
    graph = _graph_or_reason(model, cache, fingerprint)
    return graph if isinstance(graph, str) else None


@contextmanager
def compiled_decoding(
    model: Any,
    cache: list[Any],
    fingerprint: str | None = None,
    policy: CapacityPolicy | None = None,
) -> Iterator[tuple[Callable[..., mx.array], list[Any]]]:
    """Stand-ins for mlx-lm's ``model`` and ``prompt_cache``.

    ``cache`` means nothing inside the context; afterwards it holds every token that was fed.
    A trace has the model's weights and settings built in, so it is used again only under an
    equal ``fingerprint``, which must change whenever they do.
    """
    graph = _graph_or_reason(model, cache, fingerprint)
    if isinstance(graph, str):
        raise UnsupportedError(graph)
    runtime = CachedDecodeRuntime(graph, cache, policy)

    def step(tokens: mx.array, cache: list[Any]) -> mx.array:
        if tokens.shape[1] > 1 or not (runtime.capacity or _has_state(cache)):
            runtime.export_state()
            logits: mx.array = model(tokens, cache=cache)
            return logits
        if not runtime.capacity:
            runtime.import_state()
        return runtime.step(tokens)

    try:
        yield step, cache
    finally:
        runtime.export_state()


def _has_state(cache: Sequence[Any]) -> bool:
    return any(stock.handler_of(layer).capture(layer).arrays for layer in stock.leaves(cache))


def _graph_or_reason(model: Any, cache: Sequence[Any], fingerprint: str | None) -> Graph | str:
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
    """``mx.compile``, which traces once for each capacity, of a function of each thread's own.

    MLX keeps traces by thread and by the function's address, and when a function dies it forgets
    them on one thread only. Those of a shared function would stay, with their weights.
    """

    def __init__(self, graph: Graph) -> None:
        self._compiled: Graph = mx.compile(lambda *inputs: graph(*inputs))

    def __call__(self, token: mx.array, position: mx.array, state: State) -> tuple[mx.array, State]:
        return self._compiled(token, position, state)
