"""Showing a cache layer the queries that attend to it, which mlx-lm never hands to a cache."""

import sys
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

_NAME = "scaled_dot_product_attention"
_lock = threading.Lock()
_num_users: Counter[Any] = Counter()  # by module: calls on several threads share one hook


class Observer(ABC):
    @abstractmethod
    def observe(self, queries: mx.array, keys: mx.array, scale: float, mask: Any) -> None:
        """Called with the arguments of each attention over this layer."""


def attention_modules(model: Any) -> list[Any]:
    """The Python modules through which this model can reach mlx-lm's attention function."""
    names = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    return [sys.modules[name] for name in names if hasattr(sys.modules.get(name), _NAME)]


@contextmanager
def observing(modules: Sequence[Any]) -> Iterator[None]:
    """The hook keeps no state, and does nothing for a cache that is not an ``Observer``."""
    with _lock:
        for module in modules:
            if not _num_users[module]:
                setattr(module, _NAME, _Hook(getattr(module, _NAME)))
            _num_users[module] += 1
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _num_users[module] -= 1
                if not _num_users[module]:
                    setattr(module, _NAME, getattr(module, _NAME).attend)


class _Hook:
    def __init__(self, attend: Callable[..., mx.array]) -> None:
        self.attend = attend

    def __call__(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: Any,
        scale: float,
        mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> mx.array:
        if isinstance(cache, Observer):
            cache.observe(queries, keys, scale, mask)
        return self.attend(queries, keys, values, cache, scale, mask, *args, **kwargs)
