"""Finding the longest stored prefix of a prompt, across tiers. It touches no array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_cache.store.chain import Chain
from mlx_cache.store.tiers.base import Catalog
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, Entry, common_prefix
from mlx_cache.store.tiers.format import MAX_BLOCK_TOKENS

_FIRST_BATCH = 8


@dataclass(frozen=True)
class Query:
    chain: Chain
    max_tokens: int  # the most that may be resumed from
    needs_checkpoint: bool = False
    accepts: Callable[[int], bool] = lambda position: True
    window: int = 0  # if set, that many window rows before a position serve as its checkpoint
    asks_remote: bool = True


class Found(NamedTuple):
    entry: Entry
    place: Catalog


@dataclass
class Match:
    matched_tokens: int = 0
    cached_tokens: int = 0
    blocks: list[Found] = field(default_factory=list)  # these hold the cached tokens
    checkpoint: Found | None = None
    windows: list[Found] = field(default_factory=list)  # in place of a checkpoint
    departure: bytes = b""  # how a stored prompt goes on after the matched tokens, if one does
    evicted: bool = False  # more would have matched before an eviction

    @property
    def parts(self) -> list[Found]:
        return [*self.blocks, *self.windows, *filter(None, [self.checkpoint])]


def lookup(query: Query, places: Sequence[Catalog]) -> Match:
    """Find the longest match. ``places`` begin with memory, and a slower one is asked only if it
    might add enough: a token for the disk, and over a block for a remote's round trips."""
    places = [places[0], *(place for place in places[1:] if place.is_local or query.asks_remote)]
    for count in range(1, len(places)):
        match = _lookup(query, places[:count])
        tolerance = 0 if places[count].is_local or not match.parts else query.chain.block_size
        if query.max_tokens - match.cached_tokens <= tolerance:
            return match
    return _lookup(query, places)


def checkpoints_on(chain: Chain, place: Catalog, start: int, end: int) -> list[Entry]:
    """Return the place's checkpoints on this chain at positions in ``(start, end]``, in order."""
    size = chain.block_size
    blocks = [chain.block(idx) for idx in range(start // size, -(-end // size))]
    lengths = place.checkpoint_lengths(blocks) if end > start else {}
    candidates = [
        chain.checkpoint(block.start + length)
        for block in blocks
        for length in sorted(lengths.get(block.parent, ()))
        if 0 < length <= block.num_tokens and start < block.start + length <= end
    ]
    held = place.holds([entry.key for entry in candidates]) if candidates else set()
    return [entry for entry in candidates if entry.key in held]


def longest_sibling(
    block: Entry, places: Sequence[Catalog], enough: int
) -> tuple[int, Found] | None:
    """Return the stored block that holds most of this one's rows, and the position up to which it
    does. No slower place is asked once one reaches the position ``enough``."""
    best = None
    for place in places:
        for sibling in _siblings(block, place, MAX_BLOCK_TOKENS):
            best = sibling if best is None or sibling[0] > best[0] else best
        if best and best[0] >= enough:
            break
    return best


def _siblings(block: Entry, place: Catalog, block_size: int) -> list[tuple[int, Found]]:
    """Return the place's blocks that sort next to this one, each with the position where they
    part."""
    return [
        (block.start + common_prefix(tokens, block.tokens), Found(block.sibling(tokens), place))
        for tokens in place.neighbours(block)
        if 0 < len(tokens) <= block_size * TOKEN_NBYTES and not len(tokens) % TOKEN_NBYTES
    ]


def _deepest_window(query: Query, reach: int, places: Sequence[Catalog]) -> tuple[int, list[Found]]:
    """Return the deepest position up to ``reach`` with a whole window behind it, and its blocks."""
    chain, size = query.chain, query.chain.block_size
    last = (reach - 1) // size
    stored: dict[int, tuple[int, Found]] = {}  # by index: up to where a block serves, and which

    def add_partial(idx: int) -> None:
        if sibling := longest_sibling(chain.window(idx), places, enough=reach):
            stored[idx] = sibling

    def deepest() -> tuple[int, list[Found]]:
        for idx in sorted(stored, reverse=True):
            positions = range(min(reach, stored[idx][0]), idx * size, -1)
            position = next(filter(query.accepts, positions), 0)
            needed = range(max(0, position - query.window) // size, idx + 1)
            # Every block but the last must match to its end.
            if position and all(
                stored.get(n, [0])[0] >= min(position, (n + 1) * size) for n in needed
            ):
                return position, [stored[each][1] for each in needed]
        return 0, []

    add_partial(last)
    # Most lookups end within a window of the match, so only the others pay for the whole path.
    near = max(0, (last * size - query.window) // size - 1)
    for indices in (range(near, last), range(near)):
        whole = list(map(chain.window, indices))
        where = _fastest_places(whole, places)
        stored |= {
            e.start // size: (e.end, Found(e, where[e.key])) for e in whole if e.key in where
        }
        if position := deepest()[0]:
            break
    if position // size < last:  # the stored rows may go on into the next block
        add_partial(position // size)
    return deepest()


def _fastest_places(entries: list[Entry], places: Sequence[Catalog]) -> dict[bytes, Catalog]:
    where: dict[bytes, Catalog] = {}
    for place in places:
        where |= dict.fromkeys(place.holds([e.key for e in entries if e.key not in where]), place)
    return where


def _lookup(query: Query, places: Sequence[Catalog]) -> Match:
    chain = query.chain
    blocks = _whole_blocks(chain, places)
    match = Match(blocks[-1].entry.end if blocks else 0)
    tails: list[tuple[int, Found]] = []
    if len(blocks) < chain.num_blocks:
        block = chain.block(len(blocks))
        tails = [tail for place in places for tail in _siblings(block, place, chain.block_size)]
        if tails:
            match.matched_tokens, best = max(tails, key=lambda t: (t[0], t[1].entry.num_tokens))
            match.departure = best.entry.tokens[
                (match.matched_tokens - block.start) * TOKEN_NBYTES :
            ]
        if traces := block.traces(beyond=match.matched_tokens - block.start):
            match.evicted = any(place.evicted(traces) for place in places)

    reach = min(match.matched_tokens, query.max_tokens)
    if query.window and reach:
        match.cached_tokens, match.windows = _deepest_window(query, reach, places)
    if query.needs_checkpoint:
        for place in places:
            on_path = checkpoints_on(chain, place, match.cached_tokens, reach)
            if usable := [entry for entry in on_path if query.accepts(entry.end)]:
                match.cached_tokens, match.checkpoint = usable[-1].end, Found(usable[-1], place)
                match.windows = []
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
        where = _fastest_places(batch, places)
        for block in batch:
            if block.key not in where:
                return found
            found.append(Found(block, where[block.key]))
        batch_size *= 2
    return found
