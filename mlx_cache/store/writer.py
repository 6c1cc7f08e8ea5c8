"""Changing a tier in the background, so that no request waits for a disk or a network."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlx_cache.store.guarded import GuardedTier
from mlx_cache.store.memory import Memory
from mlx_cache.tiers.base import Record, Tier
from mlx_cache.tiers.entry import Entry, Kind

logger = logging.getLogger("mlx_cache")

BATCH_NBYTES = 16 << 20  # of one write, during which other processes wait for the folder
_MAX_JOBS = 4096


class _Job(NamedTuple):
    run: Callable[[], object]
    records: Sequence[Record]


class TierWriter(GuardedTier):
    """Runs jobs in order on one thread. A job that fails costs that job alone."""

    def __init__(self, tier: Tier) -> None:
        super().__init__(tier)
        self.written_nbytes = 0
        self._jobs: deque[_Job] = deque()  # the first is running
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def save(self, records: Sequence[Record], used: int) -> None:
        """Write those of a path's records that the tier lacks, and touch the others."""
        if records:
            self.submit(lambda: self._save(records, used), records)

    def submit(self, run: Callable[[], object], records: Sequence[Record] = ()) -> None:
        if len(self._jobs) >= _MAX_JOBS:
            self.wait(one_job=True)
        with self._changed:
            self._jobs.append(_Job(run, records))
            self._ensure_thread()

    def queued(self) -> list[Record]:
        with self._changed:
            return [record for job in self._jobs for record in job.records]

    def wait(self, *, one_job: bool = False) -> None:
        with self._changed:
            self._ensure_thread()  # Ctrl-C may have come before one was started
            if self._jobs:
                awaited = self._jobs[0 if one_job else -1]
                self._changed.wait_for(lambda: all(job is not awaited for job in self._jobs))

    def _save(self, records: Sequence[Record], used: int) -> None:
        tier = self.tier
        held = tier.holds([record.entry.key for record in records])
        stored = [record.entry for record in records if record.entry.key in held]
        lacking = [record for record in records if record.entry.key not in held]
        blocks = [record for record in lacking if record.entry.kind is Kind.BLOCK]
        if blocks and (longer := self._longer_block(blocks[-1].entry)):
            stored.append(longer)
            lacking = [record for record in lacking if record is not blocks[-1]]
        if stored:
            tier.touch(stored, used)
        batch: list[Record] = []
        for record in lacking:
            batch.append(record)
            if record is lacking[-1] or sum(r.payload.nbytes for r in batch) >= BATCH_NBYTES:
                self.written_nbytes += tier.put(batch, used)
                batch = []

    def _longer_block(self, tail: Entry) -> Entry | None:
        longer = tail.covered_by(self.tier.neighbours(tail))
        return longer if longer and self.tier.holds([longer.key]) else None

    def _ensure_thread(self) -> None:
        """It lives only while there is work. It is no daemon, so a normal exit waits for it."""
        if self._jobs and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._drain, name="mlx-cache", daemon=False)
            try:
                self._thread.start()
            except RuntimeError:  # the interpreter is shutting down
                self._thread = threading.current_thread()
                self._drain()

    def _drain(self) -> None:
        with self._changed:
            if self._thread is not threading.current_thread():  # it was given up as it started
                return
        while True:
            try:
                self.attempt(self._jobs[0].run, None)
            except Exception:
                self.faults += 1
                logger.exception("a write to the %s cache failed", self.name)
            with self._changed:
                self._jobs.popleft()
                self._changed.notify_all()
                if not self._jobs:
                    self._thread = None
                    return


def queue_nbytes(memory: Memory, writers: Sequence[TierWriter]) -> int:
    """The bytes that only the write queues hold. Mostly they share the memory tier's buffers."""
    payloads = {
        id(record.payload): record.payload.nbytes
        for writer in writers
        for record in writer.queued()
        if (node := memory.nodes.get(record.entry.key)) is None
        or node.payload is not record.payload
    }
    return sum(payloads.values())


def await_budget(memory: Memory, writers: Sequence[TierWriter]) -> None:
    """Wait for the writers until memory and the queues together are within the limit."""
    while (queued := queue_nbytes(memory, writers)) and memory.nbytes + queued > memory.limit:
        for writer in writers:
            writer.wait(one_job=True)
