"""What another version of a library stored. It cannot hit here, so it is evicted first."""

import re
import time
from collections import deque
from importlib import metadata

from mlx_cache.store.tiers.disk.index import Index, IndexRow

_BATCH_SIZE = 64
_LOOK_INTERVAL_S = 60.0


def is_stale(library: str) -> bool:
    """Tell whether a package that the state is keyed by is installed here in another version."""
    for name, version in re.findall(r"(\w[\w.-]*) (\d[^\s,]*)", library):
        if any(each.version != version for each in list(metadata.distributions(name=name))[:1]):
            return True
    return False


def stale_entries(index: Index) -> list[tuple[bytes, int]]:
    """Return each stale entry's key and time of last use, in the order of eviction."""
    return index.made_with([library for library in index.libraries() if is_stale(library)])


class StaleQueue:
    """The stale entries that are still to be evicted.

    Nothing is marked in the index, since what is stale differs between the processes that share
    it. Finding them walks their trees, so that is done only to evict, and once a minute at most.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[bytes, int]] = deque()
        self._next_look = 0.0

    def look_again(self) -> None:
        """Call when a pin has been released, since its entries were passed over."""
        self._next_look = 0.0

    def victims(self, index: Index, used_before: int) -> list[IndexRow]:
        """Return the next few entries to evict, in order. Only inside ``Folder.change``."""
        if time.monotonic() >= self._next_look:
            self._waiting = deque(stale_entries(index))
            self._next_look = time.monotonic() + _LOOK_INTERVAL_S
        while waiting := self._waiting:
            batch = [waiting[at] for at in range(min(_BATCH_SIZE, len(waiting)))]
            # An entry that was used since the look may have gained others that depend on it.
            rows = {(row.key, row.used): row for row in index.rows([key for key, _ in batch])}
            found = [rows[each] for each in batch if each in rows]
            if victims := [row for row in found if not row.pinned and row.used < used_before]:
                return victims
            for _ in batch:
                waiting.popleft()
        return []
