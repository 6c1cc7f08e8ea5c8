"""Choosing, for people to look at, the stored prompt that is most like a prompt that missed.

All the candidates share the same first tokens with it. They are compared by what follows.
"""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np

from mlx_cache.store.tiers.base import Catalog
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, Entry, common_prefix
from mlx_cache.tokens import TOKEN_DTYPE

COMPARED_TOKENS = 128
_AFTER_ALL = b"\xff" * (4 * TOKEN_NBYTES)  # it sorts after any tokens that follow a prefix


def branches(prefix: Entry, place: Catalog, num_probes: int) -> list[bytes]:
    """Return the tokens of the place's blocks that begin like ``prefix``. If there are too many for
    that many lookups, those that part from each other earliest, so that one large family of prompts
    does not crowd out the others."""

    def around(tokens: bytes) -> list[bytes]:
        found = place.neighbours(prefix.sibling(tokens))
        return [t for t in found if t.startswith(prefix.tokens) and not len(t) % TOKEN_NBYTES]

    def add_range(first: bytes, last: bytes) -> None:
        found.update(dict.fromkeys([first, last]))
        if first < last:
            heapq.heappush(ranges, (common_prefix(first, last), first, last))

    found: dict[bytes, None] = {}
    ranges: list[tuple[int, bytes, bytes]] = []  # of blocks in sorted order, by where they part
    if (firsts := around(prefix.tokens)) and (lasts := around(prefix.tokens + _AFTER_ALL)):
        add_range(firsts[0], lasts[-1])
    for _ in range(num_probes):
        if not ranges:
            break
        shared, first, last = heapq.heappop(ranges)
        branch = first[: (shared + 1) * TOKEN_NBYTES]
        sides = around(branch + (b"\0" if last.startswith(first) else _AFTER_ALL))
        if len(sides) == 2:  # or another thread has just evicted one
            add_range(first, sides[0])
            add_range(sides[1], last)
    return list(found)


def most_like(tokens: bytes, candidates: Iterable[bytes]) -> bytes:
    """Return the first candidate that shares the most runs of three tokens with ``tokens``."""
    runs = set(_runs(tokens))
    return max(candidates, key=lambda other: len(runs.intersection(_runs(other))))


def _runs(tokens: bytes) -> Iterator[tuple[int, int, int]]:
    ids = np.frombuffer(tokens, TOKEN_DTYPE)[:COMPARED_TOKENS].tolist()
    return zip(ids, ids[1:], ids[2:], strict=False)
