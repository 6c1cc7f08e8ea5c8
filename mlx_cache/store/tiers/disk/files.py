"""The files in a cache folder. Nothing here follows a link or touches a name that is not ours."""

import contextlib
import errno
import fcntl
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from mlx_cache.errors import InputError
from mlx_cache.store.tiers.disk import backups
from mlx_cache.store.tiers.entry import LAYOUT_VERSION

ENTRY, PIN = ".safetensors", ".pin"
_NAME = re.compile(r"([0-9a-f]{64})(\.safetensors|\.pin)")
LOCK_POLL_S = 0.002
_LOCK_TIMEOUT_S = 10.0
_KEY_NBYTES = 32
_MAX_PINS = 1 << 17
_IS_MAC = sys.platform == "darwin"


class Files:
    def __init__(self, cache_dir: str | os.PathLike[str]) -> None:
        if not os.fspath(cache_dir).strip():
            raise InputError("the cache folder's name is empty")
        self.cache_dir = Path(cache_dir).expanduser().absolute()
        self.root = _root_in(self.cache_dir)
        self.index = self.root / "index.sqlite"
        self._incoming = self.root / "incoming.tmp"
        self._tag = self.root / backups.TAG_NAME
        self._is_marked = False
        self._lock_fd: int | None = None
        self._patience_s = _LOCK_TIMEOUT_S  # none after a wait in vain, until the lock is had
        for path in (self.root, *self.root.parents):
            if os.path.exists(path) and not os.path.isdir(path):
                raise InputError(f"the cache folder cannot be {self.cache_dir}: {path} is a file")
        if os.path.islink(self.root):
            raise InputError(f"{self.root} is a link. Link the whole cache folder instead")

    def path(self, key: bytes, suffix: str = ENTRY) -> str:
        return f"{self.root}/{key.hex()}{suffix}"

    def open(self, key: bytes, suffix: str = ENTRY) -> BinaryIO:
        # Without O_NONBLOCK, a named pipe in the file's place would hang the request.
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        path = self.path(key, suffix)
        return open(path, "rb", opener=lambda path, mode: os.open(path, mode | flags))

    def write(self, key: bytes, pieces: Iterable[bytes | memoryview], suffix: str = ENTRY) -> None:
        self._write(self.path(key, suffix), pieces)

    def stamp(self, key: bytes) -> tuple[int, ...] | None:
        """Return a value that changes when the entry's file does, or None if there is no file."""
        try:
            status = os.lstat(self.path(key))
        except FileNotFoundError:
            return None
        is_file = stat.S_ISREG(status.st_mode)
        return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else None

    def pins(self, key: bytes) -> set[bytes]:
        """Return the pinned prompts that need the entry."""
        try:
            with self.open(key, PIN) as file:
                return set(_split_keys(file.read(_MAX_PINS * _KEY_NBYTES) or b""))
        except FileNotFoundError:
            return set()

    def add_pins(self, key: bytes, pins: set[bytes]) -> None:
        self.write(key, sorted(self.pins(key) | pins), PIN)

    def remove(self, key: bytes, *suffixes: str) -> None:
        for suffix in suffixes:
            _unlink(self.path(key, suffix))

    def remove_leftover(self) -> None:
        _unlink(self._incoming)

    def scan(self, suffix: str) -> set[bytes]:
        with os.scandir(self.root) as listing:
            names = [_NAME.fullmatch(f.name) for f in listing if f.is_file(follow_symlinks=False)]
        return {bytes.fromhex(name[1]) for name in names if name and name[2] == suffix}

    def index_identity(self) -> int | None:
        """Return a number that changes when the index is replaced; None if there is no index."""
        try:
            status = os.lstat(self.index)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino if stat.S_ISREG(status.st_mode) else None

    def overhead_nbytes(self) -> int:
        """Return the bytes of the index and the tag."""
        nbytes = len(backups.TAG)
        for path in self._index_files():
            with contextlib.suppress(FileNotFoundError):
                nbytes += os.lstat(path).st_size
        return nbytes

    def new_index(self) -> None:
        for path in self._index_files():
            _unlink(path)
        os.close(_create(self.index, os.O_WRONLY))  # SQLite's side files copy its mode

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude every other writer of the folder, in any process. Readers take no lock."""
        self.cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(0o700, exist_ok=True)
        fd = _create(self.root / "lock", os.O_RDWR)
        try:
            deadline = time.monotonic() + self._patience_s
            while not _try_lock(fd):
                if time.monotonic() > deadline:
                    self._patience_s = 0.0
                    raise OSError(errno.EBUSY, "another process does not release the folder's lock")
                time.sleep(LOCK_POLL_S)
            self._lock_fd, self._patience_s = fd, _LOCK_TIMEOUT_S
            self._keep_out_of_backups()
            yield
        finally:
            self._lock_fd = None
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not do it, if a fork has the fd too
            os.close(fd)

    def is_locked(self) -> bool:
        try:
            with open(self.root / "lock", "rb") as file:
                return not _try_lock(file.fileno())
        except OSError:
            return False

    def announce(self, keys: Iterable[bytes]) -> None:
        """Note in the lock file which entries are about to change, in case this process dies."""
        assert self._lock_fd is not None
        os.write(self._lock_fd, b"".join(keys))

    def announced(self) -> list[bytes]:
        assert self._lock_fd is not None
        return _split_keys(os.pread(self._lock_fd, os.fstat(self._lock_fd).st_size, 0))

    def settle(self) -> None:
        """Note that the files and the index agree again on all that was announced."""
        assert self._lock_fd is not None
        os.ftruncate(self._lock_fd, 0)
        os.lseek(self._lock_fd, 0, os.SEEK_SET)

    def _write(self, path: str | Path, pieces: Iterable[bytes | memoryview]) -> None:
        """Write a file, which appears whole or not at all. The caller holds the lock.

        There is no fsync: on a Mac it does not reach the drive anyway, and the checksum
        catches what a power cut leaves.
        """
        try:
            with open(_create(self._incoming, os.O_WRONLY | os.O_TRUNC), "wb") as file:
                file.writelines(pieces)
            os.replace(self._incoming, path)
        except OSError:
            self.remove_leftover()
            raise

    def _keep_out_of_backups(self) -> None:
        """Mark ``root`` for backups to skip. ``cache_dir`` may hold the user's own files too."""
        is_tagged = os.path.lexists(self._tag)
        if _IS_MAC and not (is_tagged and self._is_marked):
            backups.exclude_from_time_machine(self.root)
        self._is_marked = True
        if not is_tagged:
            with contextlib.suppress(OSError):  # a full disk must not keep anyone from pruning
                self._write(self._tag, [backups.TAG])

    def _index_files(self) -> list[str]:
        return [f"{self.index}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]


def _root_in(cache_dir: Path) -> Path:
    """Choose the folder's name. On a Mac a new one ends in .noindex, which is the only mark that
    Spotlight honours there. One that exists keeps its name, since a process may be using it."""
    plain = cache_dir / f"blocks-v{LAYOUT_VERSION}"
    unindexed = plain.with_suffix(".noindex")
    is_new_on_mac = _IS_MAC and not os.path.lexists(plain)
    return unindexed if is_new_on_mac or os.path.lexists(unindexed) else plain


def _split_keys(data: bytes) -> list[bytes]:
    return [data[end - _KEY_NBYTES : end] for end in range(_KEY_NBYTES, len(data) + 1, _KEY_NBYTES)]


def _create(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _unlink(path: str | Path) -> None:
    if not os.path.isdir(path) or os.path.islink(path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
