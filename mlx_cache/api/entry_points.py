"""Replacing a library's generating functions, and calling past the replacements."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

_is_uncached = contextvars.ContextVar("mlx_cache.uncached", default=False)
_END = object()


@contextlib.contextmanager
def replaced_throughout(package: str, stock: Any, replacement: Any) -> Iterator[None]:
    """Replace a function in every module of the package, those imported meanwhile too."""
    _swap(package, stock, replacement)
    try:
        yield
    finally:
        _swap(package, replacement, stock)


def is_uncached() -> bool:
    return _is_uncached.get()


def uncached(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call it so that each replacement it reaches steps aside, also while its generator runs.
    mlx-lm's functions call each other, so the cache would otherwise be entered twice."""
    token = _is_uncached.set(True)
    try:
        result = function(*args, **keywords)
    finally:
        _is_uncached.reset(token)
    return _uncached_items(result) if isinstance(result, Generator) else result


def _uncached_items(items: Generator[Any, None, None]) -> Generator[Any, None, None]:
    with contextlib.closing(items):
        while (item := uncached(next, items, _END)) is not _END:
            yield item


def _swap(package: str, old: Any, new: Any) -> None:
    name = old.__name__
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] == package and module and vars(module).get(name) is old:
            setattr(module, name, new)
