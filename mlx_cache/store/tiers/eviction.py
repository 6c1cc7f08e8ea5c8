"""The order in which entries are evicted, in memory and on disk alike.

1. Superseded entries, which a conversation has moved past, go before all others.
2. Then the least recently used. A request touches its whole path with one time, so a block is
   never older than anything that depends on it.
3. Within one request's path: the deepest first, window blocks and checkpoints before their block,
   and an earlier checkpoint before a later one.

On disk, what another version of a library stored goes before all of this: see ``disk/stale.py``.
"""

from typing import Protocol

from mlx_cache.store.tiers.entry import Entry

# Only blocks count their hits. For other entries that number is a mark: a fork is never superseded
# or dropped, and only a transient checkpoint is dropped from the disk. One without a mark may be
# from version 0.1, or from a rebuilt index.
FORK_HITS = 2
TRANSIENT_HITS = -1

# Each term as a column of the disk index, as a value in Python, and whether larger goes first.
_TERMS = (
    ("superseded", lambda item: item.superseded, True),
    ("used", lambda item: item.used, False),
    ("start", lambda item: item.entry.start, True),
    ("kind", lambda item: item.entry.kind, True),
    ("length(tokens)", lambda item: len(item.entry.tokens), False),
)
ORDER_BY = ", ".join(f"{column} DESC" if down else column for column, _, down in _TERMS)


class Evictable(Protocol):
    @property
    def entry(self) -> Entry: ...
    @property
    def used(self) -> int: ...
    @property
    def superseded(self) -> int: ...


def eviction_rank(item: Evictable) -> tuple[int, ...]:
    """Return the item's rank. The lowest is evicted first."""
    return tuple(-value(item) if down else value(item) for _, value, down in _TERMS)
