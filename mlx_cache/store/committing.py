"""Putting one sequence's new blocks and checkpoints into memory and into the write queues."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mlx_cache.backends import Arrays, Backend
from mlx_cache.backends.tensors import Payload, total_nbytes, with_rows
from mlx_cache.store.chain import Chain
from mlx_cache.store.copying import pack
from mlx_cache.store.link import Link
from mlx_cache.store.lookup import checkpoints_on
from mlx_cache.store.memory import Memory
from mlx_cache.store.residents import Checkpoint
from mlx_cache.tiers.base import Label, Record, Tier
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
    resident: bool = False  # keep the arrays for the next turn (see Backend.retain),
    live: Checkpoint | None = None  # with this state of the other layers


class Committer:
    """Carries out one commit, from the root down."""

    def __init__(
        self, commit: Commit, backend: Backend, memory: Memory, links: Sequence[Link], used: int
    ) -> None:
        self._commit, self._backend, self._memory, self._used = commit, backend, memory, used
        self._links = links if commit.persist else []
        self._token_nbytes = total_nbytes(with_rows(backend.specs(commit.rows), 1))
        self._batches: dict[Link, list[Record]] = {link: [] for link in self._links}
        self._deepest: list[Entry] = []  # the path's last checkpoint in memory, if it has one
        self._is_full = False  # a block did not fit in memory, so nothing after it is any use there

    def run(self) -> None:
        commit, memory, chain = self._commit, self._memory, self._commit.chain
        *whole, last = chain.blocks()
        tail = last.covered_by(memory.neighbours(last)) or last
        checkpoints = [chain.checkpoint(position) for position in commit.checkpoints]
        path = sorted([*whole, tail, *checkpoints], key=lambda e: (e.start, e.kind, e.num_tokens))
        lacking = {link: self._touch_stored(link, path, tail) for link in self._links}
        if checkpoints:
            self._deepest = checkpoints_on(chain, memory, 0, chain.num_tokens)[-1:]
        # Rows are no use without a checkpoint, so the deepest one is not given up for more rows.
        memory.hold([*whole, tail, *self._deepest])
        for entry in path:
            wanting = [link for link in self._links if entry.key in lacking[link]]
            is_saved = len(wanting) < len(self._links)
            if entry.key not in memory.nodes and (commit.promote or not is_saved):
                self._insert(entry)
            if wanting:
                self._enqueue(Record(entry, self._payload(entry), commit.label), wanting)
        memory.touch([*last.replaces(memory.neighbours(last)), *self._deepest, *path], self._used)
        for link in self._links:
            self._flush(link)
        if commit.superseded_before:
            self._supersede()

    def _insert(self, entry: Entry) -> None:
        memory = self._memory
        if self._is_full:
            return
        if entry.kind is Kind.CHECKPOINT:
            memory.touch(self._deepest, self._used)
            if memory.insert(entry, self._payload(entry)):
                self._deepest = [entry]
            memory.hold(self._deepest)
            return
        nbytes = self._token_nbytes * entry.num_tokens
        # Copy nothing that cannot fit, even in the place of a shorter block.
        may_fit = memory.has_room(nbytes) or entry.replaces(memory.neighbours(entry))
        if not (may_fit and memory.insert(entry, self._payload(entry))):
            self._is_full = True
            memory.note_eviction(entry)

    def _payload(self, entry: Entry) -> Payload:
        if node := self._memory.nodes.get(entry.key):
            return node.payload
        if entry.kind is Kind.CHECKPOINT:
            return self._commit.checkpoints[entry.end]
        return pack(self._backend, self._commit.rows, {}, slice(entry.start, entry.end))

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

    def _supersede(self) -> None:
        commit = self._commit
        chain, end, forks = commit.chain, commit.superseded_before - 1, commit.forks

        def supersede(place: Memory | Tier) -> None:  # queued, so it must not hold the arrays
            place.supersede([e for e in checkpoints_on(chain, place, 0, end) if e.end not in forks])

        supersede(self._memory)
        for link in self._links:
            if link.tier.is_local:
                link.submit(functools.partial(supersede, link.tier))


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
    while (queued := queue_nbytes(memory, links)) and memory.nbytes + queued > memory.limit:
        for link in links:
            link.wait(one_job=True)
