"""Removing entries and pins from a folder.

What is to go is chosen without the folder's lock, and removed a batch at a time, so that an
engine which shares the folder never waits long.
"""

import sqlite3
import time
from collections.abc import Collection, Sequence

from mlx_cache.store.tiers.disk.files import ENTRY, PIN, Files
from mlx_cache.store.tiers.disk.folder import Folder
from mlx_cache.store.tiers.disk.index import Index, IndexRow
from mlx_cache.store.tiers.disk.stale import stale_entries
from mlx_cache.store.tiers.eviction import eviction_rank
from mlx_cache.store.tiers.format import DamagedError, NewerFormatError, Reader


def evict(folder: Folder, index: Index, target_nbytes: int, used_before: int) -> bool:
    """Remove unpinned entries, leaves first, until the folder is no larger than the target."""
    while folder.nbytes(index) > target_nbytes:
        if not _evict_some(folder, index, target_nbytes, used_before):
            return False
    return True


def shrink(folder: Folder, target_nbytes: int, used_before: int) -> None:
    """Evict down to the target a batch at a time, for a caller that does not hold the lock."""
    while folder.change(lambda index: _evict_some(folder, index, target_nbytes, used_before)):
        folder.give_way()


def prune(
    folder: Folder,
    *,
    max_nbytes: int | None = None,
    max_age_s: float | None = None,
    model: str | None = None,
    among: Collection[bytes] | None = None,
    pinned_too: bool = False,
    dry_run: bool = False,
) -> list[IndexRow]:
    """Remove the entries that are of that model, over that age and among those keys, and then
    evict down to that size."""
    rows, nbytes = folder.read(lambda index: (index.rows(), folder.nbytes(index)))
    rows = [row for row in rows if pinned_too or not row.pinned]
    stale = dict(folder.read(stale_entries))
    rows.sort(key=lambda row: (row.pinned, row.key not in stale, eviction_rank(row)))
    cutoff = float("inf") if max_age_s is None else time.time_ns() - max_age_s * 1e9
    is_filtered = (max_age_s, model, among) != (None, None, None)
    chosen = {
        row.key: row
        for row in (rows if is_filtered else ())
        if row.used < cutoff and model in (None, row.model) and (among is None or row.key in among)
    }
    if max_nbytes is not None:
        nbytes -= sum(row.nbytes for row in chosen.values())
        for row in rows:
            if row.key not in chosen and nbytes > max_nbytes:
                chosen[row.key], nbytes = row, nbytes - row.nbytes
    rows = list(chosen.values())
    return rows if dry_run else remove_unused(folder, rows, evicted=max_nbytes is not None)


def remove_unused(
    folder: Folder, rows: Sequence[IndexRow], *, evicted: bool = False
) -> list[IndexRow]:
    """Remove those of the entries that nobody has used or pinned since their rows were read. A
    pin's note goes with it, and all notes go with the folder's last entry."""

    def remove(index: Index, batch: Sequence[IndexRow]) -> list[IndexRow]:
        now = {row.key: (row.used, row.pinned) for row in index.rows([row.key for row in batch])}
        unused = [row for row in batch if now.get(row.key) == (row.used, row.pinned)]
        pins = {pin for row in unused if row.pinned for pin in folder.files.pins(row.key)}
        folder.remove(index, unused, evicted=evicted)
        index.remove_notes(list(pins) if index.total()[0] else None)
        return unused

    return folder.change_in_batches(rows, remove)


def clear(folder: Folder) -> list[IndexRow]:
    """Remove every entry, pinned or not, and leave no token in the index's free pages."""

    def clear_the_rest(index: Index) -> list[IndexRow]:
        rows, files = index.rows(), folder.files
        folder.remove(index, rows)
        for key in files.scan(ENTRY) | files.scan(PIN):
            if not is_newer(files, key):
                files.remove(key, ENTRY, PIN)
        folder.rebuild(quiet=True)
        return rows

    return prune(folder, max_age_s=-float("inf"), pinned_too=True) + folder.change(clear_the_rest)


def unpin(folder: Folder, pin: bytes) -> bool:
    """Release the pin, remove its note, and return whether there was one."""
    files = folder.files
    # A marker outlasts a damaged entry, so the index does not know them all.
    marked = folder.read(lambda _: {key for key in files.scan(PIN) if pin in files.pins(key)})

    def release(index: Index) -> bool:
        # Since the scan, a longer block may have taken over the pin of the last one.
        keys = marked | {row.key for row in index.pinned_rows()}
        needed = {key: pins for key in keys if pin in (pins := files.pins(key))}
        files.announce(needed)
        for key, pins in needed.items():
            if others := pins - {pin}:
                files.write(key, sorted(others), PIN)
            else:
                index.set_pinned([key], False)
                files.remove(key, PIN)
        index.remove_notes([pin])
        return bool(needed)

    found = folder.change(release)
    folder.stale.look_again()
    return found


def is_newer(files: Files, key: bytes) -> bool:
    try:
        with files.open(key) as stream:
            Reader(stream, key)
    except (DamagedError, OSError) as error:
        return isinstance(error, NewerFormatError)
    return False


def _evict_some(folder: Folder, index: Index, target_nbytes: int, used_before: int) -> bool:
    """Evict one batch. Return False if nothing has to go, or nothing can."""
    excess, victims = folder.nbytes(index) - target_nbytes, []
    if excess <= 0:
        return False
    for row in folder.stale.victims(index, used_before) or index.victims(used_before):
        if excess <= 0:
            break
        victims.append(row)
        excess -= row.nbytes
    if victims:
        folder.remove(index, victims, evicted=True)
        if index.holds([victims[0].key]) or index.victims(used_before)[:1] == victims[:1]:
            raise sqlite3.DatabaseError("a row cannot be removed")
        index.compact()
    return bool(victims)
