"""The store's hold on one tier: its faults become misses, and its writes run in the background."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from mlx_cache.tiers.base import Catalog, Record, Tier, TierError
from mlx_cache.tiers.entry import Entry

logger = logging.getLogger("mlx_cache")
T = TypeVar("T")

_MAX_JOBS = 4096
_FAILED = object()


class _Job(NamedTuple):
    run: Callable[[], object]
    records: Sequence[Record]


class Link(Catalog):
    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.name = tier.name  # type: ignore[misc]
        self.faults = 0
        self.written_nbytes = 0
        self._jobs: deque[_Job] = deque()  # the first is running
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None

    def attempt(self, call: Callable[[], T], otherwise: T) -> T:
        try:
            return call()
        except TierError as error:
            self.faults += 1
            level = logging.WARNING if self.faults == 1 else logging.DEBUG
            logger.log(level, "going on without the %s cache: %s", self.name, error)
            return otherwise

    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        return self.attempt(lambda: self.tier.holds(keys), set()) if keys else set()

    def neighbours(self, block: Entry) -> list[bytes]:
        return self.attempt(lambda: self.tier.neighbours(block), [])

    def checkpoint_lengths(self, parents: Sequence[bytes]) -> dict[bytes, Iterable[int]]:
        return self.attempt(lambda: self.tier.checkpoint_lengths(parents), {})

    def evicted(self, block: Entry) -> bool:
        return self.attempt(lambda: self.tier.evicted(block), False)

    def put(self, records: Sequence[Record], used: int) -> None:
        def put() -> None:
            self.written_nbytes += self.tier.put(records, used)

        self.submit(put, records)

    def submit(self, run: Callable[[], object], records: Sequence[Record] = ()) -> None:
        if len(self._jobs) >= _MAX_JOBS:
            self.wait(one_job=True)
        with self._changed:
            self._jobs.append(_Job(run, records))
            self._ensure_writer()

    def queued(self) -> list[Record]:
        with self._changed:
            return [record for job in self._jobs for record in job.records]

    def wait(self, *, one_job: bool = False) -> None:
        with self._changed:
            self._ensure_writer()  # Ctrl-C may have come before one was started
            if self._jobs:
                awaited = self._jobs[0 if one_job else -1]
                self._changed.wait_for(lambda: all(job is not awaited for job in self._jobs))

    def _ensure_writer(self) -> None:
        """It lives only while there is work. It is no daemon, so a normal exit waits for it."""
        if self._jobs and not (self._writer and self._writer.is_alive()):
            self._writer = threading.Thread(target=self._drain, name="mlx-cache", daemon=False)
            try:
                self._writer.start()
            except RuntimeError:  # the interpreter is shutting down
                self._writer = threading.current_thread()
                self._drain()

    def _drain(self) -> None:
        with self._changed:
            if self._writer is not threading.current_thread():  # it was given up as it started
                return
        while True:
            try:
                failed = self.attempt(self._jobs[0].run, _FAILED) is _FAILED
            except Exception:
                logger.exception("a write to the %s cache failed", self.name)
                failed = True
            with self._changed:
                self._jobs.popleft()
                if failed:  # or each job behind it would wait for the same fault in turn
                    self._jobs.clear()
                self._changed.notify_all()
                if not self._jobs:
                    self._writer = None
                    return
