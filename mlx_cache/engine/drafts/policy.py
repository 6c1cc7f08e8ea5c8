"""How many tokens to draft. Nothing here reads a clock, so equal requests make equal passes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from mlx_cache.engine.drafts.drafter import MAX_DRAFT_TOKENS, Drafter, Proposal

WAIT_COST = 0.05  # in decode steps: the GPU idles while a token is read and the next pass is built
_LEAST_GAIN = 2 * WAIT_COST  # on prose, waits that promised less than this lost 1% in all
_SURPRISE_LEARNING_RATE = 0.05
# A proposal takes a tenth of a millisecond, which a small model feels. So after this many tokens
# with none kept, one is made only for a match of a few tokens, and in a batch for a long one.
_IDLE_TOKENS, _SHORT_MATCH, _LONG_MATCH = 24, 3, 6
# After this many, and in a batch, the drafters hear of the tokens only several at a time.
_DORMANT_TOKENS, _HEARD_TOKENS = 64, 8


@dataclass(frozen=True)
class PassCosts:
    """A table gives the cost of a pass in decode steps by its width, which counts the token that
    is fed and the drafted ones. A width of 1 costs 1, and no draft is wider than the last point."""

    points: tuple[tuple[int, float], ...]

    def of(self, width: int) -> float:
        """Interpolate between the points. Past the last one, the cost grows with the width."""
        widths, costs = zip(*sorted(({1: 1.0} | dict(self.points)).items()), strict=True)
        return float(np.interp(width, widths, costs)) * max(1.0, width / int(widths[-1]))

    @cached_property
    def of_drafts(self) -> tuple[float, ...]:
        """List the costs of checking 1, 2, 3... drafted tokens, with the wait for the outcome."""
        widest = max((width for width, _ in self.points), default=1)
        return tuple(self.of(width) + WAIT_COST for width in range(2, widest + 1))


class DraftSize(NamedTuple):
    num_tokens: int
    rate: float  # the tokens that the pass is expected to give, for each decode step that it costs


def best_draft_size(
    chances: Sequence[float], costs: PassCosts, least_rate: float = 1.0
) -> DraftSize:
    """Pick the number of tokens with the highest rate. If none beats ``least_rate``, return no
    tokens and that rate."""
    best_num, best_rate, expected = 0, least_rate, 1.0
    reached = accumulate(chances, mul)
    for num, (chance, cost) in enumerate(zip(reached, costs.of_drafts, strict=False), 1):
        expected += chance
        if expected > best_rate * cost:
            best_num, best_rate = num, expected / cost
    return DraftSize(best_num, best_rate)


class Drafts:
    """This holds one reply's drafters, and decides when to draft and from which of them.

    After a plain step the newest token is not known yet. Unless ``is_promising()``, start the next
    step at once, and ``extend`` later. Otherwise wait for the token, ``extend`` and ``choose``.
    After a pass that checked a draft, ``extend`` with each drawn token and ``choose`` again.
    """

    def __init__(
        self, drafters: Sequence[Drafter], costs: PassCosts, end_tokens: Collection[int] = ()
    ) -> None:
        """A draft stops before any of the ``end_tokens``, since the reply stops there."""
        self.drafters, self.costs, self._end_tokens = drafters, costs, frozenset(end_tokens)
        self._proposals: list[Proposal] | None = None  # kept until the next token
        self._is_surprised = False  # the last token was one that no drafter had proposed
        self._gain_after_surprise = 0.0  # a running mean
        self._unheard: list[int] = []
        self._chosen: list[int] = []  # what is left of the latest draft
        self._num_idle = 0  # tokens since a drafted one was last kept

    def extend(self, token: int) -> None:
        """Tell every drafter that the sampler has drawn this token, when it is next asked."""
        self._unheard.append(token)

    def is_promising(self, least_rate: float = 1.0) -> bool:
        """Say whether to wait for the one drawn token that ``extend`` has not been given yet.

        If that token is the first of a proposal, the rest can be drafted. If it is another, the
        gain is taken to be what it has been after this reply's earlier surprises.
        """
        is_dormant = least_rate > 1 or self._num_idle >= _DORMANT_TOKENS
        if is_dormant and 0 < len(self._unheard) < _HEARD_TOKENS:
            return False
        self._hear()
        longest = max((drafter.match_length for drafter in self.drafters), default=0)
        if least_rate > 1:
            return longest >= _LONG_MATCH and bool(self.choose(MAX_DRAFT_TOKENS, least_rate))
        if self._num_idle >= _IDLE_TOKENS and longest < _SHORT_MATCH:
            return False
        proposals, otherwise = self._propose(), self._gain_after_surprise
        gains = [
            chances[0] * self._gain(chances[1:]) + (1 - chances[0]) * otherwise
            for _, chances in proposals
        ]
        return max(gains, default=otherwise) > _LEAST_GAIN

    def choose(self, max_tokens: int, least_rate: float = 1.0) -> list[int]:
        """Return the tokens to draft, once ``extend`` has been given all that were drawn. There
        are none unless they promise over ``least_rate`` tokens for the cost of a decode step."""
        self._hear()
        draft: list[int] = []
        for tokens, chances in self._propose():
            size = best_draft_size(chances[: max(0, max_tokens)], self.costs, least_rate)
            if size.num_tokens:
                draft, least_rate = tokens[: size.num_tokens], size.rate
        self._chosen = draft
        return draft

    def _hear(self) -> None:
        for token in self._unheard:
            self._hear_one(token)
        self._unheard = []

    def _hear_one(self, token: int) -> None:
        self._is_surprised = self._proposals is not None and all(
            each.tokens[:1] != [token] for each in self._proposals
        )
        is_kept = self._chosen[:1] == [token]
        self._chosen, self._num_idle = (
            (self._chosen[1:], 0) if is_kept else ([], self._num_idle + 1)
        )
        self._proposals = None
        for drafter in self.drafters:
            drafter.extend(token)

    def _propose(self) -> list[Proposal]:
        if self._proposals is None:
            proposals = (self._before_end(each.propose(MAX_DRAFT_TOKENS)) for each in self.drafters)
            self._proposals = [each for each in proposals if each.tokens]
            if self._is_surprised:
                gain = max((self._gain(each.chances) for each in self._proposals), default=0.0)
                error = gain - self._gain_after_surprise
                self._gain_after_surprise += _SURPRISE_LEARNING_RATE * error
        return self._proposals

    def _before_end(self, proposal: Proposal) -> Proposal:
        tokens, chances = proposal
        end = min(map(tokens.index, self._end_tokens.intersection(tokens)), default=len(tokens))
        return Proposal(tokens[:end], chances[:end])

    def _gain(self, chances: Sequence[float]) -> float:
        """Return the decode steps that the best draft is expected to save."""
        num_tokens, rate = best_draft_size(chances, self.costs)
        return (rate - 1) * self.costs.of_drafts[num_tokens - 1] if num_tokens else 0.0
