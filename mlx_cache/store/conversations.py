"""Telling which earlier turn a prompt goes on from. It touches no array and no tier."""

import threading
from collections import deque
from dataclasses import dataclass

from mlx_cache.store.chain import Chain
from mlx_cache.store.retention import TurnRelation, turn_relation
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, common_prefix

_MAX_TURNS = 32


@dataclass(frozen=True)
class StoredTurn:
    """A finished request: the head of a conversation, until the next turn replaces it."""

    namespace: bytes
    tokens: bytes  # of the prompt and the reply
    prompt_tokens: int
    user_end: int | None = None  # where the last user message ends, if the template shows it


@dataclass(frozen=True)
class Predecessor:
    """The turn that a prompt goes on from."""

    turn: StoredTurn
    shared_tokens: int
    relation: TurnRelation


class Conversations:
    """The latest turn of each recent conversation."""

    def __init__(self) -> None:
        self._turns: deque[StoredTurn] = deque(maxlen=_MAX_TURNS)
        self._lock = threading.Lock()

    def predecessor(self, prompt: Chain) -> Predecessor | None:
        """Return the turn that this longer prompt continues, even if it has rewritten that turn's
        end, or all that followed its last user message."""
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
        is_alone = sum(length == shared for length, _ in turns) == 1
        relation = turn_relation(shared, turn.prompt_tokens, turn.user_end, is_alone=is_alone)
        return None if relation is TurnRelation.OTHER else Predecessor(turn, shared, relation)

    def knows(self, prompt: Chain, num_tokens: int) -> bool:
        """Tell whether a recent turn began with that many of the prompt's tokens."""
        prefix = prompt.tokens[: num_tokens * TOKEN_NBYTES]
        with self._lock:
            return any(
                t.namespace == prompt.namespace and t.tokens.startswith(prefix) for t in self._turns
            )

    def clear(self) -> None:
        with self._lock:
            self._turns.clear()

    def advance(self, turn: StoredTurn, predecessor: Predecessor | None) -> None:
        with self._lock:
            if (
                predecessor
                and predecessor.relation is TurnRelation.NEXT_TURN
                and predecessor.turn in self._turns
            ):
                self._turns.remove(predecessor.turn)
            self._turns.append(turn)
