"""Drafts from the request's own prompt and reply: what followed the latest tokens before.

There is no index to build. For each distance back, 16 bits say which of the latest 16 tokens equal
the token that far before them, the newest in the top bit. A new token shifts one bit into every
distance, which is three vector operations however repetitive the text is. The leading ones are
the length of a match, and the other ones tell of a match that a few differences have interrupted.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from mlx_cache.engine.drafts.drafter import Drafter, Proposal
from mlx_cache.tokens import Tokens

_NUM_BITS = 16
_ALL_BITS = (1 << _NUM_BITS) - 1
_REPLY_ROOM = 1 << 14  # tokens; a longer reply pushes the oldest text out
_MAX_PROMPT_TOKENS = 1 << 18  # only these latest ones are searched, to bound a token's cost
_NUM_OPENING_TOKENS = 4  # the prompt's last ones, which find how earlier replies began
_MAX_CANDIDATES = 48
_NUM_TOKEN_BIASES = 4093  # tokens share them by their remainder

# A candidate's vote. These were fitted to agents' traffic, code and prose.
_LENGTH_POWER = 3.5  # a longer match outvotes many shorter ones
_PER_EARLIER_MATCH = 1.35  # for each equal token before the match's start
_DISTANCE_POWER = -1 / 3  # recent text is repeated more often
_NEAR_LAST_COPY = 3.0  # a copy that skips a line number, or changes a word, goes on close by
_NEAR_TOKENS, _COPY_TOKENS = 24, 4  # what is close by, and how long a match is a copy

# The log-odds that a token is kept, fitted in the same way.
_BASE_ODDS = -4.35
_PER_LOG_LENGTH = 0.87  # a copy that has lasted twice as long is about half as likely to end
_PER_SHARE = 3.65  # of the votes of the candidates that have agreed so far
_PER_LOG_SUPPORT = 0.6  # the number of candidates that agree

# How far one outcome moves the log-odds of the rest of this reply.
_REPLY_LEARNING_RATE = 0.05  # for every token: sampled prose repeats less than an edit does
_TOKEN_LEARNING_RATE = 0.7  # for the same token: copies keep ending at a line's end, say


class LookupDrafter(Drafter):
    """This drafter proposes what followed the earlier places that match the reply's end."""

    def __init__(self, prompt: Tokens) -> None:
        """The prompt is copied. Its negative ids, which stand for pictures, are never proposed."""
        prompt = prompt[-_MAX_PROMPT_TOKENS:]
        self._text = np.empty(len(prompt) + _REPLY_ROOM, np.int32)
        np.maximum(prompt, -1, out=self._text[: len(prompt)], casting="unsafe")
        self._bits = np.zeros(len(self._text), np.uint16)  # by distance, the nearest last
        self._best_bits = self.match_length = 0
        self._num_beyond_bits = 0  # how much longer the longest match is than its bits can say
        self._copy_distance = -_NEAR_TOKENS
        self._bias = 0.0
        self._token_biases = np.zeros(_NUM_TOKEN_BIASES, np.float32)
        self._unchecked: deque[tuple[int, float]] = deque()  # the rest of the last proposal
        self._length = max(0, len(prompt) - _NUM_OPENING_TOKENS)
        for token in self._text[self._length : len(prompt)].tolist():
            self.extend(token)

    @staticmethod
    def nbytes_for(num_prompt_tokens: int) -> int:
        """Return the bytes that a drafter holds for such a prompt, however long the reply gets."""
        num_tokens = min(num_prompt_tokens, _MAX_PROMPT_TOKENS) + _REPLY_ROOM
        return (4 + 2) * num_tokens + 4 * _NUM_TOKEN_BIASES

    @property
    def nbytes(self) -> int:
        return self._text.nbytes + self._bits.nbytes + self._token_biases.nbytes

    def extend(self, token: int) -> None:
        self._learn(token)
        if self._length == len(self._text):
            self._length -= _REPLY_ROOM // 2
            self._text[: self._length] = self._text[-self._length :]
            self._bits[: -self._length] = 0
        bits = self._bits_by_position()
        is_equal = self._text[: self._length] == token
        bits >>= 1
        bits |= is_equal * np.uint16(1 << _NUM_BITS - 1)
        self._best_bits = int(bits.max(initial=0))
        self.match_length = _NUM_BITS - (self._best_bits ^ _ALL_BITS).bit_length()
        is_full = self.match_length == _NUM_BITS
        self._num_beyond_bits = self._num_beyond_bits + 1 if is_full else 0
        self._text[self._length] = token
        self._length += 1

    def propose(self, max_tokens: int) -> Proposal:
        distances, lengths, votes = self._candidates()
        if not (len(distances) and max_tokens):
            return Proposal([], [])
        # A copy that reaches the text's end goes on with what it has copied, as in LZ77.
        steps, back = np.arange(max_tokens), distances[:, None]
        sequels = self._text[self._length - back + steps % back]
        votes_for_first = (sequels[:, :1] == sequels[:, 0]) @ votes
        leader = (votes_for_first + votes / 1000).argmax()
        tokens = sequels[leader]
        agrees = np.logical_and.accumulate(sequels == tokens, axis=1)
        votes_left = np.concatenate([[votes.sum()], votes @ agrees])
        log_odds = (
            _BASE_ODDS
            + self._bias
            + self._token_biases[tokens % _NUM_TOKEN_BIASES]
            + _PER_LOG_LENGTH * np.log(lengths[leader] + self._num_beyond_bits + steps)
            + _PER_SHARE * votes_left[1:] / votes_left[:-1]
            + _PER_LOG_SUPPORT * np.log(agrees.sum(axis=0))
        )
        if lengths[leader] >= _COPY_TOKENS:
            self._copy_distance = int(distances[leader])
        end = np.logical_and.accumulate(tokens >= 0).sum()
        proposal = Proposal(tokens[:end].tolist(), (1 / (1 + np.exp(-log_odds[:end]))).tolist())
        self._unchecked = deque(zip(*proposal, strict=True))
        return proposal

    def _bits_by_position(self) -> NDArray[np.uint16]:
        """Return a view whose entry ``i`` is for the distance from ``text[i]`` to the end."""
        return self._bits[len(self._bits) - self._length :]

    def _candidates(self) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.float64]]:
        """Return the distance, the length and the vote of the best match, and of the latest
        matches that are at least half as long."""
        bits = self._bits_by_position()
        best, least_length = self._best_bits, max(1, self.match_length // 2)
        least_bits = _ALL_BITS ^ (_ALL_BITS >> least_length)
        positions = np.flatnonzero(bits >= least_bits)[-_MAX_CANDIDATES:]
        if len(positions) and bits[positions].max() < best:
            positions[0] = bits.argmax()
        bits, distances = bits[positions], self._length - positions
        lengths = _NUM_BITS - np.frexp(~bits)[1]  # the exponent is the bit length
        votes = (
            lengths**_LENGTH_POWER
            * _PER_EARLIER_MATCH ** (np.bitwise_count(bits) - lengths)
            * distances**_DISTANCE_POWER
        )
        votes[abs(distances - self._copy_distance) <= _NEAR_TOKENS] *= _NEAR_LAST_COPY
        return distances, lengths, votes

    def _learn(self, token: int) -> None:
        """Move the biases by the error of the chance that the last proposal gave this position,
        whether or not that proposal was drafted."""
        if not self._unchecked:
            return
        proposed, chance = self._unchecked.popleft()
        error = (token == proposed) - chance
        self._bias += _REPLY_LEARNING_RATE * error
        self._token_biases[proposed % _NUM_TOKEN_BIASES] += _TOKEN_LEARNING_RATE * error
        if token != proposed:
            self._unchecked.clear()
