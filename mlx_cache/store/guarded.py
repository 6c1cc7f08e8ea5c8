"""A tier as the store uses it: each fault becomes a counted, logged miss."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO, TypeVar

from mlx_cache.store.tiers.base import Catalog, Tier, TierError
from mlx_cache.store.tiers.entry import Entry

logger = logging.getLogger("mlx_cache")
T = TypeVar("T")


class GuardedTier(Catalog):
    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.name, self.is_local = tier.name, tier.is_local  # type: ignore[misc]
        self.faults = 0

    def attempt(self, call: Callable[[], T], otherwise: T) -> T:
        try:
            return call()
        except TierError as error:
            self.faults += 1
            level = logging.WARNING if self.faults == 1 else logging.DEBUG
            logger.log(level, "going on without the %s cache: %s", self.name, error)
            return otherwise

    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        return self.attempt(lambda: self.tier.holds(keys), set()) if keys else set()

    def neighbours(self, block: Entry) -> list[bytes]:
        return self.attempt(lambda: self.tier.neighbours(block), [])

    def checkpoint_lengths(self, blocks: Sequence[Entry]) -> dict[bytes, Iterable[int]]:
        return self.attempt(lambda: self.tier.checkpoint_lengths(blocks), {})

    def evicted(self, traces: Sequence[bytes]) -> bool:
        return self.attempt(lambda: self.tier.evicted(traces), False)

    def fits(self, file_nbytes: Mapping[Entry, int]) -> bool:
        return self.attempt(lambda: self.tier.fits(file_nbytes), False)

    def open(self, entries: Sequence[Entry], token_nbytes: int) -> list[Callable[[], BinaryIO]]:
        """Open the entries' files. Return none if the tier cannot be reached."""
        return self.attempt(lambda: self.tier.open(entries, token_nbytes), [])

    def discard(self, entry: Entry, *, keep_file: bool) -> None:
        self.attempt(lambda: self.tier.discard(entry, keep_file=keep_file), None)
