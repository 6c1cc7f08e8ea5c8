"""Taking one prompt's entries out of a store, and putting a bundle's into a tier."""

import time
from collections.abc import Iterator, Sequence

from mlx_cache.errors import CacheError
from mlx_cache.store.backends import Backend
from mlx_cache.store.backends.tensors import Payload, with_rows
from mlx_cache.store.chain import Chain
from mlx_cache.store.copying import filled_payload, new_payload, place_rows
from mlx_cache.store.lookup import Query, lookup
from mlx_cache.store.memory import Lease
from mlx_cache.store.restoring import Restorer
from mlx_cache.store.tiers.base import Catalog, Label, Record, Tier
from mlx_cache.store.tiers.bundle_file import Bundle
from mlx_cache.store.tiers.disk import DiskTier
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, Entry, Kind, common_prefix, path_order

_NO_ROOM = "it does not fit within memory_limit or disk_limit"


def prompt_records(
    places: Sequence[Catalog],
    backend: Backend,
    chain: Chain,
    positions: Sequence[int],
    window: int,
    label: Label,
) -> Iterator[Record]:
    """Return the chain's blocks, and what it takes to resume at or before each position, parents
    first. They hold nothing of another prompt: a longer block is cut, and each gets the label
    given."""
    whole = lookup(Query(chain, chain.num_tokens), places)
    matches = [lookup(Query(chain, at, True, window=window), places) for at in positions]
    if whole.cached_tokens < chain.num_tokens or (matches and not any(m.parts for m in matches)):
        raise CacheError(f"cannot export the prompt: {_NO_ROOM}")
    parts = [*whole.blocks, *(p for match in matches for p in match.parts[len(match.blocks) :])]
    found = {_own_part(part.entry, chain): part for part in parts}
    for entry in sorted(found, key=path_order):
        if (payload := Restorer(backend, Lease(0)).payload(found[entry])) is None:
            raise CacheError("cannot export the prompt: a part of it has just been lost")
        is_cut = entry.num_tokens < found[entry].entry.num_tokens
        yield Record(entry, _first_rows(payload, entry.num_tokens) if is_cut else payload, label)


def require_room_for(bundle: Bundle, tier: Tier) -> None:
    """Raise ``CacheError`` if the bundle cannot fit, or ``TierError``. This changes nothing."""
    files = {_as_stored(entry, tier): nbytes for entry, nbytes in bundle.file_nbytes.items()}
    usage = tier.usage()
    stays = _holds_all(tier, list(files)) and usage.get("bytes", 0) <= usage.get("limit", 0)
    if not stays and not tier.fits(files):
        raise CacheError(
            "cannot import the bundle: it is larger than the disk limit, less the pins"
        )


def store_bundle(bundle: Bundle, tier: Tier, *, pin: bool) -> None:
    """Write the bundle's entries to the tier. Raise ``TierError`` if it cannot be used."""
    entries, used = [header.entry for header in bundle.headers], time.time_ns()
    tier.touch([_as_stored(entry, tier) for entry in entries], used)
    for reader in bundle.readers():
        header = reader.header
        payload = filled_payload(header.specs, header.meta, reader.tensors())
        tier.put([Record(header.entry, payload, header.label)], used)
    stored = [_as_stored(entry, tier) for entry in entries]
    if not _holds_all(tier, stored):
        raise CacheError("only a part of the bundle was stored: the rest does not fit")
    if isinstance(tier, DiskTier):
        tier.mark_forks([entry for entry in stored if entry.kind is not Kind.BLOCK])
        if pin and not tier.pin(bundle.last_block.entry.key, stored):
            raise CacheError("cannot pin the bundle: a part of it has just been lost")


def _holds_all(tier: Tier, entries: list[Entry]) -> bool:
    return len(tier.holds([entry.key for entry in entries])) == len(set(entries))


def _as_stored(entry: Entry, tier: Tier) -> Entry:
    """Return the entry, or the longer block that the tier keeps in its place."""
    longer = entry.kind is not Kind.CHECKPOINT and entry.covered_by(tier.neighbours(entry))
    return longer or entry


def _own_part(entry: Entry, chain: Chain) -> Entry:
    shared = common_prefix(entry.tokens, chain.tokens[entry.start * TOKEN_NBYTES :])
    return entry.sibling(entry.tokens[: shared * TOKEN_NBYTES])


def _first_rows(payload: Payload, count: int) -> Payload:
    cut = new_payload(with_rows(payload.specs, count), payload.meta)
    place_rows(payload.views().items(), cut.views(), slice(0, count))
    return cut
