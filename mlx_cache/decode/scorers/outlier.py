"""Keep the rows that are least like the others, whatever will be asked."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_cache.decode.scorers.redundancy import summed_cosines

_KEY_WEIGHT = 0.5


@dataclass(frozen=True)
class OutlierScorer:
    """Scores a text that is compressed before its question is known. It reads no queries.

    A value near the mean adds little that the other rows do not, and a key unlike the rest can be
    singled out by a query (after KeyDiff). The score adds the two, each in standard deviations.
    """

    reads_values = True

    def __call__(self, keys: mx.array, values: mx.array) -> mx.array:
        distance = mx.linalg.norm(values - values.mean(axis=2, keepdims=True), axis=-1)
        return _standardized(distance) - _KEY_WEIGHT * _standardized(summed_cosines(keys))


def _standardized(scores: mx.array) -> mx.array:
    centred = scores - scores.mean(axis=-1, keepdims=True)
    return centred / mx.maximum(scores.std(axis=-1, keepdims=True), 1e-8)
