"""Small facts about how stored prompts were rendered, so that later ones are rendered alike."""

import contextlib
import functools
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from mlx_cache.store.memory import Memory
from mlx_cache.store.tiers.base import MAX_NOTES
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.writer import DiskWriter

_MAX_CHARACTERS = 1024


def note_key(*parts: Any) -> bytes:
    return xxhash.xxh3_128_digest(json.dumps(parts, default=repr).encode())


class Notes:
    """JSON values by key, in memory and in the disk's index. They must hold no text of a prompt,
    since they outlive its entries. The oldest are forgotten, and a lost one costs a miss."""

    def __init__(self, disk: DiskWriter | None = None) -> None:
        self._disk = disk
        self._recent: dict[bytes, str] = {}  # the oldest first
        self._lasting: dict[bytes, str] = {}
        self._lock = threading.Lock()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, Any]:
        with self._lock:
            found = {k: t for k in keys if (t := self._recent.get(k) or self._lasting.get(k))}
        missing = [key for key in keys if key not in found]
        if missing and (disk := self._disk):
            found |= disk.attempt(functools.partial(disk.tier.notes, missing), dict[bytes, str]())
        return {key: json.loads(text) for key, text in found.items()}

    def write(self, key: bytes, value: Any, *, is_lasting: bool = False) -> None:
        """Keep a value, unless it is long. One that ``is_lasting`` stays until it is released."""
        if len(text := json.dumps(value, separators=(",", ":"))) > _MAX_CHARACTERS:
            return
        with self._lock:
            self._recent.pop(key, None)
            self._lasting.pop(key, None)
            (self._lasting if is_lasting else self._recent)[key] = text
            if len(self._recent) > MAX_NOTES:
                del self._recent[next(iter(self._recent))]
        if disk := self._disk:
            disk.submit(functools.partial(disk.tier.put_note, key, text, is_lasting=is_lasting))

    def release(self, key: bytes) -> None:
        """Forget a pin's note. The disk's copy goes with the pin."""
        with self._lock:
            self._lasting.pop(key, None)

    def clear(self) -> None:
        """Forget what memory holds. The disk's notes go with its index."""
        with self._lock:
            self._recent, self._lasting = {}, {}


@contextlib.contextmanager
def notes_in(cache_dir: str) -> Iterator[Notes]:
    """Read a folder's notes without opening its store, which would create it or evict from it."""
    with contextlib.closing(DiskTier(cache_dir)) as tier:
        yield Notes(DiskWriter(tier, Memory(0)) if tier.folder.files.index_identity() else None)
