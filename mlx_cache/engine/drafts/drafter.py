"""What every source of drafts offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

MAX_DRAFT_TOKENS = 31  # with the token that is fed, one tile of Metal's matmul


class Proposal(NamedTuple):
    """A guess at the next tokens. ``chances[i]`` is the chance that ``tokens[i]`` is kept if all
    before it were."""

    tokens: list[int]
    chances: list[float]


class Drafter(ABC):
    """A drafter guesses how one reply goes on. A wrong guess costs time and changes no answer."""

    match_length = 1 << 30  # how many of the latest tokens its next guess rests on, if it matches

    @abstractmethod
    def extend(self, token: int) -> None:
        """Take note that the sampler has drawn this token."""

    @abstractmethod
    def propose(self, max_tokens: int) -> Proposal:
        """Guess up to ``max_tokens`` tokens that follow those given to ``extend``."""
