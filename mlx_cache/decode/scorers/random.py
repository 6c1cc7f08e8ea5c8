"""Keep rows by chance: the baseline that every other scorer has to beat."""

import mlx.core as mx
import numpy as np


class RandomScorer:
    """Scores at random, with a generator of its own, so that a sampler's draws do not change."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = np.random.default_rng(seed)

    def __call__(self, keys: mx.array, queries: mx.array) -> mx.array:
        return mx.array(self._generator.random(keys.shape[:3], dtype=np.float32))
