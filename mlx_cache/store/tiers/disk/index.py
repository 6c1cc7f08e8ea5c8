"""The SQLite index of a cache folder."""

import contextlib
import functools
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlx_cache.store.tiers.base import Label, Origin
from mlx_cache.store.tiers.entry import Entry, Kind, stored_prefixes
from mlx_cache.store.tiers.eviction import FORK_HITS, ORDER_BY, TRANSIENT_HITS

_MAX_TRACES = 2048
_MAX_PARAMETERS = 500
_MAX_ORIGINS = 16

_SCHEMA = f"""
PRAGMA page_size = 1024;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
CREATE TABLE entries (
    key BLOB PRIMARY KEY, kind INTEGER, parent BLOB, start INTEGER, nbytes INTEGER,
    used INTEGER, hits INTEGER, pinned INTEGER, superseded INTEGER,
    model TEXT, preview TEXT, tokens BLOB
) STRICT;
CREATE INDEX tree ON entries (parent, kind, tokens);
CREATE INDEX eviction_order ON entries ({ORDER_BY}) WHERE NOT pinned;
CREATE TABLE traces (trace BLOB) STRICT;
CREATE TABLE total (count INTEGER, nbytes INTEGER) STRICT;
INSERT INTO total VALUES (0, 0);
CREATE TRIGGER added AFTER INSERT ON entries
    BEGIN UPDATE total SET count = count + 1, nbytes = nbytes + new.nbytes; END;
CREATE TRIGGER removed AFTER DELETE ON entries
    BEGIN UPDATE total SET count = count - 1, nbytes = nbytes - old.nbytes; END;
CREATE INDEX pins ON entries (key) WHERE pinned;
CREATE INDEX roots ON entries (parent) WHERE start = 0 AND kind = 0;
CREATE TABLE origins (
    namespace BLOB PRIMARY KEY, model TEXT, library TEXT, dtype TEXT, salt_hash TEXT
) STRICT, WITHOUT ROWID;
CREATE INDEX owners ON origins (model, salt_hash);
CREATE TRIGGER emptied AFTER DELETE ON entries
    WHEN old.start = 0 AND NOT EXISTS (SELECT 1 FROM entries WHERE parent = old.parent)
    BEGIN DELETE FROM origins WHERE namespace = old.parent; END;
"""


class IndexRow(NamedTuple):
    key: bytes
    kind: int
    parent: bytes
    start: int
    nbytes: int
    used: int
    hits: int
    pinned: int
    superseded: int
    model: str
    preview: str
    tokens: bytes

    @property
    def entry(self) -> Entry:
        return Entry(Kind(self.kind), self.parent, self.tokens, self.start)


_ROW_TYPES = tuple(IndexRow.__annotations__.values())


