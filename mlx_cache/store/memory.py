"""The memory tier: the tree and the residents under one hard budget.

Its lock is the store's only one. Nothing here copies an array, reads a file or waits.
"""

import functools
import heapq
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from mlx_cache.store.backends.tensors import Payload
from mlx_cache.store.chain import Chain
from mlx_cache.store.residents import Resident, Residents
from mlx_cache.store.tiers.base import Label, Pin, prompt_id
from mlx_cache.store.tiers.entry import Entry, Kind
from mlx_cache.store.tiers.eviction import FORK_HITS, eviction_rank
from mlx_cache.store.tree import Node, Tree

_MAX_TRACES = 16384
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(eq=False)
class Lease:
    """Nodes that cannot be evicted until it is released, so they can be used without the lock."""

    used: int  # the time with which the request touches its entries, in every tier
    nodes: dict[bytes, Node] = field(default_factory=dict)
    path: list[Entry] = field(default_factory=list)  # all that it asked for, in memory or not
    is_open: bool = True


def _locked(method: F) -> F:
    @functools.wraps(method)
    def locked(self: "Memory", *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            try:
                return method(self, *args, **kwargs)
            except BaseException:  # Ctrl-C can land between any two steps of the bookkeeping
                self.mend()
                raise

    return cast(F, locked)


def _releasing(method: F) -> F:
    """Wrap a method so that, if it evicts a resident, the array library's pool of buffers is
    emptied afterwards, without the lock."""

    @functools.wraps(method)
    def releasing(self: "Memory", *args: Any, **kwargs: Any) -> Any:
        before = self.residents.evictions
        result = method(self, *args, **kwargs)
        if self.residents.evictions != before:
            self.release_buffers()
        return result

    return cast(F, releasing)


class Memory(Tree):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self.residents = Residents()
        self.release_buffers: Callable[[], None] = lambda: None
        self.pins: dict[bytes, Pin] = {}
        self.pinned_chains: dict[bytes, Chain] = {}  # under the same keys
        self.evictions = 0
        self._clock = 0
        self._tree_nbytes = 0
        self._evictable_nbytes = 0
        self._leases: set[Lease] = set()
        # Evictable nodes by rank. An item is out of date unless it is in `_tickets`.
        self._heap: list[tuple[tuple[int, ...], int, bytes]] = []
        self._tickets: dict[bytes, int] = {}
        self._counter = itertools.count()
        self._traces: OrderedDict[bytes, None] = OrderedDict()
        self._evicted: list[bytes] = []

    @property
    def nbytes(self) -> int:
        return self._tree_nbytes + self.residents.nbytes

    @_locked
    def room_nbytes(self) -> int:
        """Return how many bytes would fit after every possible eviction."""
        return self.limit - self._tree_nbytes + self._evictable_nbytes

    def share_nbytes(self) -> int:
        """Return how much a prompt that cannot be held whole may take. It leaves a quarter to
        others."""
        return max(self.free_nbytes(), self.room_nbytes() - self.limit // 4)

    def free_nbytes(self) -> int:
        """Return how many bytes would fit if only residents were evicted."""
        return self.limit - self._tree_nbytes

    @_locked
    def now(self) -> int:
        self._clock = max(self._clock + 1, time.time_ns())
        return self._clock

    @_locked
    def acquire(self, lease: Lease, entries: Iterable[Entry]) -> None:
        """Add to the lease those of the entries that are here."""
        self._leases.add(lease)
        for entry in entries:
            lease.path.append(entry)
            if (node := self.nodes.get(entry.key)) and lease.nodes.get(entry.key) is not node:
                lease.nodes[entry.key] = node
                node.leases += 1
                self._dequeue(node)

    @_locked
    def release(self, lease: Lease) -> None:
        """End the lease. Its whole path counts as just used."""
        self._leases.discard(lease)
        for node in lease.nodes.values():
            node.leases -= 1
        self.touch(lease.path, lease.used)

    @_locked
    def count_hit(self, lease: Lease) -> None:
        for node in lease.nodes.values():
            node.hits += node.entry.kind is Kind.BLOCK

    @_releasing
    @_locked
    def insert(self, lease: Lease, entry: Entry, payload: Payload, *, is_saved: bool) -> bool:
        """Add a leased node, in place of a shorter block that it extends, if room can be made."""
        if entry.kind is not Kind.CHECKPOINT:  # another thread may have been quicker
            entry = entry.covered_by(self.neighbours(entry)) or entry
        if entry.key not in self.nodes:
            node = Node(entry, payload, is_saved)
            replaced = [self.nodes[old.key] for old in self.replaced_by(entry)]
            freed = sum(old.nbytes for old in replaced if not old.is_evictable)
            if node.nbytes - freed > self.room_nbytes():
                return False
            for old in replaced:
                node.pins, node.hits = node.pins | old.pins, node.hits + old.hits
                self._remove(old)
            self._shrink(self.limit - node.nbytes)
            self.link(node)
            self._tree_nbytes += node.nbytes
        self.acquire(lease, [entry])
        return True

    def replaced_by(self, entry: Entry) -> list[Entry]:
        return [] if entry.kind is Kind.CHECKPOINT else entry.replaces(self.neighbours(entry))

    @_locked
    def supersede(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if (node := self.nodes.get(entry.key)) and node.hits < FORK_HITS:
                node.superseded = True
                self._enqueue(node)

    @_locked
    def touch(self, entries: Iterable[Entry], used: int) -> None:
        for key in {entry.key for entry in entries}:
            if node := self.nodes.get(key):
                node.used, node.superseded = max(node.used, used), False
                self._enqueue(node)

    @_locked
    def mark_forks(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if node := self.nodes.get(entry.key):
                node.hits = max(node.hits, FORK_HITS)

    @_locked
    def drop(self, entries: Iterable[Entry]) -> set[bytes]:
        """Remove the entries, but for forks and those in use. Returns the keys of those."""
        nodes = [self.nodes[entry.key] for entry in entries if entry.key in self.nodes]
        for node in nodes:
            if node.is_evictable and node.hits < FORK_HITS:
                self._remove(node)
        return self.holds([node.entry.key for node in nodes])

    @_releasing
    @_locked
    def give_up(self, saved: Iterable[Entry]) -> None:
        """Remove the residents, and those of the entries that are neither pinned nor in use."""
        self.residents.evict(len(self.residents.all))
        for entry in saved:
            if (node := self.nodes.get(entry.key)) and node.is_evictable:
                self._remove(node)

    @_locked
    def take_evicted(self) -> list[bytes]:
        """Return the keys of the nodes that have been evicted since the last call."""
        evicted, self._evicted = self._evicted, []
        return evicted

    @_releasing
    @_locked
    def admit(self, resident: Resident) -> None:
        """Keep a resident, at the cost only of older ones and of entries that are saved too."""
        if resident.nbytes > self.room_nbytes():
            return
        while self.nbytes + resident.nbytes > self.limit:
            if not self._evict_spare(resident.used):
                return
        self.residents.add(resident)

    @_locked
    def take_resident(self, chain: Chain, num_tokens: int) -> Resident | None:
        return self.residents.take(chain, num_tokens)

    @_locked
    def drop_continued_residents(self, chain: Chain) -> None:
        self.residents.drop_continued(chain)

    @_releasing
    @_locked
    def shrink(self, nbytes: int) -> None:
        """Evict down to that size, or until only pinned and leased nodes are left."""
        self._shrink(nbytes)

    def _shrink(self, nbytes: int) -> None:
        while self.nbytes > nbytes:
            if self.residents.all:
                self._evict_spare(self.residents.all[0].used + 1)
            elif node := self._next_victim():
                self._evict(node)
            else:
                return

    @_locked
    def pin(self, chain: Chain, path: list[Entry], label: Label) -> bool:
        if not all(entry.key in self.nodes for entry in path):
            return False
        nbytes = sum(self.nodes[entry.key].nbytes for entry in path)
        self.pins[chain.key] = Pin(
            prompt_id(chain.key), label.model, chain.num_tokens, nbytes, label.public_text
        )
        self.pinned_chains[chain.key] = Chain(chain.namespace, chain.tokens, chain.block_size)
        for entry in path:
            self.nodes[entry.key].pins |= {chain.key}
            self._dequeue(self.nodes[entry.key])
        return True

    @_locked
    def unpin(self, pin: bytes) -> bool:
        path = [node for node in self.nodes.values() if pin in node.pins]
        for node in path:
            node.pins -= {pin}
        self.pins.pop(pin, None)
        self.pinned_chains.pop(pin, None)
        self.touch([node.entry for node in path], self.now())
        return bool(path)

    @_releasing
    @_locked
    def clear(self) -> None:
        """Drop everything. A lease keeps its own references to the nodes that it is using."""
        self.nodes, self.pins, self.pinned_chains, self._evicted = {}, {}, {}, []
        self.residents.evict(len(self.residents.all))
        self._traces.clear()
        self.mend()

    def evicted(self, traces: Sequence[bytes]) -> bool:
        return any(trace in self._traces for trace in traces)

    @_locked
    def note_eviction(self, entry: Entry) -> None:
        if entry.kind is Kind.BLOCK:
            self._traces.update(dict.fromkeys(entry.traces()))
            while len(self._traces) > _MAX_TRACES:
                self._traces.popitem(last=False)

    def mend(self) -> None:
        """Work out all the bookkeeping again from the nodes and the open leases."""
        with self.lock:
            self._leases = {lease for lease in self._leases if lease.is_open}
            self._children, self._heap, self._tickets, self._evictable_nbytes = {}, [], {}, 0
            self.counts.clear()
            for node in sorted(self.nodes.values(), key=lambda node: -node.entry.start):
                node.leases = sum(lease.nodes.get(node.entry.key) is node for lease in self._leases)
                if parent := self.nodes.get(node.entry.parent):
                    parent.used = max(parent.used, node.used)
                self.link(node)
                self._enqueue(node)
            self._tree_nbytes = sum(node.nbytes for node in self.nodes.values())

    @_locked
    def check(self) -> list[str]:
        evictable = {key: node for key, node in self.nodes.items() if node.is_evictable}
        faults = {
            "it is over its limit": self.nbytes > self.limit,
            "its count of bytes is wrong": (
                self._tree_nbytes != sum(node.nbytes for node in self.nodes.values())
                or self._evictable_nbytes != sum(node.nbytes for node in evictable.values())
            ),
            "its eviction queue is out of date": self._tickets.keys() != evictable.keys(),
            "a block would be evicted before its child": any(
                eviction_rank(evictable.get(node.entry.parent, node)) < eviction_rank(node)
                for node in evictable.values()
                if not evictable.get(node.entry.parent, node).superseded
            ),
        }
        return super().check() + [f"memory: {fault}" for fault, found in faults.items() if found]

    def _enqueue(self, node: Node) -> None:
        """Give the node its place in the eviction order, if it may be evicted."""
        self._dequeue(node)
        if not node.is_evictable:
            return
        ticket = self._tickets[node.entry.key] = next(self._counter)
        self._evictable_nbytes += node.nbytes
        heapq.heappush(self._heap, (eviction_rank(node), ticket, node.entry.key))
        if len(self._heap) > 2 * len(self.nodes) + 64:
            self._heap = sorted(i for i in self._heap if self._tickets.get(i[2]) == i[1])

    def _dequeue(self, node: Node) -> None:
        if self._tickets.pop(node.entry.key, None) is not None:
            self._evictable_nbytes -= node.nbytes

    def _next_victim(self) -> Node | None:
        while self._heap:
            _, ticket, key = self._heap[0]
            if self._tickets.get(key) == ticket:
                return self.nodes[key]
            heapq.heappop(self._heap)
        return None

    def _evict_spare(self, used_before: int) -> bool:
        """Evict the older of a resident and the next entry, provided that no state is lost."""
        residents, node = self.residents.all, self._next_victim()
        cutoff = min(used_before, residents[0].used) if residents else used_before
        if node is not None and node.used < cutoff and node.is_saved:
            self._evict(node)
        elif residents:
            self.residents.evict(1)
        else:
            return False
        return True

    def _evict(self, node: Node) -> None:
        self._remove(node)
        self.note_eviction(node.entry)
        self._evicted.append(node.entry.key)
        self.evictions += 1

    def _remove(self, node: Node) -> None:
        self._dequeue(node)
        self.unlink(node.entry)
        self._tree_nbytes -= node.nbytes
