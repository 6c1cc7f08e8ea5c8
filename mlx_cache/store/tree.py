"""The radix tree of the entries in memory."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlx_cache.backends.tensors import Payload
from mlx_cache.tiers.base import Catalog
from mlx_cache.tiers.entry import TOKEN_NBYTES, Entry, Kind


@dataclass(slots=True)
class Node:
    entry: Entry
    payload: Payload
    used: int = 0
    hits: int = 0
    pins: frozenset[bytes] = frozenset()  # the pinned prompts that need it

    @property
    def nbytes(self) -> int:
        return self.payload.nbytes + len(self.entry.tokens)


class Tree(Catalog):
    """Each node is found by its key, and each parent's children are kept sorted by their tokens.

    A node's parent may lie in another tier.
    """

    name = "memory"

    def __init__(self) -> None:
        self.nodes: dict[bytes, Node] = {}
        self._children: dict[tuple[bytes, Kind], list[bytes]] = {}

    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        return self.nodes.keys() & keys

    def neighbours(self, block: Entry) -> list[bytes]:
        siblings = self._children.get((block.parent, Kind.BLOCK), [])
        at = bisect.bisect_left(siblings, block.tokens)
        return siblings[max(0, at - 1) : at + 1]

    def checkpoint_lengths(self, parents: Sequence[bytes]) -> dict[bytes, Iterable[int]]:
        return {
            parent: {len(tokens) // TOKEN_NBYTES for tokens in checkpoints}
            for parent in parents
            if (checkpoints := self._children.get((parent, Kind.CHECKPOINT)))
        }

    def link(self, node: Node) -> None:
        entry = node.entry
        self.nodes[entry.key] = node
        bisect.insort(self._children.setdefault((entry.parent, entry.kind), []), entry.tokens)

    def unlink(self, entry: Entry) -> None:
        del self.nodes[entry.key]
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
        return problems
