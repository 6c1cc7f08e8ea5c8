"""The memory tier: the tree and the residents under one hard budget."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from mlx_cache.backends.tensors import Payload
from mlx_cache.store.chain import leaf_first
from mlx_cache.store.residents import Resident, Residents
from mlx_cache.store.tree import Node, Tree
from mlx_cache.tiers.base import SHARED_HITS
from mlx_cache.tiers.entry import Entry, Kind

_MAX_TRACES = 4096


class Memory(Tree):
    """A path is always touched from its leaf to its root, so the least recently used node is a
    leaf, and eviction needs no search. Pinned and held nodes are simply out of the queue."""

    def __init__(self, limit: int, is_saved: Callable[[Entry], bool]) -> None:
        super().__init__()
        self.limit = limit
        self.residents = Residents()
        self.evictions = 0
        self._is_saved = is_saved
        self._tree_nbytes = 0
        self._queued_nbytes = 0
        self._recent: OrderedDict[bytes, Node] = OrderedDict()
        self._superseded: OrderedDict[bytes, Node] = OrderedDict()
        self._traces: OrderedDict[bytes, None] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return self._tree_nbytes + self.residents.nbytes

    def has_room(self, nbytes: int) -> bool:
        """Whether that much would fit after every possible eviction."""
        return self._tree_nbytes - self._queued_nbytes + nbytes <= self.limit

    def hold(self, entries: Iterable[Entry]) -> None:
        """Shield the entries from eviction until they are next touched."""
        for entry in entries:
            node = self._recent.pop(entry.key, None) or self._superseded.pop(entry.key, None)
            if node is not None:
                self._queued_nbytes -= node.nbytes

    def touch(self, path: Iterable[Entry], used: int, *, hit: bool = False) -> None:
        for entry in leaf_first(path):
            if (node := self.nodes.get(entry.key)) is not None:
                self.hold([entry])
                node.used, node.hits = used, node.hits + hit
                if not node.pins:
                    self._recent[entry.key] = node
                    self._queued_nbytes += node.nbytes

    def supersede(self, checkpoints: Iterable[Entry]) -> None:
        for entry in checkpoints:
            if (node := self._recent.get(entry.key)) is not None and node.hits < SHARED_HITS:
                self._superseded[entry.key] = self._recent.pop(entry.key)

    def insert(self, entry: Entry, payload: Payload) -> bool:
        """Add a held node, in place of a shorter block that it extends, if room can be made."""
        node = Node(entry, payload)
        shorter = entry.replaces(self.neighbours(entry)) if entry.kind is Kind.BLOCK else []
        replaced = [self.nodes[old.key] for old in shorter]
        freed = sum(old.nbytes for old in replaced if old.entry.key not in self._recent)
        if not self.has_room(node.nbytes - freed):
            return False
        for old in replaced:
            node.pins, node.hits = node.pins | old.pins, node.hits + old.hits
            self._remove(old)
        while self.nbytes + node.nbytes > self.limit:
            self._evict_one()
        self.link(node)
        self._tree_nbytes += node.nbytes
        return True

    def admit(self, resident: Resident) -> None:
        """Keep a resident, at the cost only of older ones and of entries that are saved too."""
        if not self.has_room(resident.nbytes):
            return
        while self.nbytes + resident.nbytes > self.limit:
            if not self._evict_spare(resident.used):
                return
        self.residents.add(resident)

    def shrink(self, nbytes: int) -> None:
        """Evict down to that size, or to the pins."""
        while self.nbytes > nbytes and (self._queued_nbytes or self.residents.all):
            self._evict_one()

    def pin(self, pin: bytes, path: list[Entry]) -> bool:
        if not all(entry.key in self.nodes for entry in path):
            return False
        self.hold(path)
        for entry in path:
            self.nodes[entry.key].pins |= {pin}
        return True

    def unpin(self, pin: bytes, used: int) -> bool:
        path = [node for node in self.nodes.values() if pin in node.pins]
        for node in path:
            node.pins -= {pin}
        self.touch([node.entry for node in path], used)
        return bool(path)

    def evicted(self, block: Entry) -> bool:
        return block.trace() in self._traces

    def note_eviction(self, entry: Entry) -> None:
        if entry.kind is Kind.BLOCK:
            self._traces[entry.trace()] = None
            if len(self._traces) > _MAX_TRACES:
                self._traces.popitem(last=False)

    def mend(self) -> None:
        """Work out all the bookkeeping again from the nodes."""
        nodes = sorted(self.nodes.values(), key=lambda node: (-node.entry.start, -node.entry.kind))
        self._children.clear()
        for node in nodes:
            self.link(node)
            if parent := self.nodes.get(node.entry.parent):
                parent.used = max(parent.used, node.used)
        loose = sorted((node for node in nodes if not node.pins), key=lambda node: node.used)
        self._recent = OrderedDict((node.entry.key, node) for node in loose)
        self._superseded.clear()
        self._tree_nbytes = sum(node.nbytes for node in nodes)
        self._queued_nbytes = sum(node.nbytes for node in loose)

    def check(self) -> list[str]:
        queued = self._recent | self._superseded
        order = {key: place for place, key in enumerate(self._recent)}
        faults = {
            "it is over its limit": self.nbytes > self.limit,
            "its count of bytes is wrong": (
                self._tree_nbytes != sum(node.nbytes for node in self.nodes.values())
                or self._queued_nbytes != sum(node.nbytes for node in queued.values())
            ),
            "a node is neither pinned nor evictable, or both": (
                queued.keys() != {key for key, node in self.nodes.items() if not node.pins}
            ),
            "a block would be evicted before its child": any(
                order.get(node.entry.parent, place) < place
                for place, node in enumerate(self._recent.values())
            ),
        }
        return super().check() + [f"memory: {fault}" for fault, found in faults.items() if found]

    def _evict_one(self) -> None:
        if not (self.residents.all and self._evict_spare(self.residents.all[0].used + 1)):
            self._evict(next(iter((self._superseded or self._recent).values())))

    def _evict_spare(self, used_before: int) -> bool:
        """Evict the older of a resident and the next entry, provided that no state is lost."""
        residents = self.residents.all
        node = next(iter((self._superseded or self._recent).values()), None)
        cutoff = min(used_before, residents[0].used) if residents else used_before
        if node is not None and node.used < cutoff and self._is_saved(node.entry):
            self._evict(node)
        elif residents:
            del residents[0]
        else:
            return False
        return True

    def _evict(self, node: Node) -> None:
        self._remove(node)
        self.note_eviction(node.entry)
        self.evictions += 1

    def _remove(self, node: Node) -> None:
        self.hold([node.entry])
        self.unlink(node.entry)
        self._tree_nbytes -= node.nbytes
