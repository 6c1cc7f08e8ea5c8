"""A folder's files and its index, kept in agreement through crashes, damage and deletion."""

import contextlib
import errno
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from mlx_cache.store.tiers.base import Label, TierError
from mlx_cache.store.tiers.disk.files import ENTRY, LOCK_POLL_S, PIN, Files
from mlx_cache.store.tiers.disk.index import Index, IndexRow, is_damage
from mlx_cache.store.tiers.disk.stale import StaleQueue
from mlx_cache.store.tiers.entry import Entry, Kind
from mlx_cache.store.tiers.format import DamagedError, NewerFormatError, Reader

logger = logging.getLogger("mlx_cache")
T = TypeVar("T")
Item = TypeVar("Item")

_BATCH_SIZE = 128


class Folder:
    """A cache folder. All access is by ``read`` and ``change``, which raise only ``TierError``."""

    def __init__(self, cache_dir: str | os.PathLike[str]) -> None:
        self.files = Files(cache_dir)
        self.rebuilds = 0
        self.stale = StaleQueue()
        self._index: Index | None = None
        self._identity: int | None = None
        self._changing, self._opening = threading.Lock(), threading.Lock()

    def read(self, query: Callable[[Index], T]) -> T:
        """Run a query on the index. It takes the folder's lock only to rebuild the index."""
        with contextlib.suppress(OSError, sqlite3.Error):
            if (index := self._current()) is not None:
                return query(index)
        try:
            return self.change(query)
        except TierError:
            with contextlib.suppress(OSError, sqlite3.Error):
                if self._index is not None:  # it has been opened read-only
                    return query(self._index)
            raise

    def change(self, action: Callable[[Index], T]) -> T:
        """Run ``action`` as the folder's only writer; again, on a new index, if it meets damage."""
        try:
            with self._changing, self.files.locked():
                try:
                    return self._apply(self._current() or self.rebuild(), action)
                except sqlite3.Error as error:
                    if not is_damage(error):
                        raise
                return self._apply(self.rebuild(), action)
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "errno", None) in (errno.EROFS, errno.EACCES, errno.EPERM):
                self._connect_read_only()
            cause = getattr(error, "strerror", None) or error
            raise TierError(f"cannot use {self.files.cache_dir}: {cause}") from error

    def change_in_batches(
        self, items: Sequence[Item], action: Callable[[Index, Sequence[Item]], list[T]]
    ) -> list[T]:
        """Run ``action`` on a few of the items at a time, and let other writers in between."""
        results: list[T] = []
        for at in range(0, len(items), _BATCH_SIZE):
            if at:
                self.give_way()
            batch = items[at : at + _BATCH_SIZE]
            results += self.change(lambda index: action(index, batch))  # noqa: B023
        return results

    def give_way(self) -> None:
        """Pause, since ``flock`` has no queue, and whoever waits must have time to try again."""
        time.sleep(2 * LOCK_POLL_S)

    def rebuild(
        self, *, quiet: bool = False, known: Mapping[bytes, IndexRow] | None = None
    ) -> Index:
        """Index the files anew, from their headers unless their rows are ``known``. Only inside
        ``change``."""
        was_open = self._index is not None
        keys = self.files.scan(ENTRY)
        pins = self.files.scan(PIN)  # one may have been made since the known rows were read
        rows = {k: r._replace(pinned=int(k in pins)) for k, r in (known or {}).items() if k in keys}
        rows |= {row.key: row for row in self._rows_of(sorted(keys - rows.keys()))}
        if (keys or was_open) and not quiet:
            self.rebuilds += 1
            logger.warning(
                "the index in %s was deleted, damaged or outdated; rebuilt it from %d files",
                self.files.cache_dir,
                len(rows),
            )
        for key in sorted(rows, key=lambda key: -rows[key].start):
            row = rows[key]
            if (parent := rows.get(row.parent)) and parent.used < row.used:
                rows[parent.key] = parent._replace(used=row.used)
        self.files.remove_leftover()
        with self._opening:
            self.close()
            self.files.new_index()
            index = Index(self.files.index)
            index.fill(rows.values())
            self._index, self._identity = index, self.files.index_identity()
        for root in index.roots():
            if label := self.label(root.key):
                index.add_origin(root.parent, label)
        return index

    def label(self, key: bytes) -> Label | None:
        """Return the label in the entry's header, if that can be read."""
        try:
            with self.files.open(key) as stream:
                return Reader(stream, key).header.label
        except (DamagedError, OSError):
            return None

    def remove(self, index: Index, rows: Sequence[IndexRow], *, evicted: bool = False) -> None:
        """Remove entries for good. Only inside ``change``."""
        keys = [row.key for row in rows]
        self.files.announce(keys)
        blocks = [row.entry for row in rows if evicted and row.kind == Kind.BLOCK]
        index.remove(keys, [trace for block in blocks for trace in block.traces()])
        for key in keys:
            self.files.remove(key, ENTRY, PIN)

    def row_of(self, entry: Entry, label: Label, used: int | None = None) -> IndexRow:
        """Return the index row for a file that exists."""
        key, status = entry.key, os.lstat(self.files.path(entry.key))
        pinned = int(os.path.lexists(self.files.path(key, PIN)))
        place = (key, int(entry.kind), entry.parent, entry.start, status.st_size)
        use = (used or status.st_mtime_ns, 0, pinned, 0)
        return IndexRow(*place, *use, label.model, label.preview, entry.tokens)

    def nbytes(self, index: Index) -> int:
        return index.total()[1] + self.files.overhead_nbytes()

    def close(self) -> None:
        index, self._index = self._index, None
        if index is not None:
            index.close()

    def _apply(self, index: Index, action: Callable[[Index], T]) -> T:
        if unsettled := self.files.announced():  # the last writer died or failed midway
            self.files.remove_leftover()
            index.remove(list(set(unsettled) - {r.key for r in self._rows_of(unsettled)}))
            index.add(list(self._rows_of(sorted(set(unsettled) - index.holds(unsettled)))))
            pinned = {key for key in unsettled if os.path.lexists(self.files.path(key, PIN))}
            index.set_pinned(list(pinned), True)
            index.set_pinned(list(set(unsettled) - pinned), False)
            self.files.settle()
        result = action(index)
        self.files.settle()
        (self._index or index).compact()
        return result

    def _current(self) -> Index | None:
        """Return the index that the folder has now, if it has a complete one."""
        with self._opening:
            identity = self.files.index_identity()
            if identity is None:
                return None
            if self._index is None or identity != self._identity:
                index = Index(self.files.index)
                if not index.is_complete():
                    index.close()
                    return None
                self.close()
                self._index, self._identity = index, identity
            return self._index

    def _connect_read_only(self) -> None:
        if self._index is None:
            with contextlib.suppress(OSError, sqlite3.Error):
                self._identity = self.files.index_identity()
                self._index = Index(self.files.index, read_only=True)

    def _rows_of(self, keys: Sequence[bytes]) -> Iterator[IndexRow]:
        """Yield a row for each file with a sound header, and remove those with a damaged one."""
        for key in keys:
            try:
                with self.files.open(key) as stream:
                    header = Reader(stream, key).header
                yield self.row_of(header.entry, header.label)
            except (NewerFormatError, OSError):
                continue
            except DamagedError:
                self.files.remove(key, ENTRY)
