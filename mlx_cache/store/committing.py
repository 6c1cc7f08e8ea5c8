"""Putting one sequence's new blocks and checkpoints into memory and into the write queues."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mlx_cache.backends import Arrays, Backend
from mlx_cache.store.chain import Chain
from mlx_cache.store.copying import pack
from mlx_cache.store.link import Link
from mlx_cache.store.lookup import checkpoints_on
from mlx_cache.store.memory import Memory
from mlx_cache.store.residents import Checkpoint
from mlx_cache.tensors import Payload, total_nbytes, with_rows
from mlx_cache.tiers.base import Catalog, Label, Record
from mlx_cache.tiers.entry import Entry, Kind

_BATCH_NBYTES = 16 << 20


@dataclass(frozen=True)
class Commit:
    """The state of ``chain``'s tokens. The arrays stay the caller's."""

    chain: Chain
    rows: Arrays  # each (1, ..., at least the chain's tokens, width)
    checkpoints: Mapping[int, Payload] = field(default_factory=dict)  # by position
    label: Label = field(default_factory=Label)
    superseded_before: int = 0  # checkpoints before this position are the first to be evicted,
    forks: Collection[int] = ()  # unless other prompts are expected to part there
    promote: bool = True  # also copy into memory what a slower tier has already
    persist: bool = True  # write to the tiers below memory
    resident: bool = False  # keep the arrays for the next turn,
    live: Checkpoint | None = None  # with this state of the other layers


class Committer:
    def __init__(self, backend: Backend, memory: Memory, links: Sequence[Link], used: int) -> None:
        self._backend, self._memory, self._links, self._used = backend, memory, links, used
        self._batches: dict[Link, list[Record]] = {link: [] for link in links}

    def run(self, commit: Commit) -> None:
        memory, chain = self._memory, commit.chain
        checkpoints = [chain.checkpoint(position) for position in commit.checkpoints]
        blocks = list(chain.blocks())
        blocks[-1] = blocks[-1].covered_by(memory.neighbours(blocks[-1])) or blocks[-1]
        path = sorted([*blocks, *checkpoints], key=lambda e: (e.start, e.kind, e.num_tokens))
        lacking = {link: self._touch_stored(link, path, blocks[-1]) for link in self._links}

        # Rows are no use without a checkpoint, so the deepest one is not given up for more rows.
        deepest = checkpoints_on(chain, memory, 0, chain.num_tokens)[-1:] if checkpoints else []
        memory.hold([*blocks, *deepest])
        row_nbytes = total_nbytes(with_rows(self._backend.specs(commit.rows), 1))
        has_rows = True  # whether every block so far is in memory, or below it
        try:
            for entry in path:
                wanting = [link for link in self._links if entry.key in lacking[link]]
                is_saved = len(wanting) < len(self._links)
                node = memory.nodes.get(entry.key)
                payload = node.payload if node else None
                if node is None and has_rows and (commit.promote or not is_saved):
                    if entry.kind is Kind.CHECKPOINT:
                        payload = commit.checkpoints[entry.end]
                        memory.touch(deepest, self._used)
                        deepest = [entry] if memory.insert(entry, payload) else deepest
                        memory.hold(deepest)
                    else:
                        # It may fit in the place of the shorter block that it extends.
                        if memory.has_room(row_nbytes * entry.num_tokens) or entry.replaces(
                            memory.neighbours(entry)
                        ):
                            payload = self._payload(commit, entry)
                        has_rows = payload is not None and memory.insert(entry, payload)
                        if not has_rows:
                            memory.note_eviction(entry)
                if wanting:
                    record = Record(entry, payload or self._payload(commit, entry), commit.label)
                    self._enqueue(record, wanting)
        finally:
            last = chain.block(chain.num_blocks - 1)
            kept = [*last.replaces(memory.neighbours(last)), *deepest, *path]
            memory.touch(kept, self._used)
        for link in self._links:
            self._flush(link)
        if commit.superseded_before:
            self._supersede(commit)

    def _payload(self, commit: Commit, entry: Entry) -> Payload:
        if entry.kind is Kind.CHECKPOINT:
            return commit.checkpoints[entry.end]
        return pack(self._backend, commit.rows, {}, slice(entry.start, entry.end))

    def _touch_stored(self, link: Link, path: list[Entry], tail: Entry) -> set[bytes]:
        """Touch what the tier has of the path, and return the keys of the rest."""
        held = {record.entry.key for record in link.queued()}
        held |= link.holds([entry.key for entry in path if entry.key not in held])
        stored = [entry for entry in path if entry.key in held]
        if tail.key not in held:
            longer = tail.covered_by(link.neighbours(tail))
            if longer and link.holds([longer.key]):
                stored.append(longer)
                held.add(tail.key)
        if stored:
            link.submit(functools.partial(link.tier.touch, stored, self._used))
        return {entry.key for entry in path} - held

    def _enqueue(self, record: Record, links: list[Link]) -> None:
        for link in links:
            self._batches[link].append(record)
        if any(sum(r.payload.nbytes for r in self._batches[k]) >= _BATCH_NBYTES for k in links):
            for link in self._links:
                self._flush(link)
            await_budget(self._memory, self._links)

    def _flush(self, link: Link) -> None:
        if batch := self._batches[link]:
            link.put(batch, self._used)
            self._batches[link] = []

    def _supersede(self, commit: Commit) -> None:
        chain, end, forks = commit.chain, commit.superseded_before - 1, commit.forks

        def superseded(place: Catalog) -> list[Entry]:
            return [e for e in checkpoints_on(chain, place, 0, end) if e.end not in forks]

        self._memory.supersede(superseded(self._memory))
        for tier in (link for link in self._links if link.tier.is_local):
            tier.submit(functools.partial(lambda t: t.supersede(superseded(t)), tier.tier))


def queue_nbytes(memory: Memory, links: Sequence[Link]) -> int:
    """The bytes that only the write queues hold. Mostly they share the memory tier's buffers."""
    payloads = {
        id(record.payload): record.payload.nbytes
        for link in links
        for record in link.queued()
        if (node := memory.nodes.get(record.entry.key)) is None
        or node.payload is not record.payload
    }
    return sum(payloads.values())


def await_budget(memory: Memory, links: Sequence[Link]) -> None:
    """Wait for the writers until memory and the queues together are within the limit."""
    while memory.nbytes + queue_nbytes(memory, links) > memory.limit:
        for link in links:
            link.wait(one_job=True)
