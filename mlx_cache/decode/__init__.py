"""Inside one request: a compiled decode step, and KV compression. Both are opt-in."""

from mlx_cache.decode.compressor import Compressed, ImportanceCompressor, KVCompressor
from mlx_cache.decode.policy import CapacityPolicy, GrowingCapacity
from mlx_cache.decode.runtime import CachedDecodeRuntime
from mlx_cache.decode.scorers import (
    AttentionScorer,
    RandomScorer,
    RecencyScorer,
    RedundancyScorer,
    Scorer,
)

__all__ = [
    "AttentionScorer",
    "CachedDecodeRuntime",
    "CapacityPolicy",
    "Compressed",
    "GrowingCapacity",
    "ImportanceCompressor",
    "KVCompressor",
    "RandomScorer",
    "RecencyScorer",
    "RedundancyScorer",
    "Scorer",
]
