"""Which checkpoints of a conversation stay in the store. Every value is a position."""

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

# Chat templates drop think blocks, and BPE merges again, within this many tokens of the end.
REWRITE_TOKENS = 16


class TurnRelation(Enum):
    """How a prompt is related to an earlier turn with which it shares tokens."""

    NEXT_TURN = "it goes on from that turn, whose end it may have rewritten"
    MAYBE_NEXT_TURN = "it may also be another question on the same document"
    OTHER = "it belongs to another conversation"


def turn_relation(
    shared: int, prompt_end: int, user_end: int | None, *, is_alone: bool
) -> TurnRelation:
    """Relate a prompt to a turn with those ends. ``is_alone``: no other turn shares as much."""
    after_user = shared - user_end if user_end is not None else -1
    is_near_the_end = shared >= prompt_end - REWRITE_TOKENS
    is_rewrite = 0 <= after_user <= 2 * REWRITE_TOKENS or (is_near_the_end and after_user > 0)
    if shared >= prompt_end or is_rewrite:
        return TurnRelation.NEXT_TURN
    if is_near_the_end and is_alone and shared and user_end is None:
        return TurnRelation.MAYBE_NEXT_TURN
    return TurnRelation.OTHER


def sparser_further_back(
    positions: Sequence[int], end: int, gap_tokens: int, kept: Collection[int] = ()
) -> list[int]:
    """Choose as few of the ascending positions as let an edit anywhere before ``end`` lose at most
    ``gap_tokens``, or half as many tokens as follow it, if that is more."""
    chosen, above = [], end
    for below, position in reversed(list(zip([0, *positions], positions, strict=False))):
        if position in kept or above - below > max(gap_tokens, (end - above) // 2):
            chosen.append(above := position)
    return chosen[::-1]


@dataclass(frozen=True)
class Retention:
    """What a commit means for the checkpoints on its path."""

    forks: Collection[int] = ()  # other conversations part here, so it is never dropped
    memory_only: Collection[int] = ()  # saves too few tokens to be worth a write
    keep: Collection[int] = ()  # the last checkpoint at or before each of these stays
    expendable: Collection[int] = ()  # the first to be evicted
    passed: int = 0  # other checkpoints before this are thinned by ``sparser_further_back``
    resumed: int = 0  # mostly the previous reply's end, near which one checkpoint stays
    gap_tokens: int = 0
    # If set, the thinned ones are worth their bytes under pressure too, and these are the new ones.
    cheap_checkpoints: Collection[int] | None = None

    def sort_out(self, positions: Sequence[int], end: int) -> tuple[set[int], set[int]]:
        """Sort a path's ascending checkpoints into those that stay, and those that stay only to
        bound what an edit loses. The others are dropped."""
        kept = {at for at in positions if at >= self.passed or at in self.forks}
        for position in self.keep:
            kept.update(positions[: bisect.bisect_right(positions, position)][-1:])
        # The earliest of the previous reply's last few is the one that was written.
        kept.update([at for at in positions if 0 <= self.resumed - at <= REWRITE_TOKENS][:1])
        return kept, set(sparser_further_back(positions, end, self.gap_tokens, kept)) - kept

    def is_worth_writing(self, position: int) -> bool:
        return position in self.forks or position not in self.memory_only

    def likely_partings(self, end: int) -> set[int]:
        """Return where prompts may part. Window rows behind none of these are evicted first."""
        return {at for at in (end, end - REWRITE_TOKENS, *self.keep, *self.forks) if at <= end}
