"""Which of a conversation's checkpoints stay when it moves on. It touches no array and no tier."""

import bisect
import threading
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mlx_cache.store.chain import Chain
from mlx_cache.tiers.entry import TOKEN_NBYTES, common_prefix

# Chat templates drop think blocks, and BPE merges again, within this many tokens of the end.
REWRITE_TOKENS = 16
_MAX_TURNS = 32


@dataclass(frozen=True)
class Turn:
    """A finished request: the head of a conversation, until the next turn replaces it."""

    namespace: bytes
    tokens: bytes  # of the prompt and the reply
    prompt_tokens: int
    user_end: int | None = None  # where the last user message ends, if the template shows it


@dataclass(frozen=True)
class Predecessor:
    """The turn that a prompt goes on from."""

    turn: Turn
    shared_tokens: int
    is_certain: bool  # else the prompt may be another question on the same document


@dataclass(frozen=True)
class Retention:
    """What a request knows of its conversation. All values are positions."""

    forks: Collection[int] = ()  # other conversations part here, so it is never dropped
    memory_only: Collection[int] = ()  # saves too few tokens to be worth a write
    keep: Collection[int] = ()  # the last checkpoint at or before each of these stays
    passed: int = 0  # other checkpoints before this stay only as rungs of the ladder
    resumed: int = 0  # mostly the previous reply's end, near which one checkpoint stays
    rung_tokens: int = 0  # see ``ladder``
    # If set, rungs are worth their bytes under pressure too. The new ones lie at these positions.
    cheap_rungs: Collection[int] | None = None
    turn: Turn | None = None
    predecessor: Predecessor | None = None

    def sort_out(self, positions: Sequence[int], end: int) -> tuple[set[int], set[int]]:
        """Of a path's checkpoints, in order: those that stay, and the rungs among the others."""
        kept = {at for at in positions if at >= self.passed or at in self.forks}
        for position in self.keep:
            kept.update(positions[: bisect.bisect_right(positions, position)][-1:])
        # The earliest of the previous reply's last few is the one that was written.
        kept.update([at for at in positions if 0 <= self.resumed - at <= REWRITE_TOKENS][:1])
        return kept, set(ladder(positions, end, self.rung_tokens, kept)) - kept


def ladder(
    positions: Sequence[int], end: int, rung_tokens: int, kept: Collection[int] = ()
) -> list[int]:
    """As few of the ascending positions as let an edit anywhere before ``end`` lose at most
    ``rung_tokens``, or half as many tokens as follow it, if that is more."""
    rungs, above = [], end
    for below, position in reversed(list(zip([0, *positions], positions, strict=False))):
        if position in kept or above - below > max(rung_tokens, (end - above) // 2):
            rungs.append(above := position)
    return rungs[::-1]


class Conversations:
    """The latest turn of each recent conversation."""

    def __init__(self) -> None:
        self._turns: deque[Turn] = deque(maxlen=_MAX_TURNS)
        self._lock = threading.Lock()

    def predecessor(self, prompt: Chain) -> Predecessor | None:
        """The turn that this longer prompt continues, even if it has rewritten that turn's end,
        or all that followed its last user message."""
        with self._lock:
            turns = [
                (common_prefix(turn.tokens, prompt.tokens), turn)
                for turn in self._turns
                if turn.namespace == prompt.namespace
            ]
        if not turns:
            return None
        shared, turn = max(turns, key=lambda t: (t[0], t[0] * TOKEN_NBYTES == len(t[1].tokens)))
        if shared >= prompt.num_tokens:
            return None  # the same prompt again, for another reply
        after_user = shared - turn.user_end if turn.user_end is not None else -1
        is_near_the_end = shared >= turn.prompt_tokens - REWRITE_TOKENS
        is_rewrite = 0 <= after_user <= 2 * REWRITE_TOKENS or (is_near_the_end and after_user > 0)
        if shared >= turn.prompt_tokens or is_rewrite:
            return Predecessor(turn, shared, is_certain=True)
        is_alone = sum(length == shared for length, _ in turns) == 1
        if is_near_the_end and is_alone and shared and turn.user_end is None:
            return Predecessor(turn, shared, is_certain=False)
        return None

    def knows(self, prompt: Chain, num_tokens: int) -> bool:
        """Whether a recent turn began with that many of the prompt's tokens."""
        prefix = prompt.tokens[: num_tokens * TOKEN_NBYTES]
        with self._lock:
            return any(
                t.namespace == prompt.namespace and t.tokens.startswith(prefix) for t in self._turns
            )

    def clear(self) -> None:
        with self._lock:
            self._turns.clear()

    def advance(self, turn: Turn, predecessor: Predecessor | None) -> None:
        with self._lock:
            if predecessor and predecessor.is_certain and predecessor.turn in self._turns:
                self._turns.remove(predecessor.turn)
            self._turns.append(turn)
