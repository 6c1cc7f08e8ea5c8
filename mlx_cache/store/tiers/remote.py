"""The remote tier, on Redis or Valkey. The server evicts, so any key may vanish at any time."""

import contextlib
import functools
import io
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO
from urllib.parse import parse_qs, urlsplit

from mlx_cache.dependencies import require
from mlx_cache.errors import InputError
from mlx_cache.store.tiers.base import Record, Tier, TierError
from mlx_cache.store.tiers.entry import LAYOUT_VERSION, Entry, Kind
from mlx_cache.store.tiers.format import encode
from mlx_cache.store.tiers.pacing import PacedSocket

_PREFIX = f"mlx-cache:{LAYOUT_VERSION}:".encode()
_FILE = b"file:"
_SETS = {Kind.BLOCK: b"blocks:", Kind.CHECKPOINT: b"lengths:", Kind.WINDOW: b"windows:"}
_TTL_S = 7 * 24 * 3600
_TIMEOUT_S = 2.0
_PROMPT_S = 0.25  # a round trip within this time is not late
_PAUSE_S = 30.0
_IN_FLIGHT_NBYTES = 1 << 20
_SLOWEST_BYTES_PER_S = 2e6
_MAX_VALUE_NBYTES = 512 << 20  # the server's own default limit


