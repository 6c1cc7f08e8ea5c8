"""Putting one sequence's new blocks and checkpoints into memory and into the write queues."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlx_cache.errors import NonFiniteError
from mlx_cache.store.backends import Arrays, Backend
from mlx_cache.store.backends.tensors import (
    Bits,
    Payload,
    Specs,
    is_poisoned,
    total_nbytes,
    with_rows,
)
from mlx_cache.store.behaviour import META_KEY
from mlx_cache.store.chain import Chain
from mlx_cache.store.conversations import Predecessor, StoredTurn
from mlx_cache.store.copying import pack
from mlx_cache.store.lookup import checkpoints_on
from mlx_cache.store.memory import Lease, Memory
from mlx_cache.store.residents import Checkpoint, Resident
from mlx_cache.store.restoring import Restorer
from mlx_cache.store.retention import Retention
from mlx_cache.store.tiers.base import Label, Record, file_overhead_nbytes
from mlx_cache.store.tiers.entry import Entry, Kind, path_order
from mlx_cache.store.windows import WindowBlocks, WindowRows
from mlx_cache.store.writer import BATCH_NBYTES, TierWriter, await_budget

_HEADER_NBYTES = 2048  # about


@dataclass(frozen=True)
class Commit:
    """The state of ``chain``'s tokens. The arrays stay the caller's."""

    chain: Chain
    rows: Arrays  # each (1, ..., at least the chain's tokens, width)
    checkpoints: Mapping[int, Checkpoint] = field(default_factory=dict)  # by position
    label: Label = field(default_factory=Label)
    # With a window, a checkpoint is stored only where the window rows do not reach.
    window: int = 0
    window_rows: Sequence[WindowRows] = ()
    retention: Retention = field(default_factory=Retention)
    turn: StoredTurn | None = None  # if the commit ends one
    predecessor: Predecessor | None = None  # of that turn
    persist: bool = True  # write to the tiers below memory
    defer: bool = False  # the next turn may replace all but the whole blocks, so the disk can wait
    resident: bool = False  # also keep the arrays themselves, for the next turn


class Committer:
    """Carries out one commit. The lease protects its path, so it copies without the lock."""

    def __init__(
        self,
        commit: Commit,
        backend: Backend,
        memory: Memory,
        writers: Sequence[TierWriter],
        lease: Lease,
    ) -> None:
        self._commit, self._backend, self._memory, self._lease = commit, backend, memory, lease
        self._all_writers, self._writers = writers, writers if commit.persist else []
        self._token_nbytes = total_nbytes(with_rows(backend.specs(commit.rows), 1))
        self._copied_nbytes = 0  # since the budget was last checked
        places, load = (
            [memory, *self._writers],
            Restorer(backend, lease, commit.chain.behaviour).payload,
        )
        self._windows = WindowBlocks(commit.chain, commit.window_rows, backend, places, load)
        # What a request needs, besides the blocks, to resume at each position.
        self._resume_points: dict[int, list[Entry]] = {}
        self.spare_windows: list[Entry] = []  # behind no position at which a prompt may part

    def run(self) -> None:
        commit, memory, chain = self._commit, self._memory, self._commit.chain
        self._require_finite_end()
        if commit.resident:
            memory.drop_continued_residents(chain)
        blocks = self._lease_path(list(chain.blocks()))
        others = self._plan_windows() if commit.window else []
        covered = self._resume_points.keys() - set(commit.retention.cheap_checkpoints or ())
        for position in commit.checkpoints.keys() - covered:
            self._resume_points[position] = [chain.checkpoint(position)]
            others += self._resume_points[position]
        self._fill_memory(blocks, others)
        if self._writers:
            self._save(blocks, others)
        if commit.resident:
            memory.admit(self._resident())

    def _require_finite_end(self) -> None:
        """Raise if the last token's state is not finite, which an overflow anywhere would cause.
        Each entry is checked again as it is copied."""
        commit, backend, end = self._commit, self._backend, self._commit.chain.num_tokens
        last_rows = backend.to_host(commit.rows, slice(end - 1, end))
        _require_finite(backend.specs(commit.rows), last_rows, is_checkpoint=False)
        if last := commit.checkpoints.get(end):
            bits = backend.to_host(last.arrays)
            _require_finite(backend.specs(last.arrays), bits, is_checkpoint=True)

    def _lease_path(self, entries: list[Entry]) -> list[Entry]:
        """Lease the entries and return them, with a longer last block if memory has one."""
        with self._memory.lock:
            if entries and (longer := entries[-1].covered_by(self._memory.neighbours(entries[-1]))):
                entries[-1] = longer
            self._memory.acquire(self._lease, entries)
        return entries

    def _plan_windows(self) -> list[Entry]:
        commit, chain, end = self._commit, self._commit.chain, self._commit.chain.num_tokens
        entries = self._lease_path(self._windows.available(commit.window))
        self._memory.acquire(self._lease, self._windows.stored_parts())
        by_start = {entry.start: entry for entry in entries}
        for position in {*(min(entry.end, end) for entry in entries), *commit.checkpoints}:
            behind = [by_start.get(e.start) for e in chain.windows_behind(position, commit.window)]
            if all(behind):
                self._resume_points[position] = list(filter(None, behind))
        retention = commit.retention
        likely = retention.likely_partings(end)
        wanted = {entry for at in likely for entry in chain.windows_behind(at, commit.window)}
        self._memory.acquire(self._lease, wanted)
        starts = {entry.start for entry in wanted}
        passed = chain.windows_behind(min(retention.resumed, end), commit.window)
        self.spare_windows = [e for e in {*entries, *passed} if e.start not in starts]
        return entries

    def _fill_memory(self, blocks: list[Entry], others: list[Entry]) -> None:
        """Store the longest prefix that a request could resume from, and then what else fits."""
        memory, chain, points = self._memory, self._commit.chain, self._resume_points
        if points and not self._commit.window:  # an earlier commit's may be the deepest that fits
            known = checkpoints_on(chain, memory, 0, chain.num_tokens)[-1:]
            points = {entry.end: [entry] for entry in known} | points
        end, needed = _usable_prefix(blocks, points, self._added_nbytes, memory.room_nbytes())
        if end < max(points, default=0):
            end, needed = _usable_prefix(blocks, points, self._added_nbytes, memory.share_nbytes())
        stored = next((n for n, entry in enumerate(needed) if not self._insert(entry)), len(needed))
        spare = set(self.spare_windows if end >= max(points, default=0) else others)
        for entry in sorted(others, key=lambda entry: -entry.end) if stored == len(needed) else ():
            if entry.start >= end or (entry.kind is Kind.CHECKPOINT and entry.end > end):
                continue
            if entry not in spare or self._added_nbytes(entry) <= memory.free_nbytes():
                self._insert(entry)
        if left_out := blocks[sum(entry.kind is Kind.BLOCK for entry in needed[:stored]) :]:
            memory.note_eviction(left_out[0])
            memory.acquire(self._lease, memory.replaced_by(left_out[0]))

    def _nbytes(self, entry: Entry) -> int:
        if node := self._memory.nodes.get(entry.key):
            return node.nbytes
        if entry.kind is Kind.CHECKPOINT:
            checkpoint = self._commit.checkpoints.get(entry.end, Checkpoint({}, {}))
            return total_nbytes(self._backend.specs(checkpoint.arrays)) + len(entry.tokens)
        width = self._token_nbytes if entry.kind is Kind.BLOCK else self._windows.token_nbytes
        return width * entry.num_tokens + len(entry.tokens)

    def _added_nbytes(self, entry: Entry) -> int:
        """Return how much of the memory's room the entry would take."""
        return 0 if entry.key in self._lease.nodes else self._nbytes(entry)

    def _insert(self, entry: Entry) -> bool:
        memory, lease = self._memory, self._lease
        if entry.key not in lease.nodes:
            memory.acquire(lease, [entry])
        if entry.key in lease.nodes:
            return True
        shorter = memory.replaced_by(entry)
        if self._nbytes(entry) > memory.room_nbytes() and not shorter:
            return False  # without a copy
        payload, is_saved = self._copy(entry), any(writer.is_local for writer in self._writers)
        if payload is None or not memory.insert(lease, entry, payload, is_saved=is_saved):
            return False
        for writer in self._writers:
            writer.cancel(shorter)
        return True

    def _save(self, blocks: list[Entry], others: list[Entry]) -> None:
        """Queue the path for each tier. Only for what memory could not take is a tier asked
        here, and not in the background, because that must be copied now or never."""
        commit, nodes, used = self._commit, self._lease.nodes, self._lease.used
        is_worthy = commit.retention.is_worth_writing
        unwritten = {e for e in others if e.kind is Kind.CHECKPOINT and not is_worthy(e.end)}
        for key in nodes.keys() & (entry.key for entry in unwritten):
            nodes[key].unwritten_label = commit.label
        others = [entry for entry in others if entry not in unwritten]
        path = sorted([*blocks, *others], key=path_order)
        wanted = {writer: self._wanted_by(writer, blocks, path) for writer in self._writers}
        batches: dict[TierWriter, list[Record]] = {writer: [] for writer in self._writers}
        deferred: list[tuple[TierWriter, Record]] = []
        for entry in path:
            takers = [writer for writer in self._writers if entry.key in wanted[writer]]
            node = nodes.get(entry.key)
            if takers and (payload := node.payload if node else self._copy(entry)):
                record = Record(entry, payload, commit.label)
                is_whole = (
                    entry.kind is not Kind.CHECKPOINT
                    and entry.num_tokens == commit.chain.block_size
                )
                for writer in takers:
                    if node and commit.defer and writer.is_local and not is_whole:
                        deferred.append((writer, record))
                    else:
                        batches[writer].append(record)
            if entry is path[-1] or self._copied_nbytes >= BATCH_NBYTES:
                for writer in self._writers:
                    writer.save(batches[writer], used)
                    batches[writer] = []
        for writer, record in deferred:  # only now that their parents are queued
            writer.defer(record, used)

    def _wanted_by(self, writer: TierWriter, blocks: list[Entry], path: list[Entry]) -> set[bytes]:
        """The keys to queue for a tier: as much of the path as is usable within its limit."""
        room = writer.tier.capacity_nbytes

        def nbytes(entry: Entry) -> int:
            return self._nbytes(entry) + file_overhead_nbytes(entry) + _HEADER_NBYTES

        if room is not None and self._resume_points and sum(map(nbytes, path)) > room:
            unsaved = self._commit.retention.memory_only
            points = {at: each for at, each in self._resume_points.items() if at not in unsaved}
            path = _usable_prefix(blocks, points, nbytes, room)[1] if points else []
        outside = [entry for entry in path if entry.key not in self._lease.nodes]
        held = writer.holds([entry.key for entry in outside])
        if stored := [entry for entry in outside if entry.key in held]:
            writer.submit(functools.partial(writer.tier.touch, stored, self._lease.used))
        return {entry.key for entry in path} - held

    def _copy(self, entry: Entry) -> Payload | None:
        """Copy the entry's state. Return None if it was stored before, and has gone since."""
        if self._copied_nbytes >= BATCH_NBYTES:
            await_budget(self._memory, self._all_writers)
            self._copied_nbytes = 0
        payload = None
        if entry.kind is Kind.BLOCK:
            payload = pack(self._backend, self._commit.rows, {}, slice(entry.start, entry.end))
        elif entry.kind is Kind.WINDOW:
            payload = self._windows.build(entry)
        elif checkpoint := self._commit.checkpoints.get(entry.end):
            payload = pack(self._backend, checkpoint.arrays, checkpoint.meta)
        if payload:
            is_checkpoint = entry.kind is Kind.CHECKPOINT
            _require_finite(payload.specs, payload.views(), is_checkpoint=is_checkpoint)
            self._copied_nbytes += payload.nbytes
            if behaviour := self._commit.chain.behaviour:
                payload = replace(payload, meta={**payload.meta, META_KEY: behaviour.sketch})
        return payload

    def _resident(self) -> Resident:
        chain = self._commit.chain
        rows, nbytes = self._backend.retain(self._commit.rows)
        if live := self._commit.checkpoints.get(chain.num_tokens):
            arrays, live_nbytes = self._backend.retain(live.arrays)
            live, nbytes = Checkpoint(arrays, live.meta), nbytes + live_nbytes
        nbytes += len(chain.tokens)
        return Resident(chain.namespace, chain.tokens, rows, live, nbytes, self._lease.used)


def _require_finite(specs: Specs, tensors: Mapping[str, Bits], *, is_checkpoint: bool) -> None:
    for name, bits in tensors.items():
        if is_poisoned(specs[name].dtype, bits, is_checkpoint=is_checkpoint):
            raise NonFiniteError(f"layer {name} holds NaN or infinity")


def _usable_prefix(
    blocks: list[Entry],
    points: Mapping[int, list[Entry]],
    nbytes: Callable[[Entry], int],
    room: int,
) -> tuple[int, list[Entry]]:
    """Return the deepest resume point that fits with its blocks, and those entries. Without resume
    points, every prefix of the blocks is usable."""
    if not points:
        return blocks[-1].end, blocks
    deepest = max(points)
    for position in sorted(points, reverse=True):
        is_last = position == deepest
        needed = [*(b for b in blocks if is_last or b.start < position), *points[position]]
        if sum(map(nbytes, needed)) <= room:
            return position, needed
    return 0, []
