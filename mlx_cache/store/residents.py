"""Finished requests' live arrays, which the next turn takes over without a copy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlx_cache.store.backends import Arrays
from mlx_cache.store.chain import Chain
from mlx_cache.store.tiers.entry import TOKEN_NBYTES

_MAX_RESIDENTS = 16  # each has buffers by the layer, and a lookup scans them all


@dataclass(frozen=True)
class Checkpoint:
    """The state of all the layers that cannot be sliced, at one position."""

    arrays: Arrays
    meta: Mapping[str, Any]


@dataclass(eq=False)
class Resident:
    namespace: bytes
    tokens: bytes
    rows: Arrays  # with whatever spare rows the live cache had
    checkpoint: Checkpoint | None  # after the last of the tokens
    nbytes: int
    used: int


class Residents:
    """The least recently used first."""

    def __init__(self) -> None:
        self.all: list[Resident] = []
        self.max_count = _MAX_RESIDENTS
        self.evictions = 0

    @property
    def nbytes(self) -> int:
        return sum(resident.nbytes for resident in self.all)

    def add(self, resident: Resident) -> None:
        self.all = [*self.all, resident][-self.max_count :]

    def evict(self, count: int) -> None:
        """Drop that many of the oldest, to free their memory."""
        del self.all[:count]
        self.evictions += count

    def drop_continued(self, chain: Chain) -> None:
        """Drop those whose conversation has moved on to this chain."""
        self.all = [
            resident
            for resident in self.all
            if resident.namespace != chain.namespace or not chain.tokens.startswith(resident.tokens)
        ]

    def take(self, chain: Chain, num_tokens: int) -> Resident | None:
        if (taken := self.find(chain, num_tokens)) is not None:
            self.all.remove(taken)
        return taken

    def find(self, chain: Chain, num_tokens: int) -> Resident | None:
        """Return the shortest resident that holds those tokens, unless they are the lesser part of
        it: its own conversation would then lose more than this one gains."""
        wanted = chain.tokens[: num_tokens * TOKEN_NBYTES]
        fitting = [
            resident
            for resident in self.all
            if resident.namespace == chain.namespace
            and len(resident.tokens) <= 2 * len(wanted)
            and resident.tokens.startswith(wanted)
        ]
        return min(fitting, key=lambda resident: len(resident.tokens), default=None)
