"""Keep what is attended to and unlike the rest (after R-KV, and FlowCache, arXiv 2602.10825)."""

from dataclasses import dataclass, field

import mlx.core as mx

from mlx_cache.decode.scorers.attention import AttentionScorer
from mlx_cache.errors import InputError


@dataclass(frozen=True)
class RedundancyScorer:
    """Scores ``weight · importance − (1 − weight) · redundancy``. R-KV has 0.1, FlowCache 0.07."""

    weight: float = 0.1
    importance: AttentionScorer = field(default_factory=AttentionScorer)

    def __post_init__(self) -> None:
        if not isinstance(self.weight, int | float) or not 0 <= self.weight <= 1:
            raise InputError(f"weight must be between 0 and 1, not {self.weight!r}")
        if getattr(self.importance, "reads_values", False):
            raise InputError(f"importance must read queries, and {self.importance!r} reads values")

    def __call__(self, keys: mx.array, queries: mx.array) -> mx.array:
        return self.weight * self.importance(keys, queries) - (1 - self.weight) * redundancy(keys)


def redundancy(keys: mx.array) -> mx.array:
    """Return the softmax of each key's mean cosine with the others."""
    return mx.softmax(summed_cosines(keys) / keys.shape[2], axis=-1)


def summed_cosines(keys: mx.array) -> mx.array:
    """Return the sum of each key's cosines with the others, without the rows × rows matrix."""
    unit = keys / mx.maximum(mx.linalg.norm(keys, axis=-1, keepdims=True), 1e-8)
    return (unit @ unit.sum(axis=2)[..., None]).squeeze(-1) - 1