class Index:
    """One connection, shared by threads. Damage shows as a plain ``sqlite3.DatabaseError``."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        uri = path.as_uri() + ("?immutable=1" if read_only else "?mode=rw")
        self._db = sqlite3.connect(
            uri, 2.0, isolation_level=None, check_same_thread=False, uri=True
        )
        self._db.text_factory = lambda raw: raw.decode(errors="replace")
        self._lock = threading.RLock()
        self._run("PRAGMA synchronous = OFF")  # it can be rebuilt
        self._run("PRAGMA secure_delete = ON")  # or a removed prompt's tokens stay in the file

    def fill(self, rows: Iterable[IndexRow]) -> None:
        """Turn an empty database into an index, which counts as complete only at the very end."""
        self._db.executescript(_SCHEMA)
        self.add(rows)
        self._run("PRAGMA user_version = 1")

    def is_complete(self) -> bool:
        """Tell whether the index was finished. Version 0.1's has no ``origins``, so is not."""
        return self._has_table("origins") and self._run("PRAGMA user_version") == [(1,)]

    def is_sound(self) -> bool:
        miscount = """SELECT count(*) - (SELECT count FROM total),
            coalesce(sum(nbytes), 0) - (SELECT nbytes FROM total) FROM entries"""
        return self._run("PRAGMA integrity_check") == [("ok",)] and self._run(miscount) == [(0, 0)]

    def total(self) -> tuple[int, int]:
        """Return how many files there are, and their bytes."""
        rows = self._run("SELECT count, nbytes FROM total")
        _expect(len(rows) == 1 and all(type(value) is int for value in rows[0]))
        return rows[0][0], rows[0][1]

    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        return {key for (key,) in self._run_in("SELECT key FROM entries WHERE key IN ({})", keys)}

    def neighbours(self, block: Entry) -> list[bytes]:
        side = "SELECT tokens FROM entries WHERE parent = ? AND kind = ? AND tokens {} LIMIT 1"
        found = [
            tokens
            for order in ("< ? ORDER BY tokens DESC", ">= ? ORDER BY tokens")
            for (tokens,) in self._run(side.format(order), block.parent, block.kind, block.tokens)
        ]
        _expect(all(type(tokens) is bytes for tokens in found))
        return found

    def checkpoint_lengths(self, blocks: Sequence[Entry]) -> dict[bytes, Iterable[int]]:
        query = """SELECT column1 FROM (VALUES {})
            WHERE EXISTS (SELECT 1 FROM entries WHERE parent = column1 AND kind = 1)"""
        parents = {key for (key,) in self._run_in(query, [b.parent for b in blocks], mark="(?)")}
        return {
            b.parent: stored_prefixes(b.tokens, functools.partial(self._last_checkpoint, b.parent))
            for b in blocks
            if b.parent in parents
        }

    def origins(self, model: str, salt_hash: str) -> dict[bytes, Origin]:
        query = """SELECT namespace, library, dtype FROM origins
            WHERE model = ? AND salt_hash = ? LIMIT ?"""
        rows = self._run(query, model, salt_hash, _MAX_ORIGINS) if self.is_complete() else []
        _expect(all(tuple(map(type, row)) == (bytes, str, str) for row in rows))
        return {namespace: Origin(library, dtype, salt_hash) for namespace, library, dtype in rows}

    def libraries(self) -> list[str]:
        rows = self._run("SELECT DISTINCT library FROM origins")
        _expect(all(type(library) is str for (library,) in rows))
        return [library for (library,) in rows]

    def made_with(self, libraries: Sequence[str]) -> list[tuple[bytes, int]]:
        """Return the key and the time of last use of these libraries' entries, in eviction
        order."""
        query = f"""WITH RECURSIVE below (key) AS (
                SELECT namespace FROM origins WHERE library IN ({", ".join("?" * len(libraries))})
                UNION SELECT entries.key FROM below JOIN entries ON entries.parent = below.key
            ) SELECT key, used FROM entries WHERE key IN below ORDER BY {ORDER_BY}"""
        return self._run(query, *libraries) if libraries else []

    def roots(self) -> list[IndexRow]:
        """Return one first block of each namespace."""
        query = "SELECT * FROM entries WHERE start = 0 AND kind = 0 GROUP BY +parent"
        return _typed(self._run(query))

    def add_origin(self, namespace: bytes, label: Label) -> None:
        values = namespace, label.model, *label.origin
        self._run("INSERT OR REPLACE INTO origins VALUES (?, ?, ?, ?, ?)", *values)

    def notes(self, keys: Sequence[bytes]) -> dict[bytes, str]:
        query = "SELECT key, note FROM notes WHERE key IN ({}) AND json_valid(note)"
        return dict(self._run_in(query, keys)) if self._has_table("notes") else {}

    def put_note(self, key: bytes, text: str, is_lasting: bool, num_kept: int) -> None:
        """Add a note. The table is made here, since an earlier release's index has none."""
        with self._transaction():
            columns = "key BLOB UNIQUE, note TEXT, is_lasting INTEGER"
            self._run(f"CREATE TABLE IF NOT EXISTS notes ({columns}) STRICT")
            self._run("REPLACE INTO notes VALUES (?, ?, ?)", key, text, is_lasting)
            newest = "(SELECT max(rowid) FROM notes)"
            self._run(f"DELETE FROM notes WHERE rowid <= {newest} - ? AND NOT is_lasting", num_kept)

    def remove_notes(self, keys: Sequence[bytes] | None = None) -> None:
        """Remove those notes, or all of them."""
        if keys is None:
            self._run("DROP TABLE IF EXISTS notes")
        elif self._has_table("notes"):
            self._run_in("DELETE FROM notes WHERE key IN ({})", keys)

    def has_any_trace(self, traces: Sequence[bytes]) -> bool:
        return bool(self._run_in("SELECT 1 FROM traces WHERE trace IN ({})", traces))

    def rows(self, keys: Sequence[bytes] | None = None) -> list[IndexRow]:
        if keys is None:
            return _typed(self._run("SELECT * FROM entries"))
        return _typed(self._run_in("SELECT * FROM entries WHERE key IN ({})", keys))

    def pinned_rows(self) -> list[IndexRow]:
        return _typed(self._run("SELECT * FROM entries WHERE pinned"))

    def pinned_nbytes(self) -> int:
        return int(self._run("SELECT total(nbytes) FROM entries WHERE pinned")[0][0])

    def victims(self, used_before: int) -> list[IndexRow]:
        """Return the next few entries to evict, in order."""
        query = f"SELECT * FROM entries WHERE NOT pinned AND used < ? ORDER BY {ORDER_BY} LIMIT 64"
        return _typed(self._run(query, used_before))

    def add(self, rows: Iterable[IndexRow]) -> None:
        with self._transaction():
            for row in rows:
                self._run("DELETE FROM entries WHERE key = ?", row.key)
                self._run(f"INSERT INTO entries VALUES ({', '.join('?' * len(row))})", *row)

    def remove(self, keys: Sequence[bytes], traces: Iterable[bytes] = ()) -> None:
        with self._transaction():
            self._run_in("DELETE FROM entries WHERE key IN ({})", keys)
            self._db.executemany("INSERT INTO traces VALUES (?)", ((trace,) for trace in traces))
            newest = "(SELECT max(rowid) FROM traces)"
            self._run(f"DELETE FROM traces WHERE rowid <= {newest} - ?", _MAX_TRACES)

    def touch(self, keys: Sequence[bytes], used: int, hits: int) -> None:
        changes = f"used = max(used, ?), hits = hits + ? * (kind = {Kind.BLOCK}), superseded = 0"
        self._update(changes, keys, used, hits)

    def supersede(self, keys: Sequence[bytes]) -> None:
        self._update("superseded = hits < ?", keys, FORK_HITS)

    def backdate(self, later_than: int, used: int) -> None:
        with self._transaction():
            self._run("UPDATE entries SET used = ? WHERE used > ?", used, later_than)

    def mark_transient(self, keys: Sequence[bytes]) -> None:
        self._update("hits = CASE hits WHEN 0 THEN ? ELSE hits END", keys, TRANSIENT_HITS)

    def mark_forks(self, keys: Sequence[bytes]) -> None:
        self._update("hits = max(hits, ?), superseded = 0", keys, FORK_HITS)

    def set_pinned(self, keys: Sequence[bytes], pinned: bool) -> None:
        self._update("pinned = ?", keys, int(pinned))

    def compact(self) -> None:
        """Fold the write-ahead log into the database: it counts against the disk limit."""
        self._run("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _has_table(self, name: str) -> bool:
        return bool(self._run("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def _last_checkpoint(self, parent: bytes, at_most: bytes) -> bytes | None:
        query = """SELECT tokens FROM entries WHERE parent = ? AND kind = 1 AND tokens <= ?
            ORDER BY tokens DESC LIMIT 1"""
        tokens: bytes | None = next(iter(self._run(query, parent, at_most)), [None])[0]
        _expect(tokens is None or type(tokens) is bytes)
        return tokens

    def _update(self, changes: str, keys: Sequence[bytes], *values: int) -> None:
        with self._transaction():
            self._run_in(f"UPDATE entries SET {changes} WHERE key IN ({{}})", keys, *values)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _run(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock:
            try:
                return self._db.execute(sql, parameters).fetchall()
            except (UnicodeDecodeError, MemoryError) as error:  # a damaged schema or length
                raise sqlite3.DatabaseError("the index holds nonsense") from error

    def _run_in(
        self, sql: str, keys: Sequence[bytes], *first: object, mark: str = "?"
    ) -> list[Any]:
        rows = []
        for at in range(0, len(keys), _MAX_PARAMETERS):
            batch = keys[at : at + _MAX_PARAMETERS]
            rows += self._run(sql.format(", ".join([mark] * len(batch))), *first, *batch)
        return rows


def is_damage(error: sqlite3.Error) -> bool:
    """Tell whether the index itself is at fault, and not the disk under it or a busy neighbour."""
    outside = ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "PROTOCOL")
    return not getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(outside)


def _typed(rows: list[Any]) -> list[IndexRow]:
    _expect(all(tuple(map(type, row)) == _ROW_TYPES and row[1] in tuple(Kind) for row in rows))
    return [IndexRow(*row) for row in rows]


def _expect(condition: bool) -> None:
    if not condition:
        raise sqlite3.DatabaseError("the index holds nonsense")
