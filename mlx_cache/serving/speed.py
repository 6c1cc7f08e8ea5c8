"""How fast the loaded model prefills, from which follows the time that a hit has saved."""

import logging
import statistics
import time
from collections import deque

import numpy as np

from mlx_cache.runners.mlx_runner import MLXRunner

logger = logging.getLogger("mlx_cache")

_TRIAL_TOKENS = (1, 8, 32, 128, 512)  # the first pass only loads kernels
_TRIAL_S = 0.2
_SAMPLE_TOKENS = 128  # a shorter prefill takes much longer for each token
_MAX_SAMPLES = 15


class PrefillSpeed:
    """The median of recent prefills. A trial gives the first, since after a restart every request
    may be a hit."""

    def __init__(self, runner: MLXRunner) -> None:
        self._samples: deque[float] = deque(maxlen=_MAX_SAMPLES)
        try:
            self._samples.append(_trial(runner))
        except Exception as error:  # a request will meet it too, and report it to its client
            logger.warning("could not time the model's prefill: %s", error)

    @property
    def seconds_per_token(self) -> float:
        return statistics.median(tuple(self._samples) or [0.0])

    def observe(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= _SAMPLE_TOKENS:
            self._samples.append(seconds / num_tokens)


def _trial(runner: MLXRunner) -> float:
    for count in _TRIAL_TOKENS:
        cache, started = runner.new_cache(), time.perf_counter()
        runner.feed(cache, np.arange(count) % (runner.vocab_size or 1))
        if (seconds := time.perf_counter() - started) > _TRIAL_S and count > 1:
            break
    return seconds / count
