"""How fast a loaded model prefills."""

import math
from typing import NamedTuple

from mlx_cache.engine.policy import MIN_STEP_TOKENS
from mlx_cache.models.measuring import TRIAL_S

_TYPICAL_TOKENS = 128  # a shorter prefill takes much longer for each token
_AIM = 0.8  # of the allowed time, which leaves some for noise and for a decode step


class _Timing(NamedTuple):
    width: int
    end: int
    token_s: float

    def most_token_s(self, width: int, end: int) -> float:
        """A token costs more the longer its context, and in a window layer the wider its step, but
        never more than in proportion. So one step bounds the cost of every other."""
        return self.token_s * max(1, end / self.end, width / self.width)


class Pace:
    """Predicts the time of a prefill step from those that have been timed."""

    def __init__(self) -> None:
        self._latest: dict[int, _Timing] = {}  # by the bit length of its end
        self._fastest_s = math.inf  # a token, in any step
        self._widest = 0

    def saved_s(self, num_tokens: int) -> float:
        """Estimate what prefilling these tokens would take at the fastest rate seen. Until a wide
        step has been timed, claim only what the widest took: its fixed cost hides the rate."""
        counted = num_tokens if self._widest >= _TYPICAL_TOKENS else min(num_tokens, self._widest)
        return counted and counted * self._fastest_s

    def observe(self, width: int, end: int, seconds: float) -> None:
        if width > 1:  # the trial's pass of one token also loads kernels
            self._fastest_s = min(self._fastest_s, seconds / width)
            self._widest = max(self._widest, width)
        is_typical = width >= _TYPICAL_TOKENS or (seconds > TRIAL_S and width > 1)
        known = self._latest.get(end.bit_length())
        # A narrow step's fixed cost hides the rate, so it counts only if it is a better one.
        is_better = known is None or seconds / width < known.most_token_s(width, end)
        if is_typical or (width >= MIN_STEP_TOKENS and is_better):
            self._latest[end.bit_length()] = _Timing(width, end, seconds / width)

    def tokens_per_s(self, position: int, step_s: float) -> int:
        """Predict the speed of a step from that position, which may take at most that long."""
        width = 0.0
        for _ in range(3):  # a wider step reaches a longer context, where it is slower
            found = _AIM * step_s / self._most_token_s(int(width), position + int(width) + 1)
            width = (width * found) ** 0.5 or found
        return max(1, int(min(width, found) / step_s))

    def _most_token_s(self, width: int, end: int) -> float:
        own = self._latest.get(end.bit_length())
        timings = [own] if own else self._latest.values()
        return min((each.most_token_s(width, end) for each in timings), default=TRIAL_S)
