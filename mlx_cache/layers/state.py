"""The state of a whole cache, as flat tables of arrays named "layer[.member].array"."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_cache.layers.handler import CacheType, CacheTypeHandler, LayerState
from mlx_cache.layers.registry import CacheTypeRegistry, unknown_class
from mlx_cache.layers.windows import WindowHandler

Cache = list[Any]  # stock mlx-lm cache objects, one a layer
_GROWING = (CacheType.KVCACHE, CacheType.QUANTIZED_KVCACHE)  # they write into spare rows
_WORTH_WAITING_NBYTES = 1 << 20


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
    """Return how many tokens the layers say they hold. Some do not count, and some stay empty for
    good."""
    return {count for _, layer, handler in leaves(cache) if (count := handler.num_tokens(layer))}


def capture_rows(cache: Cache) -> dict[str, mx.array]:
    """Return the sliceable layers' own arrays, spare rows included."""
    return {
        f"{name}.{field}": array
        for name, layer, handler in leaves(cache)
        if handler.supports_block_slicing
        for field, array in handler.capture(layer).arrays.items()
    }


def capture_checkpoint(cache: Cache) -> LayerState:
    """Return the state of all the other layers. It may alias theirs."""
    return capture_leaves(checkpointed(cache))


def capture_leaves(some: Sequence[Leaf]) -> LayerState:
    return _merge({name: handler.capture(layer) for name, layer, handler in some})


def checkpointed(cache: Cache) -> list[Leaf]:
    return [leaf for leaf in leaves(cache) if not leaf.handler.supports_block_slicing]


def remember(cache: Cache) -> Callable[[], LayerState]:
    """Call before a decode step. The result gives the checkpoint from before that step."""
    recalls = {name: handler.remember(layer) for name, layer, handler in checkpointed(cache)}
    return lambda: _merge({name: recall() for name, recall in recalls.items()})


def capture_window_rows(cache: Cache, start: int, end: int) -> tuple[int, dict[str, mx.array]]:
    """Return the window layers' rows for ``[start, end)``, or from the first position that all of
    them still hold. Gives that position too."""
    windows = [each for each in _windows(cache) if not each[1].empty()]
    start = max(start, *(handler.first_row(layer) for _, layer, handler in windows))
    return start, {
        f"{name}.{field}": array
        for name, layer, handler in windows
        for field, array in handler.rows(layer, start, end).items()
    }


def capture_windows_at(cache: Cache, position: int) -> LayerState:
    """Return the window layers' part of a checkpoint at a position inside the last prefill step."""
    states = {}
    for name, layer, handler in _windows(cache):
        if not layer.empty():
            start = max(0, position - (handler.window_size(layer) or 0))
            states[name] = handler.state_from_rows(layer, handler.rows(layer, start, position))
    return _merge(states)


def checkpoint_from_rows(cache: Cache, rows: Mapping[str, mx.array]) -> LayerState:
    """Return the window layers' state after those rows, for ``restore``."""
    return _merge(
        {
            name: handler.state_from_rows(
                layer, {f: rows[f"{name}.{f}"] for f in ("keys", "values")}
            )
            for name, layer, handler in _windows(cache)
            if f"{name}.keys" in rows
        }
    )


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


def make_room(cache: Cache, num_rows: int, wanted_rows: int) -> int:
    """Give ``wanted_rows`` to each array that has fewer than ``num_rows``, and return the fewest
    that any then has. mlx-lm would copy every layer at once, and again after 256 more tokens."""
    fewest = sys.maxsize
    for _, layer, handler in leaves(cache):
        arrays = dict(handler.capture(layer).arrays) if handler.cache_type in _GROWING else {}
        for name in arrays:
            if arrays[name].shape[-2] < num_rows:
                padding = [(0, 0)] * (arrays[name].ndim - 2) + [(0, wanted_rows - layer.offset)]
                arrays[name] = mx.pad(arrays[name][..., : layer.offset, :], [*padding, (0, 0)])
                handler.restore(layer, LayerState(arrays), layer.offset)
                if arrays[name].nbytes > _WORTH_WAITING_NBYTES:
                    mx.eval(arrays[name])  # which frees the old one before the next is copied
            fewest = min(fewest, arrays[name].shape[-2])
    return fewest


def _windows(cache: Cache) -> list[tuple[str, Any, WindowHandler]]:
    return [(n, layer, h) for n, layer, h in leaves(cache) if isinstance(h, WindowHandler)]


def _merge(states: Mapping[str, LayerState]) -> LayerState:
    return LayerState(
        {f"{name}.{k}": array for name, s in states.items() for k, array in s.arrays.items()},
        {name: state.meta for name, state in states.items() if state.meta},
    )
