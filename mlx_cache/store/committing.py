"""Putting one sequence's new blocks and checkpoints into memory and into the write queues."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mlx_cache.backends import Arrays, Backend
from mlx_cache.backends.tensors import Payload, total_nbytes, with_rows
from mlx_cache.store.chain import Chain
from mlx_cache.store.copying import pack
from mlx_cache.store.lookup import checkpoints_on
from mlx_cache.store.memory import Lease, Memory
from mlx_cache.store.residents import Checkpoint, Resident
from mlx_cache.store.writer import BATCH_NBYTES, TierWriter, await_budget
from mlx_cache.tiers.base import Label, Record, Tier
from mlx_cache.tiers.entry import Entry, Kind


@dataclass(frozen=True)
class Commit:
    """The state of ``chain``'s tokens. The arrays stay the caller's."""

    chain: Chain
    rows: Arrays  # each (1, ..., at least the chain's tokens, width)
    checkpoints: Mapping[int, Checkpoint] = field(default_factory=dict)  # by position
    label: Label = field(default_factory=Label)
    superseded_before: int = 0  # checkpoints before this position are the first to be evicted,
    forks: Collection[int] = ()  # unless other prompts are expected to part there
    persist: bool = True  # write to the tiers below memory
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

    def run(self) -> None:
        commit, memory, chain = self._commit, self._memory, self._commit.chain
        blocks = list(chain.blocks())
        checkpoints = [chain.checkpoint(position) for position in sorted(commit.checkpoints)]
        if commit.resident:
            memory.drop_continued_residents(chain)
        with memory.lock:
            blocks[-1] = blocks[-1].covered_by(memory.neighbours(blocks[-1])) or blocks[-1]
            memory.acquire(self._lease, blocks)
        self._fill_memory(blocks, checkpoints)
        self._save(sorted([*blocks, *checkpoints], key=lambda e: (e.start, e.kind, e.num_tokens)))
        if commit.resident:
            memory.admit(self._resident())

    def supersede(self) -> None:
        commit = self._commit
        chain, end, forks = commit.chain, commit.superseded_before - 1, commit.forks

        def supersede(place: Memory | Tier) -> None:  # queued, so it must not hold the arrays
            place.supersede([e for e in checkpoints_on(chain, place, 0, end) if e.end not in forks])

        if end > 0:
            supersede(self._memory)
            for writer in self._writers:
                if writer.is_local:
                    writer.submit(functools.partial(supersede, writer.tier))

    def _fill_memory(self, blocks: list[Entry], checkpoints: list[Entry]) -> None:
        """Store the longest prefix that a request could resume from, and then what else fits."""
        needed = self._deepest_that_fits(blocks, checkpoints) if checkpoints else blocks
        stored = next((n for n, entry in enumerate(needed) if not self._insert(entry)), None)
        if stored is None and needed:
            for checkpoint in reversed(checkpoints):
                if checkpoint.end < needed[-1].end:
                    self._insert(checkpoint)
        if left_out := blocks[sum(entry.kind is Kind.BLOCK for entry in needed[:stored]) :]:
            self._memory.note_eviction(left_out[0])
            self._memory.acquire(self._lease, self._memory.replaced_by(left_out[0]))

    def _deepest_that_fits(self, blocks: list[Entry], checkpoints: list[Entry]) -> list[Entry]:
        """The blocks and the checkpoint of the deepest position for which memory has room."""
        chain, room = self._commit.chain, self._memory.room_nbytes()
        known = checkpoints_on(chain, self._memory, 0, chain.num_tokens)[-1:]
        for checkpoint in sorted([*known, *checkpoints], key=lambda entry: -entry.end):
            is_last = checkpoint.end >= checkpoints[-1].end
            needed = [*(b for b in blocks if is_last or b.start < checkpoint.end), checkpoint]
            if sum(map(self._added_nbytes, needed)) <= room:
                return needed
        return []

    def _added_nbytes(self, entry: Entry) -> int:
        """How much of the memory's room the entry would take."""
        if node := self._memory.nodes.get(entry.key):
            return node.nbytes if node.is_evictable else 0
        if entry.kind is Kind.BLOCK:
            return self._token_nbytes * entry.num_tokens + len(entry.tokens)
        checkpoint = self._commit.checkpoints.get(entry.end, Checkpoint({}, {}))
        return total_nbytes(self._backend.specs(checkpoint.arrays)) + len(entry.tokens)

    def _insert(self, entry: Entry) -> bool:
        memory, lease = self._memory, self._lease
        memory.acquire(lease, [entry])
        if entry.key in lease.nodes:
            return True
        # Copy nothing that cannot fit, even in the place of a shorter block.
        if self._added_nbytes(entry) > memory.room_nbytes() and not memory.replaced_by(entry):
            return False
        is_saved = any(writer.is_local for writer in self._writers)
        payload = self._copy(entry)
        return payload is not None and memory.insert(lease, entry, payload, is_saved=is_saved)

    def _save(self, path: list[Entry]) -> None:
        """Queue the path for each tier. Only for what memory could not take is a tier asked
        here, and not in the background, because that must be copied now or never."""
        nodes, label, used = self._lease.nodes, self._commit.label, self._lease.used
        outside = [entry for entry in path if entry.key not in nodes]
        held = {w: w.holds([entry.key for entry in outside]) for w in self._writers}
        for writer, keys in held.items():
            if stored := [entry for entry in outside if entry.key in keys]:
                writer.submit(functools.partial(writer.tier.touch, stored, used))
        batch: list[Record] = []
        for entry in path if held else ():
            if entry.key in nodes:
                batch.append(Record(entry, nodes[entry.key].payload, label))
            elif any(entry.key not in keys for keys in held.values()):
                batch += [
                    Record(entry, payload, label) for payload in [self._copy(entry)] if payload
                ]
            if entry is path[-1] or self._copied_nbytes >= BATCH_NBYTES:
                for writer in self._writers:
                    writer.save(batch, used)
                batch = []

    def _copy(self, entry: Entry) -> Payload | None:
        """None for a checkpoint that was in memory when the commit began, and has gone since."""
        if self._copied_nbytes >= BATCH_NBYTES:
            await_budget(self._memory, self._all_writers)
            self._copied_nbytes = 0
        if entry.kind is Kind.BLOCK:
            payload = pack(self._backend, self._commit.rows, {}, slice(entry.start, entry.end))
        elif checkpoint := self._commit.checkpoints.get(entry.end):
            payload = pack(self._backend, checkpoint.arrays, checkpoint.meta)
        else:
            return None
        self._copied_nbytes += payload.nbytes
        return payload

    def _resident(self) -> Resident:
        chain = self._commit.chain
        rows, nbytes = self._backend.retain(self._commit.rows)
        if live := self._commit.checkpoints.get(chain.num_tokens):
            arrays, live_nbytes = self._backend.retain(live.arrays)
            live, nbytes = Checkpoint(arrays, live.meta), nbytes + live_nbytes
        nbytes += len(chain.tokens)
        return Resident(chain.namespace, chain.tokens, rows, live, nbytes, self._lease.used)
