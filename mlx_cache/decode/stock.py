"""Walking, emptying and rebuilding a stock cache, whatever its classes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlx_cache.errors import UnsupportedError
from mlx_cache.layers import CacheTypeHandler, CacheTypeRegistry


def handler_of(layer: Any) -> CacheTypeHandler:
    handler = CacheTypeRegistry.find_handler(layer)
    if handler is None:
        raise UnsupportedError(f"the cache class {type(layer).__name__} has no handler")
    return handler


def leaves(cache: Sequence[Any]) -> Iterator[Any]:
    """Yield every layer in order, with a container's members in its place."""
    for layer in cache:
        members = _members(layer)
        yield from (layer,) if members is None else leaves(members)


def map_leaves(change: Callable[[Any], Any], cache: Sequence[Any]) -> list[Any]:
    """Return a cache of the same form, with ``change`` applied to each of its ``leaves``."""
    return [
        change(layer)
        if (members := _members(layer)) is None
        else type(layer)(*map_leaves(change, members))
        for layer in cache
    ]


def empty_like(layer: Any) -> Any:
    return type(layer)(**handler_of(layer).settings(layer))


def clear(layer: Any) -> None:
    """Make a layer let go of its arrays, so that their next owner can free or overwrite them."""
    vars(layer).update(vars(empty_like(layer)))


def _members(layer: Any) -> Sequence[Any] | None:
    handler = CacheTypeRegistry.find_handler(layer)
    return handler.members(layer) if handler else None
