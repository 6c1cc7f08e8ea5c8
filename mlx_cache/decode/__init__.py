"""Inside one request: a compiled decode step, and KV compression. Both are opt-in."""

from mlx_cache.decode.compressor import Compressed, ImportanceCompressor, KVCompressor
from mlx_cache.decode.document import compress_prompt
from mlx_cache.decode.policy import CapacityPolicy, GrowingCapacity
from mlx_cache.decode.runtime import CachedDecodeRuntime, DecodeStep
from mlx_cache.decode.scorers import (
    AttentionScorer,
    OutlierScorer,
    RandomScorer,
    RecencyScorer,
    RedundancyScorer,
    Scorer,
)
from mlx_cache.decode.strategy import CacheStrategy

__all__ = [
    "AttentionScorer",
    "CacheStrategy",
    "CachedDecodeRuntime",
    "CapacityPolicy",
    "Compressed",
    "DecodeStep",
    "GrowingCapacity",
    "ImportanceCompressor",
    "KVCompressor",
    "OutlierScorer",
    "RandomScorer",
    "RecencyScorer",
    "RedundancyScorer",
    "Scorer",
    "compress_prompt",
]
