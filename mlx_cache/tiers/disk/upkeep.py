"""Looking after a whole folder: eviction, listing, pruning and verifying."""

import sqlite3
import time
from dataclasses import dataclass

from mlx_cache.tiers.disk.files import ENTRY, PIN, Files
from mlx_cache.tiers.disk.folder import Folder
from mlx_cache.tiers.disk.index import Index, Row
from mlx_cache.tiers.entry import Kind
from mlx_cache.tiers.eviction import eviction_rank
from mlx_cache.tiers.format import DamagedError, Header, NewerFormatError, Reader


@dataclass(frozen=True)
class StoredPrompt:
    """A path from a root to a leaf. ``bytes`` counts what it shares with others too."""

    model: str
    tokens: int
    bytes: int
    age_s: float
    hits: int
    pinned: bool
    preview: str


def evict(folder: Folder, index: Index, target_nbytes: int, used_before: int) -> bool:
    """Remove unpinned entries, leaves first, until the folder is no larger than the target."""
    while (excess := folder.nbytes(index) - target_nbytes) > 0:
        victims = []
        for row in index.victims(used_before):
            victims.append(row)
            if (excess := excess - row.nbytes) <= 0:
                break
        if not victims:
            return False
        folder.remove(index, victims, evicted=True)
        if index.victims(used_before)[:1] == victims[:1]:
            raise sqlite3.DatabaseError("a row cannot be removed")
        index.compact()
    return True


def stored_prompts(rows: list[Row]) -> list[StoredPrompt]:
    """The most recently used first."""
    blocks = {row.key: row for row in rows if row.kind == Kind.BLOCK}
    attached: dict[bytes, list[Row]] = {}
    for row in rows:
        if row.kind != Kind.BLOCK:
            attached.setdefault(row.parent, []).append(row)
    path_nbytes: dict[bytes, int] = {}
    for row in sorted(blocks.values(), key=lambda row: row.start):
        own = [c for c in attached.get(row.parent, ()) if row.tokens.startswith(c.tokens)]
        path_nbytes[row.key] = path_nbytes.get(row.parent, 0) + sum(r.nbytes for r in (row, *own))
    parents, now = {row.parent for row in blocks.values()}, time.time_ns()
    return [
        StoredPrompt(
            row.model,
            row.entry.end,
            path_nbytes[row.key],
            max(0.0, (now - row.used) / 1e9),
            row.hits,
            bool(row.pinned),
            row.preview,
        )
        for row in sorted(blocks.values(), key=lambda row: -row.used)
        if row.key not in parents
    ]


def prune(
    folder: Folder,
    *,
    max_nbytes: int | None = None,
    max_age_s: float | None = None,
    model: str | None = None,
    pinned_too: bool = False,
    dry_run: bool = False,
) -> list[Row]:
    """Remove the entries of that model and over that age, and then evict down to that size."""

    def choose(index: Index) -> list[Row]:
        rows = [row for row in index.rows() if pinned_too or not row.pinned]
        rows.sort(key=lambda row: (row.pinned, eviction_rank(row)))
        cutoff = float("inf") if max_age_s is None else time.time_ns() - max_age_s * 1e9
        is_filtered = max_age_s is not None or model is not None
        chosen = {
            r.key: r for r in rows if is_filtered and r.used < cutoff and model in (None, r.model)
        }
        if max_nbytes is not None:
            nbytes = folder.nbytes(index) - sum(row.nbytes for row in chosen.values())
            for row in rows:
                if row.key not in chosen and nbytes > max_nbytes:
                    chosen[row.key], nbytes = row, nbytes - row.nbytes
        return list(chosen.values())

    def remove(index: Index) -> list[Row]:
        folder.remove(index, rows := choose(index), evicted=max_nbytes is not None)
        return rows

    return folder.read(choose) if dry_run else folder.change(remove)


def clear(folder: Folder) -> list[Row]:
    """Remove every entry, pinned or not, and leave no token in the index's free pages."""

    def clear(index: Index) -> list[Row]:
        rows, files = index.rows(), folder.files
        folder.remove(index, rows)
        for key in files.scan(ENTRY) | files.scan(PIN):
            if not is_newer(files, key):
                files.remove(key, ENTRY, PIN)
        folder.rebuild(quiet=True)
        return rows

    return folder.change(clear)


def verify(folder: Folder, *, repair: bool) -> list[str]:
    """Read every file, and check that the index agrees with them. Returns what was wrong."""
    files, rebuilds = folder.files, folder.rebuilds
    # Reading takes long, so it runs without the lock; only what looks wrong is read again under it.
    sound = {
        key: h for key in folder.read(lambda _: files.scan(ENTRY)) if (h := _sound(files, key))
    }

    def reconcile(index: Index) -> list[str]:
        problems = []
        if not index.is_sound():
            problems.append("the index is damaged")
        rows = {} if problems else {row.key: row for row in index.rows()}
        on_disk = {}
        for key in sorted(files.scan(ENTRY)):
            try:
                header = sound.get(key) or _read(files, key)
                on_disk[key] = folder.row_of(header.entry, header.label)
            except NewerFormatError:
                continue
            except (DamagedError, OSError) as error:
                problems.append(f"{key.hex()}{ENTRY} is damaged: {error}")
                rows.pop(key, None)
                if repair:
                    files.remove(key, ENTRY)
        for key in sorted(rows.keys() - on_disk.keys()):
            problems.append(f"{key.hex()}{ENTRY} is in the index, but missing")
        mended = []
        for key, true in on_disk.items():
            row = rows.get(key)
            mended.append(true if row is None else true._replace(used=row.used, hits=row.hits))
            if row is None:
                problems.append(f"{key.hex()}{ENTRY} is not in the index")
            elif row._replace(superseded=0) != mended[-1]:
                problems.append(f"{key.hex()}{ENTRY} and its index row disagree")
        if repair:
            if problems:
                index = folder.rebuild(quiet=True)
                index.add(row for row in mended if row.key in rows)
            folder.remove(index, _unreachable(mended))
            for key in files.scan(PIN) - on_disk.keys():
                files.remove(key, PIN)
        return problems

    problems = folder.change(reconcile)
    if folder.rebuilds > rebuilds:  # which nothing can do without
        problems.insert(0, "the index was unusable, and has been rebuilt from the readable files")
    return problems


def is_newer(files: Files, key: bytes) -> bool:
    try:
        with files.open(key) as stream:
            Reader(stream, key)
    except (DamagedError, OSError) as error:
        return isinstance(error, NewerFormatError)
    return False


def _read(files: Files, key: bytes) -> Header:
    with files.open(key) as stream:
        return Reader(stream, key).verify()


def _sound(files: Files, key: bytes) -> Header | None:
    try:
        return _read(files, key)
    except (DamagedError, OSError):
        return None


def _unreachable(rows: list[Row]) -> list[Row]:
    """Entries below a block that is gone. No fault: they serve again if that block heals."""
    children: dict[bytes, list[Row]] = {}
    reached, lost = set(), []
    for row in sorted(rows, key=lambda row: (row.start, row.kind)):
        siblings = children.setdefault(row.parent, [])
        is_covered = row.kind == Kind.BLOCK or any(
            b.tokens.startswith(row.tokens) for b in siblings
        )
        if not is_covered or (row.start and row.parent not in reached):
            lost.append(row)
        elif row.kind == Kind.BLOCK:
            reached.add(row.key)
            siblings.append(row)
    return lost
