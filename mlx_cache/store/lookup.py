"""Finding the longest stored prefix of a prompt, across tiers. It touches no array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_cache.store.chain import Chain
from mlx_cache.tiers.base import Catalog
from mlx_cache.tiers.entry import TOKEN_NBYTES, Entry, common_prefix

_FIRST_BATCH = 8


@dataclass(frozen=True)
class Query:
    chain: Chain
    max_tokens: int  # the most that may be resumed from
    needs_checkpoint: bool = False
    accepts: Callable[[int], bool] = lambda position: True


class Found(NamedTuple):
    entry: Entry
    place: Catalog


@dataclass
class Match:
    matched_tokens: int = 0
    cached_tokens: int = 0
    blocks: list[Found] = field(default_factory=list)  # those that hold the cached tokens
    checkpoint: Found | None = None
    departure: bytes = b""  # how a stored prompt goes on after the matched tokens, if one does
    evicted: bool = False  # more would have matched before an eviction

    @property
    def parts(self) -> list[Found]:
        return [*self.blocks, self.checkpoint] if self.checkpoint else self.blocks


def lookup(query: Query, places: Sequence[Catalog]) -> Match:
    """``places`` begin with memory. A slower one is asked only if it might add enough: for the
    disk, a token; for a remote, whose round trips cost more than a few tokens, over a block."""
    for count in range(1, len(places)):
        match = _lookup(query, places[:count])
        tolerance = 0 if places[count].is_local or not match.parts else query.chain.block_size
        if query.max_tokens - match.cached_tokens <= tolerance:
            return match
    return _lookup(query, places)


def checkpoints_on(chain: Chain, place: Catalog, start: int, end: int) -> list[Entry]:
    """The place's checkpoints on this chain at positions in ``(start, end]``, in order."""
    size = chain.block_size
    blocks = [chain.block(idx) for idx in range(start // size, -(-end // size))]
    lengths = place.checkpoint_lengths([block.parent for block in blocks]) if end > start else {}
    candidates = [
        chain.checkpoint(block.start + length)
        for block in blocks
        for length in sorted(lengths.get(block.parent, ()))
        if 0 < length <= block.num_tokens and start < block.start + length <= end
    ]
    held = place.holds([entry.key for entry in candidates])
    return [entry for entry in candidates if entry.key in held]


def _lookup(query: Query, places: Sequence[Catalog]) -> Match:
    chain = query.chain
    blocks = _whole_blocks(chain, places)
    match = Match(blocks[-1].entry.end if blocks else 0)
    tails: list[tuple[int, Found]] = []
    if len(blocks) < chain.num_blocks:
        block = chain.block(len(blocks))
        tails = [
            (block.start + common_prefix(tokens, block.tokens), Found(block.sibling(tokens), place))
            for place in places
            for tokens in place.neighbours(block)
            if 0 < len(tokens) <= chain.block_size * TOKEN_NBYTES and not len(tokens) % TOKEN_NBYTES
        ]
        if tails:
            match.matched_tokens, best = max(tails, key=lambda t: (t[0], t[1].entry.num_tokens))
            match.departure = best.entry.tokens[
                (match.matched_tokens - block.start) * TOKEN_NBYTES :
            ]
        if match.matched_tokens < min(block.start + 8, chain.num_tokens):
            match.evicted = any(place.evicted(block) for place in places)

    reach = min(match.matched_tokens, query.max_tokens)
    if query.needs_checkpoint:
        for place in places:
            on_path = checkpoints_on(chain, place, match.cached_tokens, reach)
            if usable := [entry for entry in on_path if query.accepts(entry.end)]:
                match.cached_tokens, match.checkpoint = usable[-1].end, Found(usable[-1], place)
    else:
        match.cached_tokens = next(filter(query.accepts, range(reach, 0, -1)), 0)

    num_blocks = -(-match.cached_tokens // chain.block_size)
    match.blocks = blocks[:num_blocks]
    if num_blocks > len(blocks):
        match.blocks.append(next(tail for end, tail in tails if end >= match.cached_tokens))
    return match


def _whole_blocks(chain: Chain, places: Sequence[Catalog]) -> list[Found]:
    """The chain's leading blocks that are stored just as they are, each in its fastest place."""
    found: list[Found] = []
    batch_size = _FIRST_BATCH if len(places) == 1 else chain.num_blocks  # one round trip a tier
    while len(found) < chain.num_blocks:
        last = min(len(found) + batch_size, chain.num_blocks)
        batch = [chain.block(idx) for idx in range(len(found), last)]
        where: dict[bytes, Catalog] = {}
        for place in places:
            where |= dict.fromkeys(place.holds([b.key for b in batch if b.key not in where]), place)
        for block in batch:
            if block.key not in where:
                return found
            found.append(Found(block, where[block.key]))
        batch_size *= 2
    return found
