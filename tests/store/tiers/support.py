"""Folders and files of the disk tier, and a meter of its work."""

import contextlib
import json
import sys

import xxhash

from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.disk.files import Files
from mlx_cache.store.tiers.disk.index import Index
from tests.store.support import commit, new_store
from tests.support import ROOT


def with_edited_header(data, change):
    """The file with an edited header and a right checksum, as docs/format.md defines it."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header, separators=(",", ":")).encode()
    file = len(text).to_bytes(8, "little") + text + data[end:]
    return file[:37] + xxhash.xxh3_128_hexdigest(file[:37] + file[69:]).encode() + file[69:]


A = list(range(10, 22))


def opened(folder, limit=None):
    return new_store(tiers=[DiskTier(folder, limit)])


def save(folder, tokens, checkpoints=(), limit=None):
    store = opened(folder, limit)
    commit(store, tokens, checkpoints)
    store.close()


class Meter:
    def __init__(self, monkeypatch):
        self.work = self.longest_hold = 0
        connect, locked = Index.__init__, Files.locked

        def counting(index, *args, **keywords):
            connect(index, *args, **keywords)
            index._db.set_progress_handler(self._step, 10)

        @contextlib.contextmanager
        def holding(files):
            with locked(files):
                before = self.work
                yield
                self.longest_hold = max(self.longest_hold, self.work - before)

        monkeypatch.setattr(Index, "__init__", counting)
        monkeypatch.setattr(Files, "locked", holding)

    def _step(self):
        self.work += 1

    def _trace(self, *event):
        self.work += 1
        return self._trace

    def measure(self, action):
        self.work, self.longest_hold, tracer = 0, 0, sys.gettrace()
        sys.settrace(self._trace)
        try:
            action()
        finally:
            sys.settrace(tracer)
        return self.work, self.longest_hold


FIXTURES = ROOT / "tests/store/tiers"
