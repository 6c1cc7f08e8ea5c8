"""Drafts from a text that the reply is expected to follow: a stored reply, or a prediction."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from mlx_cache.engine.drafts.drafter import Drafter, Proposal
from mlx_cache.tokens import Tokens

_SURE_TOKENS = 4  # a match this long is no accident
_LONG_TOKENS = 8  # all matches from this length on share one record
_BITS_PER_TOKEN = 4  # one equal token finds a place within 16 tokens, and two within 256
_MAX_PLACES = 256  # the nearest ones on each side are compared, to bound a token's cost

# The chance that a match goes on, by its length, until this reply's own record outweighs it.
_FIRST_CHANCES = (0.3, 0.3, 0.4, 0.5, 0.65, 0.8, 0.85, 0.9)
_FIRST_WEIGHTS = (2, 2, 2, 2, 3, 3, 3, 3)  # as so many tokens
_LIKELY_LONG, _UNLIKELY_LONG = (0.97, 10), (0.8, 3)  # a long match's chance and weight
_MAX_WEIGHT = 100  # older outcomes fade, so that confidence can come back


class FollowingDrafter(Drafter):
    """This drafter proposes a text from its start, and finds its place again after a difference."""

    def __init__(self, expected: Tokens | Sequence[int], *, is_likely: bool = True) -> None:
        """The text ends before its first negative id, which stands for a picture. One that is not
        likely, such as another sample of this reply, has to match for a while to be trusted."""
        tokens = np.asarray(expected, np.int64)
        self._expected = tokens[np.logical_and.accumulate(tokens >= 0)]
        self._has_appeared = np.zeros(len(self._expected), bool)
        self._latest: deque[int] = deque(maxlen=_LONG_TOKENS)  # the newest first
        self._position = 0  # of the token that is expected next
        self._sure_position = 0  # where the last sure match ended
        self.match_length = _LONG_TOKENS if is_likely else 0
        chance, weight = _LIKELY_LONG if is_likely else _UNLIKELY_LONG
        self._chances, self._weights = [*_FIRST_CHANCES, chance], [*_FIRST_WEIGHTS, weight]

    @property
    def num_accepted(self) -> int:
        """Count the expected tokens that the reply has followed, drafted or not."""
        return int(self._has_appeared.sum())

    @property
    def num_rejected(self) -> int:
        """Count the expected tokens that the reply has not followed, or has not reached."""
        return len(self._expected) - self.num_accepted

    def extend(self, token: int) -> None:
        self._latest.appendleft(token)
        is_expected = token in self._expected[self._position : self._position + 1].tolist()
        length = self.match_length
        self._weights[length] = min(self._weights[length] + 1, _MAX_WEIGHT)
        self._chances[length] += (is_expected - self._chances[length]) / self._weights[length]
        if is_expected:
            self._position, self.match_length = self._position + 1, min(length + 1, _LONG_TOKENS)
        else:
            self._position, self.match_length = self._find_place()
        if self.match_length >= _SURE_TOKENS:
            self._sure_position = self._position
            self._has_appeared[max(0, self._position - self.match_length) : self._position] = True

    def propose(self, max_tokens: int) -> Proposal:
        tokens = self._expected[self._position : self._position + max_tokens].tolist()
        lengths = range(self.match_length, self.match_length + len(tokens))
        return Proposal(tokens, [self._chances[min(each, _LONG_TOKENS)] for each in lengths])

    def _find_place(self) -> tuple[int, int]:
        """Return the position after the best match of the latest tokens, and that match's length.
        If none is long enough for its distance, the newest token is taken for a replacement."""
        ends = np.flatnonzero(self._expected == self._latest[0])
        middle = int(ends.searchsorted(self._sure_position))
        ends = ends[max(0, middle - _MAX_PLACES) : middle + _MAX_PLACES]
        behind = ends[:, None] - np.arange(len(self._latest))
        is_equal = (self._expected.take(behind, mode="clip") == self._latest) & (behind >= 0)
        lengths = np.logical_and.accumulate(is_equal, axis=1).sum(axis=1)
        ahead = ends - self._sure_position
        distances = np.maximum(ahead, -16 * ahead)  # a reply seldom goes back
        evidence = _BITS_PER_TOKEN * lengths - np.log2(1 + distances)
        if evidence.max(initial=0) <= 0:
            return self._position + 1, 0
        best = evidence.argmax()
        return int(ends[best]) + 1, int(lengths[best])
