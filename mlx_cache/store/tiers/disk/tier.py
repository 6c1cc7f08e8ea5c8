"""The disk tier as the store sees it."""

import functools
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO

from mlx_cache.sizes import format_size
from mlx_cache.store.chain import Chain
from mlx_cache.store.tiers.base import (
    MAX_NOTES,
    Label,
    Origin,
    Pin,
    Record,
    Tier,
    TierError,
    file_overhead_nbytes,
)
from mlx_cache.store.tiers.disk import listing, upkeep, verifying
from mlx_cache.store.tiers.disk.files import ENTRY
from mlx_cache.store.tiers.disk.folder import Folder
from mlx_cache.store.tiers.disk.index import Index, IndexRow
from mlx_cache.store.tiers.entry import Entry, Kind
from mlx_cache.store.tiers.eviction import TRANSIENT_HITS
from mlx_cache.store.tiers.format import encode

logger = logging.getLogger("mlx_cache")

_MAX_DEFAULT_LIMIT = 100 * 10**9
_EMPTY_INDEX_NBYTES = 52_000
_NBYTES_A_NOTE = 1 << 16  # of the limit, so that notes take little of it


class DiskTier(Tier):
    """One folder, which any number of models and processes may share under one ``limit``."""

    name = "disk"
    is_local = True

    def __init__(self, cache_dir: str | os.PathLike[str], limit: int | None = None) -> None:
        self.folder = Folder(cache_dir)
        self._limit: int | None = None
        self._is_limit_new = False  # the folder has not been brought down to it yet
        if limit is not None:
            self.set_limit(limit)

    def start(self) -> None:
        """Open the folder, clear up after a crash, and come down to a limit that was given."""
        folder = self.folder
        if folder.files.is_locked():  # its holder does as much, and may be slow to let go
            return
        folder.change(lambda index: None)
        self.enforce_limit()

    def set_limit(self, nbytes: int) -> None:
        """Set the limit. Nothing is evicted for it until the first write, or ``enforce_limit``."""
        self._limit, self._is_limit_new = nbytes, True
        self.capacity_nbytes = max(0, _room_for_entries(nbytes))

    def enforce_limit(self) -> None:
        """Come down to the limit, if one was given and that has not been done yet."""
        self._come_down_to_new_limit(time.time_ns())

    def limit_warning(self) -> str | None:
        """Return what ``start`` would remove, if the folder is more than a tenth over the limit."""
        folder, limit = self.folder, self._limit
        if limit is None or not folder.files.root.is_dir():
            return None
        if (held := folder.read(folder.nbytes)) <= limit * 1.1:
            return None
        lost: Counter[str] = Counter()
        for row in upkeep.prune(folder, max_nbytes=limit - _headroom(limit), dry_run=True):
            lost[row.model] += row.nbytes
        whose = ", ".join(f"{format_size(n)} of {model!r}" for model, n in lost.most_common())
        warning = (
            f"{folder.files.cache_dir} holds {format_size(held)}, and the disk limit of "
            f"{format_size(limit)} is for all models together, so opening it removes about "
            f"{format_size(lost.total())}: {whose}"
        )
        return warning if lost else None

    def fits(self, file_nbytes: Mapping[Entry, int]) -> bool:
        limit, rows = self.folder.read(lambda i: (self._limit_now(i), i.pinned_rows()))
        pinned = {row.entry: row.nbytes for row in rows}
        files = {**file_nbytes, **pinned}
        nbytes = sum(files.values()) + sum(map(file_overhead_nbytes, files))
        return len(files) == len(pinned) or nbytes <= _room_for_entries(limit)

    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        return self.folder.read(lambda index: index.holds(keys))

    def neighbours(self, block: Entry) -> list[bytes]:
        return self.folder.read(lambda index: index.neighbours(block))

    def checkpoint_lengths(self, blocks: Sequence[Entry]) -> dict[bytes, Iterable[int]]:
        return self.folder.read(lambda index: index.checkpoint_lengths(blocks))

    def evicted(self, traces: Sequence[bytes]) -> bool:
        return self.folder.read(lambda index: index.has_any_trace(traces))

    def open(self, entries: Sequence[Entry], token_nbytes: int) -> list[Callable[[], BinaryIO]]:
        return [functools.partial(self.folder.files.open, entry.key) for entry in entries]

    def put(self, records: Sequence[Record], used: int) -> int:
        if self._is_limit_new and records:
            first = records[0]
            if not self.fits({first.entry: first.payload.nbytes}):
                return 0
            self._come_down_to_new_limit(used)
        return self.folder.change(lambda index: self._put(index, records, used))

    def touch(self, entries: Sequence[Entry], used: int, *, hit: bool = False) -> None:
        self.folder.change(lambda index: index.touch(_keys(entries), used, int(hit)))

    def supersede(self, entries: Sequence[Entry]) -> None:
        """Mark entries as the first to evict, unless they are forks."""
        self.folder.change(lambda index: index.supersede(_keys(entries)))

    def mark_forks(self, entries: Sequence[Entry]) -> None:
        """Mark entries from which several conversations resume, so that none may drop them."""
        self.folder.change(lambda index: index.mark_forks(_keys(entries)))

    def mark_transient(self, entries: Sequence[Entry]) -> None:
        """Mark checkpoints that one turn made for the next, so that a later one may drop them."""
        self.folder.change(lambda index: index.mark_transient(_keys(entries)))

    def drop(self, entries: Sequence[Entry]) -> None:
        """Remove those that are transient and not pinned, and supersede the others."""

        def drop(index: Index) -> None:
            rows = [row for row in index.rows(_keys(entries)) if row.hits == TRANSIENT_HITS]
            self.folder.remove(index, [row for row in rows if not row.pinned])
            index.supersede(_keys(entries))

        self.folder.change(drop)

    def discard(self, entry: Entry, *, keep_file: bool = False) -> None:
        def discard(index: Index) -> None:
            # A pin's marker stays, so that the entry is pinned again when it heals.
            if not keep_file:
                self.folder.files.announce([entry.key])
                self.folder.files.remove(entry.key, ENTRY)
            index.remove([entry.key])
            if entry.kind is not Kind.CHECKPOINT and entry.tokens in index.neighbours(entry):
                self.folder.rebuild()  # the row's key and tokens disagree

        self.folder.change(discard)

    def pin(self, pin: bytes, entries: Sequence[Entry]) -> bool:
        """Keep the entries while that pin or another needs them. False if one is missing."""

        def add(index: Index) -> bool:
            keys = _keys(entries)
            if index.holds(keys) != set(keys):
                return False
            self.folder.files.announce(keys)
            for key in keys:
                self.folder.files.add_pins(key, {pin})
            index.set_pinned(keys, True)
            return True

        return self.folder.change(add)

    def unpin(self, pin: bytes) -> bool:
        return upkeep.unpin(self.folder, pin)

    def pins(self) -> list[Pin]:
        paths = self.folder.read(lambda index: listing.pinned_paths(self.folder, index))
        return [listing.describe_pin(pin, path, self.folder) for pin, path in paths.items()]

    def pinned_prompts(self) -> list[tuple[Chain, Label]]:
        """Return the pins that have all their blocks."""
        paths = self.folder.read(lambda index: listing.pinned_paths(self.folder, index))
        found = (listing.pinned_prompt(self.folder, pin, path) for pin, path in paths.items())
        return [prompt for prompt in found if prompt]

    def origins(self, model: str, salt_hash: str) -> dict[bytes, Origin]:
        return self.folder.read(lambda index: index.origins(model, salt_hash))

    def notes(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        return self.folder.read(lambda index: index.notes(keys))

    def put_note(self, key: bytes, text: str, *, is_lasting: bool) -> None:
        """Keep a note. Unless it ``is_lasting``, newer ones will push it out."""

        def put(index: Index) -> None:
            num_kept = min(MAX_NOTES, 16 + self._limit_now(index) // _NBYTES_A_NOTE)
            index.put_note(key, text, is_lasting, num_kept)

        self.folder.change(put)

    def clear(self) -> None:
        upkeep.clear(self.folder)

    def check(self, *, repair: bool = False) -> list[str]:
        return verifying.verify(self.folder, repair=repair)

    def usage(self) -> dict[str, int]:
        return self.folder.read(
            lambda index: {
                "bytes": self.folder.nbytes(index),
                "limit": self._limit_now(index),
                "files": index.total()[0],
                "index_rebuilds": self.folder.rebuilds,
            }
        )

    def close(self) -> None:
        self.folder.close()

    def _come_down_to_new_limit(self, used: int) -> None:
        folder, limit = self.folder, self._limit
        if limit is not None and self._is_limit_new and folder.read(folder.nbytes) > limit:
            if warning := self.limit_warning():
                logger.warning("%s", warning)
            target = limit - _headroom(limit)
            upkeep.shrink(folder, target, used)
            folder.change(lambda index: self._evict(index, target, used))
        self._is_limit_new = False

    def _put(self, index: Index, records: Sequence[Record], used: int) -> int:
        files = self.folder.files
        held = index.holds([key for r in records for key in (r.entry.key, r.entry.parent)])
        rows: list[IndexRow] = []
        unindexed_nbytes = 0
        for record in records:
            entry = record.entry
            if entry.key in held or (entry.start and entry.parent not in held):
                continue
            if entry.kind is not Kind.CHECKPOINT and entry.covered_by(index.neighbours(entry)):
                continue
            if upkeep.is_newer(files, entry.key):
                continue
            head, body = encode(record)
            nbytes = len(head) + body.nbytes + file_overhead_nbytes(entry)
            if not self._make_room(index, unindexed_nbytes + nbytes, used):
                break
            files.announce([entry.key])
            files.write(entry.key, (head, body))
            rows.append(self.folder.row_of(entry, record.label.for_entry(entry), used))
            if not entry.start:
                index.add_origin(entry.parent, record.label)
            held.add(entry.key)
            unindexed_nbytes += nbytes
        index.add(rows)
        for row in rows:
            if row.kind != Kind.CHECKPOINT:
                self._replace_shorter(index, row)
        return sum(row.nbytes for row in rows)

    def _replace_shorter(self, index: Index, row: IndexRow) -> None:
        """Remove the blocks that this one extends. Index it first, so a kill never loses both."""
        entry = row.entry
        for old in index.rows(_keys(entry.replaces(index.neighbours(entry)))):
            if old.pinned:
                self.folder.files.add_pins(row.key, self.folder.files.pins(old.key))
                index.set_pinned([row.key], True)
            index.touch([row.key], old.used, old.hits)
            if old.kind == Kind.WINDOW and old.hits:
                index.mark_forks([row.key])
            self.folder.remove(index, [old])

    def _make_room(self, index: Index, nbytes: int, used: int) -> bool:
        """Evict what was last used before ``used``, until ``nbytes`` more fit. If the pins leave
        no room for them, evict nothing."""
        limit = self._limit_now(index)
        target = limit - _headroom(limit) - nbytes
        if self.folder.nbytes(index) <= target:
            return True
        is_possible = index.pinned_nbytes() + nbytes <= _room_for_entries(limit)
        return is_possible and self._evict(index, target, used)

    def _evict(self, index: Index, target: int, used: int) -> bool:
        if upkeep.evict(self.folder, index, target, used):
            return True
        # Entries from before a clock was set back would otherwise count as in use for good.
        index.backdate(max(used, time.time_ns()), used - 1)
        return upkeep.evict(self.folder, index, target, used)

    def _limit_now(self, index: Index) -> int:
        if self._limit is not None:
            return self._limit
        available = shutil.disk_usage(self.folder.files.root).free + index.total()[1]
        return min(available // 4, _MAX_DEFAULT_LIMIT)


def limit_warning(cache_dir: str | os.PathLike[str], limit: int | None) -> str | None:
    """Return the warning that opening the folder with this limit would log. It removes nothing,
    creates no folder, and reads one row of the index unless there is something to say."""
    tier = DiskTier(cache_dir, limit)
    try:
        return tier.limit_warning()
    except TierError:  # which opening it will report
        return None
    finally:
        tier.close()


def _room_for_entries(limit: int) -> int:
    return limit - _headroom(limit) - _EMPTY_INDEX_NBYTES


def _headroom(limit: int) -> int:
    """Return the bytes to leave for the index's log between two writes."""
    return min(16384 + limit // 64, 4 << 20)


def _keys(entries: Sequence[Entry]) -> list[bytes]:
    return [entry.key for entry in entries]
