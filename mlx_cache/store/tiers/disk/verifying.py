"""Checking a folder's files and its index against each other.

All of it is read and compared without the folder's lock. What looks wrong may only be another
process's write, so it is looked at again under the lock, a batch at a time.
"""

from collections.abc import Sequence

from mlx_cache.store.tiers.base import Label
from mlx_cache.store.tiers.disk import listing, upkeep
from mlx_cache.store.tiers.disk.files import ENTRY, PIN
from mlx_cache.store.tiers.disk.folder import Folder
from mlx_cache.store.tiers.disk.index import Index, IndexRow
from mlx_cache.store.tiers.entry import Entry
from mlx_cache.store.tiers.format import DamagedError, NewerFormatError, Reader


def verify(folder: Folder, *, repair: bool) -> list[str]:
    """Read every file, and check that the index agrees with them. Returns what was wrong."""
    rebuilds = folder.rebuilds
    problems = _Verifier(folder, repair).run()
    if folder.rebuilds > rebuilds:  # which nothing can do without
        problems.insert(0, "the index was unusable, and has been rebuilt from the readable files")
    return problems


class _Verifier:
    def __init__(self, folder: Folder, repair: bool) -> None:
        self._folder, self._files, self._repair = folder, folder.files, repair
        # By key and stamp, so that a file is read again only if it has changed.
        self._verdicts: dict[tuple[bytes, object], tuple[Entry, Label] | Exception] = {}

    def run(self) -> list[str]:
        folder, files, problems = self._folder, self._files, []
        folder.change(lambda _: None)  # which clears up after a writer that died
        keys = folder.read(lambda _: files.scan(ENTRY))
        true_rows = {key: row for key in keys if isinstance(row := self._true_row(key), IndexRow)}
        is_sound = folder.read(Index.is_sound)
        if not is_sound:
            problems.append("the index is damaged")
            if self._repair:
                folder.change(lambda _: folder.rebuild(quiet=True, known=true_rows))
        if not is_sound and not self._repair:
            return problems + [p for key in sorted(keys) if (p := self._damage(key))]
        rows = {row.key: row for row in folder.read(Index.rows)}
        suspects = [
            key
            for key in sorted(keys | rows.keys())
            if key not in rows or key not in true_rows or not _agree(rows[key], true_rows[key])
        ]
        problems += folder.change_in_batches(suspects, self._settle)
        if self._repair:
            upkeep.remove_unused(folder, listing.unreachable(folder.read(Index.rows)))
            markers = folder.read(lambda _: files.scan(PIN))
            folder.change_in_batches([k for k in markers if not files.stamp(k)], self._drop_markers)
        return problems

    def _true_row(self, key: bytes) -> IndexRow | Exception | None:
        """The row that the file calls for, or what is wrong with it. None if it is not there."""
        try:
            if (stamp := self._files.stamp(key)) is None:
                return None
            if (key, stamp) not in self._verdicts:
                self._verdicts[key, stamp] = self._read(key)
            verdict = self._verdicts[key, stamp]
            return verdict if isinstance(verdict, Exception) else self._folder.row_of(*verdict)
        except FileNotFoundError:
            return None
        except OSError as error:
            return error

    def _read(self, key: bytes) -> tuple[Entry, Label] | Exception:
        try:
            with self._files.open(key) as stream:
                header = Reader(stream, key).verify()
        except DamagedError as error:
            return error.with_traceback(None)
        return header.entry, header.label

    def _damage(self, key: bytes) -> str | None:
        found = self._true_row(key)
        is_damaged = isinstance(found, Exception) and not isinstance(found, NewerFormatError)
        return f"{key.hex()}{ENTRY} is damaged: {found}" if is_damaged else None

    def _settle(self, index: Index, keys: Sequence[bytes]) -> list[str]:
        """Return what is really wrong with these entries, now that nobody is changing them."""
        rows, problems = {row.key: row for row in index.rows(keys)}, []
        for key in keys:
            row, true, name = rows.get(key), self._true_row(key), f"{key.hex()}{ENTRY}"
            if damage := self._damage(key):
                problems.append(damage + ". A pin needed it" * bool(row and row.pinned))
            elif not isinstance(true, IndexRow):
                if row is None:
                    continue
                problems.append(f"{name} is in the index, but missing")
            elif row is None:
                problems.append(f"{name} is not in the index")
            elif not _agree(row, true):
                problems.append(f"{name} and its index row disagree")
                true = true._replace(used=row.used, hits=row.hits)
            else:
                continue
            if self._repair:
                self._files.announce([key])
                if damage:
                    self._files.remove(key, ENTRY)
                index.remove([key])
                index.add([true] if isinstance(true, IndexRow) else [])
        return problems

    def _drop_markers(self, _: Index, keys: Sequence[bytes]) -> list[bytes]:
        """Remove the pin markers of entries that are gone."""
        gone = [key for key in keys if not self._files.stamp(key)]
        for key in gone:
            self._files.remove(key, PIN)
        return gone


def _agree(row: IndexRow, true: IndexRow) -> bool:
    """Tell whether two rows agree in all that a file can tell."""
    return row._replace(used=true.used, hits=true.hits, superseded=true.superseded) == true
