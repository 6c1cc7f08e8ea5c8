"""Setting up a store from a caller's arguments, counting its requests, and closing it."""

import os
import sys
import threading
import time
import weakref
from collections import Counter
from pathlib import Path

import psutil

from mlx_cache import checks
from mlx_cache.errors import CacheError, InputError
from mlx_cache.reuse.report import Reuse
from mlx_cache.sizes import Size, parse_disk_size, parse_size
from mlx_cache.store import PrefixStore
from mlx_cache.store.backends import Backend
from mlx_cache.store.tiers.base import Tier
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.format import MAX_BLOCK_TOKENS
from mlx_cache.store.tiers.remote import RemoteTier

PathLike = str | os.PathLike[str]

_TOKEN_COUNTS = ("prompt_tokens", "matched_tokens", "cached_tokens", "drafted_tokens")
_COUNTS = ("requests", "hits", "misses", *_TOKEN_COUNTS)
_RESERVE_DIVISOR = 20  # the system is short when less than a twentieth of its memory is available
_LOOK_INTERVAL_S = 1.0

_stores: "weakref.WeakValueDictionary[int, PrefixStore]" = weakref.WeakValueDictionary()


class StoreManager:
    """One store under one budget, for any number of models."""

    total_nbytes: int | None = None  # the caller's bound on weights, sequences and the store

    def __init__(
        self,
        backend: Backend,
        *,
        cache_dir: PathLike | None = None,
        memory_limit: Size | None = None,
        disk_limit: Size | None = None,
        remote: str | None = None,
        block_size: int = 256,
    ) -> None:
        block_size = checks.whole("block_size", block_size)
        if block_size > MAX_BLOCK_TOKENS:
            raise InputError(f"block_size must be at most {MAX_BLOCK_TOKENS}, not {block_size}")
        self._follows_weights, self._physical_nbytes = memory_limit is None, physical_nbytes()
        self._usable_nbytes = min(self._physical_nbytes, backend.working_set_nbytes())
        self._next_look = 0.0
        if memory_limit is None:
            memory_limit = self._default_limit(0)
        memory_nbytes = parse_size(memory_limit, "memory_limit")
        self._limit_nbytes = memory_nbytes
        self._caps: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        tiers = open_tiers(cache_dir, disk_limit, remote)
        self.block_size = block_size
        self._store: PrefixStore | None = PrefixStore(backend, memory_nbytes, tiers)
        self._store.memory.release_buffers = backend.release_freed_memory
        _stores[id(self)] = self._store
        self._lock = threading.RLock()
        self._counts = Counter(dict.fromkeys(_COUNTS, 0))
        self._latest: Reuse | None = None
        self._thread = threading.local()

    @property
    def store(self) -> PrefixStore:
        if self._store is None:
            raise CacheError("the engine is closed")
        return self._store

    @property
    def is_closed(self) -> bool:
        return self._store is None

    def fit_memory(self, weights_nbytes: int) -> None:
        """Call before a request. Let the default limit follow the weights that it will use, loaded
        yet or not, and give memory back if the system is short of it."""
        store = self.store
        if self._follows_weights:
            self._limit_nbytes = self._default_limit(weights_nbytes)
        target = store.memory.limit = self._capped_limit()
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_INTERVAL_S
            reserve = self._physical_nbytes // _RESERVE_DIVISOR
            target = min(target, store.memory.nbytes + psutil.virtual_memory().available - reserve)
        if store.memory.nbytes > max(0, target):
            store.shrink(max(0, target))

    def claimed_by_others(self, owner: object) -> int:
        """Return the bytes that other owners' sequences need, as in another thread's batch."""
        with self._lock:
            return sum(nbytes for other, nbytes in self._claims.items() if other is not owner)

    def cap_memory(self, owner: object, nbytes: int = sys.maxsize, claimed_nbytes: int = 0) -> None:
        """Hold memory to that many bytes, and note what the owner's sequences need. Both last until
        the same owner calls again or ceases to exist."""
        store = self.store
        with self._lock:
            self._caps[owner], self._claims[owner] = max(0, nbytes), claimed_nbytes
        store.memory.limit = self._capped_limit()
        if store.memory.nbytes > store.memory.limit:
            store.shrink(store.memory.limit)

    def _capped_limit(self) -> int:
        with self._lock:
            return min([self._limit_nbytes, *self._caps.values()])

    def _default_limit(self, weights_nbytes: int) -> int:
        return max(0, min(self._physical_nbytes // 4, (self._usable_nbytes - weights_nbytes) // 2))

    def count(self, reuse: Reuse, *, instead_of: Reuse | None = None) -> None:
        """Add a request to the totals, or correct what was counted for it."""
        with self._lock:
            self._counts.update(_counts(reuse))
            self._counts.subtract(_counts(instead_of) if instead_of else {})
        self.note_latest(reuse)

    def note_latest(self, reuse: Reuse) -> None:
        """Make a request the one that ``last_reuse`` gives, on this thread too."""
        self._latest = self._thread.latest = reuse

    def last_reuse(self) -> Reuse | None:
        return getattr(self._thread, "latest", self._latest)

    def stats(self) -> dict[str, int]:
        return {
            **self._counts,
            **(self._final_stats if self._store is None else self._store.stats()),
            "memory_limit": self._limit_nbytes,
        }

    def close(self) -> None:
        if (store := self._store) is not None:
            store.flush()
            self._final_stats = store.stats()
            self._store = None
            _stores.pop(id(self), None)
            store.close()
            store.backend.release_freed_memory()


def flush_all() -> None:
    """Wait until every open store of this process has written all that it holds."""
    for reference in _stores.valuerefs():
        if store := reference():
            store.flush()


def open_tiers(
    cache_dir: PathLike | None, disk_limit: Size | None, remote: str | None
) -> list[Tier]:
    disk_nbytes = None if disk_limit is None else parse_disk_size(disk_limit, "disk_limit")
    if disk_limit is not None and cache_dir is None:
        raise InputError("disk_limit needs a cache_dir")
    tiers: list[Tier] = [] if cache_dir is None else [DiskTier(cache_dir, disk_nbytes)]
    return tiers if remote is None else [*tiers, RemoteTier(remote)]


def _counts(reuse: Reuse) -> dict[str, int]:
    hit = reuse.cached_tokens > 0
    tokens = (getattr(reuse, name) for name in _TOKEN_COUNTS)
    return dict(zip(_COUNTS, (1, int(hit), int(not hit), *tokens), strict=True))


def physical_nbytes() -> int:
    nbytes = int(psutil.virtual_memory().total)
    try:
        return min(nbytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or one without a limit
        return nbytes
