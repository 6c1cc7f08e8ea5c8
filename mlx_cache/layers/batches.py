"""A repair to mlx-lm's batched caches."""

from collections.abc import Sequence
from typing import Any

from mlx_lm.models.cache import BatchRotatingKVCache, CacheList


def unwind_rings(batch_cache: Sequence[Any]) -> None:
    """Put each window back in the order of time, before a prefill step.

    A step of one token leaves it as a ring. mlx-lm then masks the next wider step as if it
    were not, which hides the first token of a padded sequence.
    """
    for layer in batch_cache:
        if isinstance(layer, CacheList):
            unwind_rings(layer.caches)
        elif isinstance(layer, BatchRotatingKVCache):
            layer._temporal_order()
