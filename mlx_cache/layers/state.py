"""The state of a whole cache, as flat tables of arrays named "layer[.member].array"."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_cache.layers.handler import CacheTypeHandler, LayerState
from mlx_cache.layers.registry import CacheTypeRegistry, unknown_class

Cache = list[Any]  # stock mlx-lm cache objects, one a layer


class Leaf(NamedTuple):
    name: str
    layer: Any
    handler: CacheTypeHandler


def leaves(cache: Sequence[Any], prefix: str = "") -> Iterator[Leaf]:
    """Every cache object that is no container. Raises ``UnsupportedError`` for an unknown one."""
    for idx, layer in enumerate(cache):
        handler = CacheTypeRegistry.find_handler(layer)
        if handler is None:
            raise unknown_class(type(layer).__name__)
        if (members := handler.members(layer)) is None:
            yield Leaf(f"{prefix}{idx}", layer, handler)
        else:
            yield from leaves(members, f"{prefix}{idx}.")


def needs_checkpoint(cache: Cache) -> bool:
    return not all(leaf.handler.supports_block_slicing for leaf in leaves(cache))


def token_counts(cache: Cache) -> set[int]:
    """How many tokens the layers say they hold. Some do not count, and some stay empty for good."""
    return {count for _, layer, handler in leaves(cache) if (count := handler.num_tokens(layer))}


def capture_rows(cache: Cache) -> dict[str, mx.array]:
    """The sliceable layers' own arrays, spare rows included."""
    return {
        f"{name}.{field}": array
        for name, layer, handler in leaves(cache)
        if handler.supports_block_slicing
        for field, array in handler.capture(layer).arrays.items()
    }


def capture_checkpoint(cache: Cache) -> LayerState:
    """The state of all the other layers. It may alias theirs."""
    return _merge({leaf.name: leaf.handler.capture(leaf.layer) for leaf in checkpointed(cache)})


def checkpointed(cache: Cache) -> list[Leaf]:
    return [leaf for leaf in leaves(cache) if not leaf.handler.supports_block_slicing]


def remember(cache: Cache) -> Callable[[], LayerState]:
    """Call before a decode step. The result gives the checkpoint from before that step."""
    recalls = {name: handler.remember(layer) for name, layer, handler in checkpointed(cache)}
    return lambda: _merge({name: recall() for name, recall in recalls.items()})


def restore(
    cache: Cache, arrays: Mapping[str, mx.array], meta: Mapping[str, Any], num_tokens: int
) -> None:
    """Fill a new cache with rows and a checkpoint. The arrays become its own."""
    by_leaf: dict[str, dict[str, mx.array]] = {}
    names = {leaf.name: leaf for leaf in leaves(cache)}
    for key, array in arrays.items():
        name = key.rpartition(".")[0]
        while name and name not in names:  # a handler's own names may have dots too
            name = name.rpartition(".")[0]
        by_leaf.setdefault(name, {})[key[len(name) + 1 :]] = array
    for name, layer, handler in names.values():
        if name in by_leaf or name in meta:
            state = LayerState(by_leaf.get(name, {}), dict(meta.get(name, {})))
            handler.restore(layer, state, num_tokens)


def _merge(states: Mapping[str, LayerState]) -> LayerState:
    return LayerState(
        {f"{name}.{k}": array for name, s in states.items() for k, array in s.arrays.items()},
        {name: state.meta for name, state in states.items() if state.meta},
    )
