"""Ways to say which rows are worth keeping. A new one is any function of this shape."""

from typing import Protocol

import mlx.core as mx

from mlx_cache.decode.scorers.attention import AttentionScorer
from mlx_cache.decode.scorers.outlier import OutlierScorer
from mlx_cache.decode.scorers.random import RandomScorer
from mlx_cache.decode.scorers.recency import RecencyScorer
from mlx_cache.decode.scorers.redundancy import RedundancyScorer

__all__ = [
    "AttentionScorer",
    "OutlierScorer",
    "RandomScorer",
    "RecencyScorer",
    "RedundancyScorer",
    "Scorer",
]


class Scorer(Protocol):
    def __call__(self, keys: mx.array, queries: mx.array, /) -> mx.array:
        """Return scores ``(batch, kv_heads, rows)``, of which the highest stay.

        ``keys`` is ``(batch, kv_heads, rows, width)``, oldest first, and has only the rows that
        may go. ``queries`` is ``(batch, heads, recent, width)``. Both are float32.
        A scorer whose ``reads_values`` is true gets those rows' values in place of the queries.
        """
