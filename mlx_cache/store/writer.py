"""Changing a tier in the background, so that no request waits for a disk or a network."""

import functools
import itertools
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mlx_cache.store.guarded import GuardedTier
from mlx_cache.store.memory import Memory
from mlx_cache.store.tiers.base import Record, Tier
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.entry import Entry, Kind, path_order

logger = logging.getLogger("mlx_cache")

BATCH_NBYTES = 16 << 20  # the size of one write, during which other processes wait for the folder
# The longest that a deferred write waits. A running request commits at least as often, so a crash
# loses at most twice this much work.
WRITE_DELAY_S = 30.0
_POLL_S = 0.1  # Python has no public way to wake a thread when the program ends
_MAX_JOBS = 4096
_FAILED = object()


class _Job(NamedTuple):
    run: Callable[[], object]
    records: Sequence[Record] = ()
    used: int = 0


class TierWriter(GuardedTier):
    """Runs jobs in order on one thread. A job that fails costs no other, and its records are
    written later if memory still holds them.

    The thread lives only while there is work. It is no daemon, so a normal exit waits for it.
    """

    def __init__(self, tier: Tier, memory: Memory) -> None:
        super().__init__(tier)
        self.written_nbytes = 0
        self._memory = weakref.ref(memory)  # a waiting thread must not keep a dropped engine's
        self._jobs: deque[_Job] = deque()  # the first is running
        # By key, each with its time of use. Memory holds all of these, so they cost no bytes.
        self._deferred: dict[bytes, tuple[Record, int]] = {}
        self._afterwards: list[Callable[[], object]] = []
        self._drops: dict[bytes, Entry] = {}
        self._has_lost_write = False  # since the last drops
        self._due: float | None = None  # when the deferred work is queued
        self._is_failing = False
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def save(self, records: Sequence[Record], used: int) -> None:
        """Write those of a path's records that the tier lacks, and touch the others."""
        if records:
            self.keep(record.entry for record in records)
            self._submit(self._save_job(records, used))

    def submit(self, run: Callable[[], object]) -> None:
        self._submit(_Job(run))

    def defer(self, record: Record, used: int) -> None:
        """Write it after the delay, at a flush or an exit, or when memory evicts it."""
        with self._changed:
            self._deferred[record.entry.key] = record, used
            self.keep([record.entry])
            self._start_delay()

    def later(self, run: Callable[[], object]) -> None:
        """Run it after the writes that are deferred now."""
        with self._changed:
            self._afterwards.append(run)
            self._start_delay()

    def drop(self, entries: Sequence[Entry]) -> None:
        """Remove them once the deferred writes, which replace them, have succeeded."""
        with self._changed:
            self.cancel(entries)
            self._drops |= {entry.key: entry for entry in entries}
            self._start_delay()

    def keep(self, entries: Iterable[Entry]) -> None:
        """Call off any drop of these entries that is still waiting."""
        with self._changed:
            for entry in entries:
                self._drops.pop(entry.key, None)

    def undropped(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry.key not in self._drops]

    def cancel(self, entries: Iterable[Entry]) -> None:
        with self._changed:
            for entry in entries:
                self._deferred.pop(entry.key, None)

    def write_evicted(self, keys: Iterable[bytes]) -> None:
        with self._changed:
            self._queue([self._deferred.pop(key) for key in keys if key in self._deferred])
            self._ensure_thread()

    def queued(self) -> list[Record]:
        with self._changed:
            return [record for job in self._jobs for record in job.records]

    def pending_nbytes(self) -> int:
        """Return the bytes of the records that are queued or deferred."""
        with self._changed:
            records = [*self.queued(), *(record for record, _ in self._deferred.values())]
        return sum({record.entry.key: record.payload.nbytes for record in records}.values())

    def flush(self) -> None:
        with self._changed:
            self._queue_deferred()
            self.wait()

    def cancel_all(self) -> None:
        """Give up all the work that has not begun, and wait for the job that has."""
        with self._changed:
            while len(self._jobs) > 1:
                self._jobs.pop()
            self._deferred, self._afterwards, self._drops, self._due = {}, [], {}, None
            self._changed.notify_all()
            self.wait()

    def close(self) -> None:
        """Stop and close the tier. After a flush, this gives up only what the tier has refused."""
        with self._changed:
            self._deferred, self._due = {}, None
            self._changed.notify_all()
        self.wait()
        self.tier.close()

    def wait(self, *, one_job: bool = False) -> None:
        with self._changed:
            self._ensure_thread()  # Ctrl-C may have come before one was started
            if self._jobs:
                awaited = self._jobs[0 if one_job else -1]
                self._changed.wait_for(lambda: all(job is not awaited for job in self._jobs))

    def _submit(self, job: _Job) -> None:
        if len(self._jobs) >= _MAX_JOBS:
            self.wait(one_job=True)
        with self._changed:
            self._jobs.append(job)
            self._ensure_thread()

    def _start_delay(self) -> None:
        self._due = self._due or time.monotonic() + WRITE_DELAY_S
        self._ensure_thread()

    def _queue_deferred(self) -> None:
        self._queue(list(self._deferred.values()))
        self._jobs.extend(map(_Job, self._afterwards))
        if self._drops:
            self._jobs.append(_Job(functools.partial(self._drop, list(self._drops.values()))))
        self._deferred, self._afterwards, self._drops, self._due = {}, [], {}, None

    def _drop(self, entries: list[Entry]) -> None:
        assert isinstance(self.tier, DiskTier)  # a remote evicts for itself
        is_replaced, self._has_lost_write = not self._has_lost_write, False
        (self.tier.drop if is_replaced else self.tier.supersede)(entries)

    def _queue(self, items: list[tuple[Record, int]]) -> None:
        """Queue the records, the latest used first, so that a block precedes what depends on it."""
        items.sort(key=lambda item: (-item[1], path_order(item[0].entry)))
        for used, group in itertools.groupby(items, key=lambda item: item[1]):
            self._jobs.append(self._save_job([record for record, _ in group], used))

    def _save_job(self, records: Sequence[Record], used: int) -> _Job:
        return _Job(functools.partial(self._save, records, used), records, used)

    def _save(self, records: Sequence[Record], used: int) -> None:
        tier, had_lost_write, self._has_lost_write = self.tier, self._has_lost_write, True
        held = tier.holds([record.entry.key for record in records])
        stored = [record.entry for record in records if record.entry.key in held]
        lacking = [record for record in records if record.entry.key not in held]
        tails = {r.entry.kind: r.entry for r in lacking if r.entry.kind is not Kind.CHECKPOINT}
        for tail in tails.values():
            if (longer := tail.covered_by(tier.neighbours(tail))) and tier.holds([longer.key]):
                stored.append(longer)
                lacking = [record for record in lacking if record.entry is not tail]
        if stored:
            tier.touch(stored, used)
        batch: list[Record] = []
        for record in lacking:
            batch.append(record)
            if record is lacking[-1] or sum(r.payload.nbytes for r in batch) >= BATCH_NBYTES:
                self.written_nbytes += tier.put(batch, used)
                batch = []
        # A full disk takes what fits, and raises nothing.
        checked = {
            r.entry.key for r in lacking if tier.is_local and r.entry.kind is Kind.CHECKPOINT
        }
        self._has_lost_write = had_lost_write or bool(
            checked and checked - tier.holds(list(checked))
        )

    def _ensure_thread(self) -> None:
        if self._jobs:
            self._changed.notify_all()
        if (self._jobs or self._due) and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._drain, name="mlx-cache", daemon=False)
            try:
                if not threading.main_thread().is_alive():
                    raise RuntimeError("the exit may no longer wait for a new thread")
                self._thread.start()
            except RuntimeError:
                self._thread = threading.current_thread()
                self._drain()

    def _drain(self) -> None:
        with self._changed:
            if self._thread is not threading.current_thread():  # it was given up as it started
                return
        while self._await_job():
            self._run(self._jobs[0])

    def _await_job(self) -> bool:
        """Wait for a job. Return False when there is no work left, and the thread is to end."""
        with self._changed:
            while not self._jobs and self._due is not None:
                is_ending = self._memory() is None or not threading.main_thread().is_alive()
                if is_ending or time.monotonic() >= self._due:
                    self._queue_deferred()
                else:
                    self._changed.wait(_POLL_S)
            if not self._jobs:
                self._thread = None
            return bool(self._jobs)

    def _run(self, job: _Job) -> None:
        try:
            failed = self.attempt(job.run, _FAILED) is _FAILED
        except Exception:
            self.faults, failed = self.faults + 1, False  # a bug, which a retry would repeat
            logger.exception("a write to the %s cache failed", self.name)
        with self._changed:
            self._jobs.popleft()
            if failed:
                memory = self._memory()
                for record in job.records:
                    if memory and record.entry.key in memory.nodes:
                        self._deferred.setdefault(record.entry.key, (record, job.used))
                if not self._is_failing and self._deferred:  # one more try, even with no request
                    self._due = self._due or time.monotonic() + WRITE_DELAY_S
            elif self._is_failing:  # the tier is back
                self._queue_deferred()
            self._is_failing = failed
            self._changed.notify_all()


