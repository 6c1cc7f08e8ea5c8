"""The radix tree of the entries in memory."""

import bisect
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlx_cache.store.backends.tensors import Payload
from mlx_cache.store.tiers.base import Catalog, Label
from mlx_cache.store.tiers.entry import Entry, Kind, stored_prefixes

_RECENT_NODES = 2048


@dataclass(slots=True, eq=False)
class Node:
    entry: Entry
    payload: Payload
    is_saved: bool  # the disk has it or will get it, so evicting it loses nothing
    used: int = 0
    hits: int = 0
    superseded: bool = False
    pins: frozenset[bytes] = frozenset()  # the pinned prompts that need it
    leases: int = 0  # how many requests are using it now
    unwritten_label: Label | None = None  # of a checkpoint that was not worth a write at its commit

    @property
    def nbytes(self) -> int:
        return self.payload.nbytes + len(self.entry.tokens)

    @property
    def is_evictable(self) -> bool:
        return not self.pins and not self.leases


class Tree(Catalog):
    """A tree that finds a node by its key, and keeps a parent's children sorted by tokens.

    A node's parent may lie in another tier. Hold ``lock`` to change the tree.
    """

    name = "memory"

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.nodes: dict[bytes, Node] = {}
        self.counts: Counter[Kind] = Counter()
        self._children: dict[tuple[bytes, Kind], list[bytes]] = {}

    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        with self.lock:
            return self.nodes.keys() & keys

    def neighbours(self, block: Entry) -> list[bytes]:
        with self.lock:
            siblings = self._children.get((block.parent, block.kind), [])
            at = bisect.bisect_left(siblings, block.tokens)
            return siblings[max(0, at - 1) : at + 1]

    def newest_blocks(self, prefix: Entry) -> list[bytes]:
        """Return the tokens of recent blocks that begin like ``prefix``, the newest first."""
        with self.lock:
            recent = itertools.islice(reversed(self.nodes.values()), _RECENT_NODES)
            siblings = [node.entry for node in recent if node.entry.parent == prefix.parent]
        blocks = (entry.tokens for entry in siblings if entry.kind is Kind.BLOCK)
        return [tokens for tokens in blocks if tokens.startswith(prefix.tokens)]

    def checkpoint_lengths(self, blocks: Sequence[Entry]) -> dict[bytes, Iterable[int]]:
        with self.lock:
            return {
                block.parent: stored_prefixes(block.tokens, functools.partial(_at_or_before, known))
                for block in blocks
                if (known := self._children.get((block.parent, Kind.CHECKPOINT)))
            }

    def link(self, node: Node) -> None:
        entry = node.entry
        self.nodes[entry.key] = node
        self.counts[entry.kind] += 1
        bisect.insort(self._children.setdefault((entry.parent, entry.kind), []), entry.tokens)

    def unlink(self, entry: Entry) -> None:
        del self.nodes[entry.key]
        self.counts[entry.kind] -= 1
        siblings = self._children[entry.parent, entry.kind]
        del siblings[bisect.bisect_left(siblings, entry.tokens)]
        if not siblings:
            del self._children[entry.parent, entry.kind]

    def check(self) -> list[str]:
        listed = {
            Entry(kind, parent, tokens, 0).key
            for (parent, kind), siblings in self._children.items()
            for tokens in siblings
        }
        problems = [f"memory: {k.hex()} is half in the tree" for k in listed ^ self.nodes.keys()]
        if any(siblings != sorted(siblings) for siblings in self._children.values()):
            problems.append("memory: the tree is out of order")
        if self.counts != Counter(node.entry.kind for node in self.nodes.values()):
            problems.append("memory: its count of entries is wrong")
        return problems


def _at_or_before(siblings: list[bytes], tokens: bytes) -> bytes | None:
    at = bisect.bisect_right(siblings, tokens)
    return siblings[at - 1] if at else None