class RemoteTier(Tier):
    """A tier that makes one pipelined round trip a call, and none for a while after a failure.

    A file lies at ``mlx-cache:1:file:KEY``. For a token-exact match, ``blocks:PARENT`` and
    ``windows:PARENT`` under that prefix are sorted sets of the children's tokens, and
    ``lengths:PARENT`` is a set of the checkpoints' lengths.
    """

    name = "remote"

    def __init__(self, url: str) -> None:
        redis = require("redis", extra="remote", purpose="A remote tier")
        try:
            parts = urlsplit(url.strip())
            if "@" in parts.path + parts.query + parts.fragment and parts.scheme != "unix":
                raise ValueError  # an unescaped password, part of which would pass for the host
            self.client = redis.Redis.from_url(
                url.strip().replace("valkey", "redis", parts.scheme.startswith("valkey")),
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                # Once more, in case the server has closed an idle connection.
                retry=redis.retry.Retry(redis.backoff.NoBackoff(), 1, (redis.ConnectionError,)),
                protocol=2,
            )
            self._address = f"{parts.hostname or parts.path}:{parts.port or 6379}"
        except (ValueError, AttributeError):
            # Neither the URL nor the library's message is repeated: both may hold the password.
            raise InputError(
                "remote must be a URL like redis://[user:password@]host[:port][/db], or "
                "rediss://… for TLS, with special characters in the password percent-encoded"
            ) from None
        arguments = self.client.connection_pool.connection_kwargs
        self._secrets = [arguments.get("password"), *parse_qs(parts.query).get("ssl_password", ())]
        self._paused_until = self._read_only_until = self._late_s = 0.0
        self._refusals = (redis.ReadOnlyError, redis.exceptions.NoPermissionError)
        pool = self.client.connection_pool
        pool.connection_class = _paced(pool.connection_class)

    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        with self._round_trip() as (pipe, replies):
            for key in keys:
                pipe.exists(file_name(key))
        return {key for key, exists in zip(keys, replies, strict=True) if exists == 1}

    def neighbours(self, block: Entry) -> list[bytes]:
        name = _set_of(block)
        with self._round_trip() as (pipe, replies):
            pipe.zrevrangebylex(name, b"(" + block.tokens, b"-", 0, 1)
            pipe.zrangebylex(name, b"[" + block.tokens, b"+", 0, 1)
        return [tokens for reply in replies for tokens in _members(reply)]

    def checkpoint_lengths(self, blocks: Sequence[Entry]) -> dict[bytes, Iterable[int]]:
        parents = [block.parent for block in blocks]
        with self._round_trip() as (pipe, replies):
            for parent in parents:
                pipe.smembers(_name(_SETS[Kind.CHECKPOINT], parent))
        return {
            parent: [
                int(length) for length in _members(reply) if length.isdigit() and len(length) < 9
            ]
            for parent, reply in zip(parents, replies, strict=True)
        }

    def open(self, entries: Sequence[Entry], token_nbytes: int) -> list[Callable[[], BinaryIO]]:
        """Fetch the files a few at a time. Replies that wait to be sent count towards the server's
        ``maxmemory``, so too many at once would evict the very keys that are being read."""
        count = max(1, _IN_FLIGHT_NBYTES // max(1, token_nbytes * entries[0].num_tokens))
        files = []
        for first in range(0, len(entries), count):
            with self._round_trip() as (pipe, replies):
                for entry in entries[first : first + count]:
                    pipe.get(file_name(entry.key))
            files += replies
        return [functools.partial(_stream, file) for file in files]

    def put(self, records: Sequence[Record], used: int) -> int:
        records = [r for r in records if r.payload.nbytes < _MAX_VALUE_NBYTES - (8 << 20)]
        files = [b"".join(encode(record)) for record in records]
        blocks = [record.entry for record in records if record.entry.kind is not Kind.CHECKPOINT]
        with self._round_trip(sum(map(len, files)), writes=True) as (pipe, replies):
            for block in blocks:
                pipe.zrevrangebylex(_set_of(block), b"(" + block.tokens, b"-", 0, 1)
            for record, file in zip(records, files, strict=True):
                pipe.set(file_name(record.entry.key), memoryview(file), ex=_TTL_S)
                _list(pipe, record.entry)
        with self._round_trip(writes=True) as (pipe, _):
            for block, before in zip(blocks, replies, strict=False):
                for shorter in block.replaces(_members(before)):
                    _remove(pipe, shorter)
        return sum(map(len, files))

    def touch(self, entries: Sequence[Entry], used: int, *, hit: bool = False) -> None:
        with self._round_trip(writes=True) as (pipe, _):
            for entry in entries:
                pipe.expire(file_name(entry.key), _TTL_S)
                _list(pipe, entry)  # again, in case the set vanished and the file did not

    def discard(self, entry: Entry, *, keep_file: bool = False) -> None:
        with self._round_trip(writes=True) as (pipe, _):
            _remove(pipe, entry, keep_file=keep_file)

    def close(self) -> None:
        self.client.close()

    @contextlib.contextmanager
    def _round_trip(
        self, sent_nbytes: int = 0, *, writes: bool = False
    ) -> Iterator[tuple[Any, list[Any]]]:
        """Give a pipeline to fill, and a list that holds its replies after the block."""
        if time.monotonic() < self._paused_until:
            raise TierError(f"{self._address} failed a moment ago")
        if writes and time.monotonic() < self._read_only_until:
            raise TierError(f"{self._address} refused a write a moment ago")
        pipe = self.client.pipeline(transaction=False)
        replies: list[Any] = []
        yield pipe, replies
        started = time.monotonic()
        try:
            replies += pipe.execute(raise_on_error=False)
        except Exception as error:  # garbage on the wire surfaces as nearly any kind
            raise self._pause(error) from None
        # A key of the wrong type reads as missing; any other refusal is the server's fault.
        for reply in replies:
            if writes and isinstance(reply, self._refusals):  # it still serves reads
                self._read_only_until = time.monotonic() + _PAUSE_S
                raise TierError(f"{self._address} is read-only for us, so it gets no writes")
            if isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE"):
                raise self._pause(reply)
        # A request makes several round trips, so one slow one after another adds up.
        nbytes = sent_nbytes + sum(len(reply) for reply in replies if isinstance(reply, bytes))
        late_s = time.monotonic() - started - _PROMPT_S - nbytes / _SLOWEST_BYTES_PER_S
        self._late_s = max(0.0, self._late_s + late_s)
        if self._late_s > _TIMEOUT_S:
            raise self._pause(TimeoutError("it is too slow"))

    def _pause(self, error: Exception) -> TierError:
        self._paused_until, self._late_s = time.monotonic() + _PAUSE_S, 0.0
        cause = str(error)
        for secret in filter(None, self._secrets):
            cause = cause.replace(secret, "***")
        return TierError(f"cannot use {self._address}, for {_PAUSE_S:.0f} s: {cause:.200}")


def _paced(connection_class: Any) -> type:
    class Paced(connection_class):
        def _connect(self) -> PacedSocket:
            return PacedSocket(super()._connect(), _TIMEOUT_S, _SLOWEST_BYTES_PER_S)

    return Paced


def file_name(key: bytes) -> bytes:
    """Return the Redis key under which an entry's file lies."""
    return _name(_FILE, key)


def _name(table: bytes, key: bytes) -> bytes:
    return _PREFIX + table + key.hex().encode()


def _set_of(entry: Entry) -> bytes:
    return _name(_SETS[entry.kind], entry.parent)


def _list(pipe: Any, entry: Entry) -> None:
    """Enter the entry in its parent's set."""
    name = _set_of(entry)
    if entry.kind is not Kind.CHECKPOINT:
        pipe.zadd(name, {entry.tokens: 0})
    else:
        pipe.sadd(name, entry.num_tokens)
    pipe.expire(name, _TTL_S)


def _remove(pipe: Any, entry: Entry, *, keep_file: bool = False) -> None:
    if entry.kind is not Kind.CHECKPOINT:
        pipe.zrem(_set_of(entry), entry.tokens)
    if not keep_file:
        pipe.unlink(file_name(entry.key))


def _members(reply: Any) -> list[bytes]:
    return [m for m in reply if isinstance(m, bytes)] if isinstance(reply, list | set) else []


def _stream(reply: Any) -> BinaryIO:
    if reply is None:
        raise FileNotFoundError("the server no longer has it")
    return io.BytesIO(reply if isinstance(reply, bytes) else b"")
