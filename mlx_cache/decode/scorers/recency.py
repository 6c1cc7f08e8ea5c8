"""Keep the first and the most recent rows (after StreamingLLM)."""

from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class RecencyScorer:
    """The newer the better: the compressor itself protects the first rows."""

    def __call__(self, keys: mx.array, queries: mx.array) -> mx.array:
        return mx.broadcast_to(mx.arange(keys.shape[2]), keys.shape[:3])
