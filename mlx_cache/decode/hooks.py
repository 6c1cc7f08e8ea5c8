"""Showing a cache layer the queries that attend to it, which mlx-lm never hands to a cache."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from mlx_cache.models.compat import wrapping_attention


class Observer(ABC):
    @abstractmethod
    def observe(self, queries: mx.array, keys: mx.array, scale: float, mask: Any) -> mx.array:
        """See the arguments of an attention over this layer, and return its queries."""


def observing(modules: Sequence[Any]) -> AbstractContextManager[None]:
    """Hook these modules' attention. The hook ignores a cache that is no ``Observer``."""
    return wrapping_attention(modules, _observed)


def _observed(attend: Callable[..., mx.array]) -> Callable[..., mx.array]:
    @functools.wraps(attend)
    def hook(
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
            queries = cache.observe(queries, keys, scale, mask)
        return attend(queries, keys, values, cache, scale, mask, *args, **kwargs)

    return hook