class DiskWriter(TierWriter):
    """The writer of the one tier that also keeps pins, notes and marks for eviction."""

    tier: DiskTier


def queue_nbytes(memory: Memory, writers: Sequence[TierWriter]) -> int:
    """Return the bytes that only the write queues hold. Mostly they share the memory tier's
    buffers."""
    payloads = {
        id(record.payload): record.payload.nbytes
        for writer in writers
        for record in writer.queued()
        if (node := memory.nodes.get(record.entry.key)) is None
        or node.payload is not record.payload
    }
    return sum(payloads.values())


def await_budget(memory: Memory, writers: Sequence[TierWriter]) -> None:
    """Queue the deferred entries that memory has evicted. Then wait for the writers, until memory
    and the queues together are within the limit."""
    may_evict = True
    while True:
        evicted = memory.take_evicted()
        for writer in writers:
            writer.write_evicted(evicted)
        queued = queue_nbytes(memory, writers)
        if not queued or memory.nbytes + queued <= memory.limit:
            return
        busy_disks = [writer for writer in writers if writer.is_local and writer.queued()]
        if may_evict and queued <= memory.limit // 4 and not busy_disks:
            # A remote may have stalled, so a little eviction is better than a wait for it.
            may_evict = False
            memory.shrink(memory.limit - queued)
            continue
        for writer in busy_disks or writers:
            writer.wait(one_job=True)
