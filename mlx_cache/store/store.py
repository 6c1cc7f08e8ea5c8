"""The prefix store: memory, and the tiers below it.

Threads may share it. Only ``Memory`` has a lock, and holds it only for bookkeeping. A request
leases the entries that it uses, and copies, reads and waits without the lock.
"""

import contextlib
import errno
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlx_cache.errors import CacheError
from mlx_cache.store.backends import Backend
from mlx_cache.store.backends.tensors import Specs, difference, total_nbytes, with_rows
from mlx_cache.store.behaviour import Behaviour, Variants
from mlx_cache.store.chain import Chain
from mlx_cache.store.committing import Commit, Committer
from mlx_cache.store.conversations import Conversations
from mlx_cache.store.guarded import GuardedTier
from mlx_cache.store.likeness import COMPARED_TOKENS, branches, most_like
from mlx_cache.store.lookup import Found, Match, Query, lookup
from mlx_cache.store.memory import Lease, Memory
from mlx_cache.store.notes import Notes
from mlx_cache.store.reasons import Cause, Reason
from mlx_cache.store.restoring import MisfitError, Restored, Restorer
from mlx_cache.store.thinning import Thinner
from mlx_cache.store.tiers.base import Catalog, Label, Origin, Pin, Record, Tier, TierError
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, Entry, Kind, path_order
from mlx_cache.store.tiers.format import NewerFormatError
from mlx_cache.store.writer import DiskWriter, TierWriter, await_budget, queue_nbytes

logger = logging.getLogger("mlx_cache")

_MAX_ATTEMPTS = 8
_SHORT_HIT_DIVISOR = 8
_NO_LABEL = Label()
_MAX_EMPTY_NAMESPACES = 4096
_TYPICAL_TOKEN_NBYTES = 32 << 10


class PrefixStore:
    def __init__(self, backend: Backend, memory_limit: int, tiers: Sequence[Tier] = ()) -> None:
        self.backend = backend
        self.memory = Memory(memory_limit)
        self.writers = [
            (DiskWriter if tier.is_local else TierWriter)(tier, self.memory) for tier in tiers
        ]
        self.disk = next((each for each in self.writers if isinstance(each, DiskWriter)), None)
        self.conversations, self.notes = Conversations(), Notes(self.disk)
        self._variants = Variants()
        self.damaged = 0
        self._empty_namespaces: set[bytes] = set()
        for writer in self.writers:
            writer.attempt(writer.tier.start, None)

    @property
    def places(self) -> list[Catalog]:
        """The fastest first."""
        return [self.memory, *self.writers]

    @property
    def _local_places(self) -> list[Catalog]:
        return [self.memory, self.disk] if self.disk else [self.memory]

    def peek(self, query: Query) -> Restored:
        """Return what ``restore`` would find, without reading or touching it."""
        match = lookup(query, self.places)
        return Restored(match, tier=self._slowest(match.parts) if match.parts else None)

    def prefetch(self, query: Query) -> Restored:
        """Peek, and copy into memory what lies below it, as far as half of the room goes. What
        cannot be read is left for ``restore`` to report."""
        found, memory = self.peek(query), self.memory
        parts = sorted(found.match.parts, key=lambda part: path_order(part.entry))
        if not (below := [part for part in parts if part.place is not memory]):
            return found
        with self._leasing() as lease:
            room_nbytes = memory.room_nbytes() // 2
            memory.acquire(lease, [part.entry for part in parts])
            restorer = Restorer(self.backend, lease, query.chain.behaviour)
            is_open = room_nbytes > 0 and restorer.fetch(below, _TYPICAL_TOKEN_NBYTES)
            for part in parts if is_open else ():
                if part.entry.key in lease.nodes:
                    continue
                payload, is_saved = restorer.payload(part), part.place.is_local
                if payload is None or (room_nbytes := room_nbytes - payload.nbytes) < 0:
                    break
                if not memory.insert(lease, part.entry, payload, is_saved=is_saved):
                    break
        await_budget(memory, self.writers)
        return found

    def has_earlier(self, namespace: bytes, asks_remote: bool = True) -> bool:
        """Tell whether a tier has anything in a namespace to which only an earlier release wrote.
        Nothing new arrives there, so the tiers are asked only until they have none."""
        if namespace in self._empty_namespaces:
            return False
        faults = [writer.faults for writer in self.writers]
        asked = [writer for writer in self.writers if writer.is_local or asks_remote]
        if any(writer.neighbours(Entry(Kind.BLOCK, namespace, b"", 0)) for writer in asked):
            return True
        if len(self._empty_namespaces) >= _MAX_EMPTY_NAMESPACES:
            self._empty_namespaces.clear()
        if faults == [writer.faults for writer in asked]:
            self._empty_namespaces.add(namespace)
        return False

    def variant_for(self, namespace: bytes, behaviour: Behaviour) -> str:
        """Return what sets this behaviour's entries apart from others' with the same content."""
        return self._variants.choose(namespace, behaviour, self._stored_meta)

    def origins(self, model: str, salt_hash: str) -> dict[bytes, Origin]:
        """Return a few of the namespaces that a model of that name has on disk under that salt."""
        disk = self.disk
        return disk.attempt(lambda: disk.tier.origins(model, salt_hash), {}) if disk else {}

    def continuation(self, query: Query, match: Match, num_tokens: int) -> bytes:
        """Return the tokens with which the nearest stored prompt goes on after the match."""
        if not match.departure:
            return b""
        places = self.places if query.asks_remote else self._local_places
        return _follow(_matched_part(query.chain, match), match.departure, places, num_tokens)

    def sequel(self, chain: Chain, num_tokens: int) -> bytes:
        """Return how a sequence in memory or on the disk goes on after all of the chain."""
        last, local = chain.block(chain.num_blocks - 1), self._local_places
        near = (t for place in local for t in place.neighbours(last.sibling(last.tokens + b"\0")))
        longer = [t for t in near if t.startswith(last.tokens) and not len(t) % TOKEN_NBYTES]
        rest = max(longer, key=len, default=b"")[len(last.tokens) :]
        return _follow(last, rest, local, num_tokens)

    def likest_continuation(
        self, query: Query, match: Match, num_tokens: int, num_probes: int
    ) -> bytes:
        """Return how the stored prompt that is most like the query goes on, among those that match
        equally far. It looks at the newest in memory and at a spread of the others, and its work is
        in proportion to ``num_probes``, however much is stored."""
        rest = query.chain.tokens[match.matched_tokens * TOKEN_NBYTES :]
        if not (rest and match.departure):
            return self.continuation(query, match, num_tokens)
        shared, local = _matched_part(query.chain, match), self._local_places
        blocks = [tokens for place in local for tokens in branches(shared, place, num_probes)]
        if len(set(blocks)) < 2:
            return self.continuation(query, match, num_tokens)
        blocks = [*self.memory.newest_blocks(shared)[:num_probes], *blocks]
        departures = dict.fromkeys([*(t[len(shared.tokens) :] for t in blocks), match.departure])
        candidates = [_follow(shared, each, local, COMPARED_TOKENS) for each in departures if each]
        return most_like(rest, candidates)[: num_tokens * TOKEN_NBYTES]

    def restore(
        self,
        query: Query,
        specs: Specs | None,
        spare_tokens: int,
        *,
        window_specs: Specs | None = None,
        take_resident: bool = True,
        min_rows: int = 0,
    ) -> Restored:
        """Restore the longest usable prefix: by taking over a resident, or into new arrays with
        room for ``spare_tokens`` more and ``min_rows`` in all. The specs are one token's rows, if
        they are known."""
        fault = None
        for _ in range(_MAX_ATTEMPTS):
            restored = Restored(lookup(query, self.places), fault=fault)
            if not (parts := restored.match.parts):
                return restored
            with self._leasing() as lease:
                self.memory.acquire(lease, [part.entry for part in parts])
                if any(p.place is self.memory and p.entry.key not in lease.nodes for p in parts):
                    continue  # another thread evicted it after the lookup
                restorer = Restorer(self.backend, lease, query.chain.behaviour)
                if take_resident:
                    self._take_resident(query, specs, restored)
                cached = restored.match.cached_tokens
                is_long = _SHORT_HIT_DIVISOR * cached >= min_rows  # a short one is cheap to grow
                spare = max(spare_tokens, min_rows - cached) if is_long else spare_tokens
                try:
                    is_whole = self._read(
                        restorer, restored, query.window, specs, window_specs, spare
                    )
                except (MemoryError, RuntimeError) as error:  # how MLX and torch run out of memory
                    fault = Cause.UNREADABLE.of("the stored state", str(error) or "out of memory")
                    logger.warning("a cache miss, %s", fault)
                    break
                if is_whole:
                    self._count_hit(parts, lease)
                    return restored
            fault = self._discard(restorer.failures) or fault
            if fault and fault.cause is Cause.REFUSED:
                break
        return Restored(Match(), fault=fault)

    def misfit(self, query: Query, specs: Specs | None) -> Reason | None:
        """Return how the first stored block of the match differs from those specs, if it does."""
        blocks = lookup(query, self.places).blocks[:1]
        payload = Restorer(self.backend, Lease(0)).payload(blocks[0]) if blocks and specs else None
        found = payload and difference(with_rows(payload.specs, 1), specs or {})
        return Cause.REFUSED.of("what is stored", found) if found else None

    def capacities(self) -> list[int]:
        """Return the bytes that a long prompt may plan for, in memory and each limited tier."""
        limits = [writer.tier.capacity_nbytes for writer in self.writers]
        return [self.memory.share_nbytes(), *(limit * 3 // 4 for limit in limits if limit)]

    def commit(self, commit: Commit) -> None:
        with self._leasing() as lease:
            committer = Committer(commit, self.backend, self.memory, self.writers, lease)
            committer.run()
        disk = self.disk if commit.persist else None
        Thinner(self.memory, disk, lease.used).thin(commit, committer.spare_windows)
        if commit.turn:
            self.conversations.advance(commit.turn, commit.predecessor)
        await_budget(self.memory, self.writers)

    def pin(
        self,
        chain: Chain,
        exactly: Sequence[int] = (),
        near: Sequence[int] = (),
        window: int = 0,
        label: Label = _NO_LABEL,
    ) -> bool:
        """Keep a committed chain for good, in each tier that has all of it. False if none has.
        With it stays what a request needs to resume ``exactly`` at those positions, and at or
        before each position ``near``."""

        def path(place: Catalog) -> list[Entry]:
            *entries, tail = chain.blocks()
            entries.append(tail.covered_by(place.neighbours(tail)) or tail)
            for position in (at for at in (*exactly, *near) if at > 0):
                match = lookup(Query(chain, position, True, window=window), [place])
                entries += [part.entry for part in match.parts[len(match.blocks) :]]
                if position in exactly and match.cached_tokens < position:
                    entries.append(chain.checkpoint(position))  # which it lacks, so the pin fails
            return list(dict.fromkeys(entries))

        self.flush()
        with self.memory.lock:
            entries = sorted(path(self.memory), key=path_order)
            pinned = self.memory.pin(chain, entries, label)
            nodes = [self.memory.nodes[entry.key] for entry in entries if pinned]
        if disk := self.disk:
            # A hit from memory does not write again what the disk has lost since.
            disk.save(
                [Record(node.entry, node.payload, label) for node in nodes], self.memory.now()
            )
            disk.flush()
            if disk.attempt(functools.partial(disk.tier.pin, chain.key, path(disk)), False):
                pinned = True
            elif pinned:
                logger.warning("the disk could not take a pin, which will end with this engine")
        return pinned

    def unpin(self, chain: Chain) -> bool:
        """Release the pin of just that chain, and the note under its key. False if it had none."""
        self.notes.release(chain.key)
        self.flush()
        found = self.memory.unpin(chain.key)
        if disk := self.disk:
            found |= disk.attempt(functools.partial(disk.tier.unpin, chain.key), False)
        return found

    def pins(self) -> list[Pin]:
        """Return the pinned prompts, in memory or on disk. It reads only their small files and
        headers."""
        with self.memory.lock:
            found = {pin.id: pin for pin in self.memory.pins.values()}
        for pin in self.disk.attempt(self.disk.tier.pins, list[Pin]()) if self.disk else ():
            # On disk, a longer prompt may have written the block whose label gave the text.
            found[pin.id] = replace(pin, text=found.get(pin.id, pin).text)
        return list(found.values())

    def pinned_on_disk(self) -> list[tuple[Chain, Label]]:
        """Return each pinned prompt of which the disk has every block."""
        return self.disk.attempt(self.disk.tier.pinned_prompts, []) if self.disk else []

    def pinned_chains(self) -> list[Chain]:
        """Return each pinned prompt of which memory or the disk has every block."""
        found = {chain.key: chain for chain, _ in self.pinned_on_disk()}
        with self.memory.lock:
            return list((found | self.memory.pinned_chains).values())

    def clear(self) -> None:
        """Drop all that memory, the write queues and the disk hold, pins too. A remote keeps what
        it has. A request that is running goes on, and may store its state afterwards."""
        self.memory.clear()
        self.conversations.clear()
        self.notes.clear()
        for writer in self.writers:
            writer.cancel_all()
        try:
            if self.disk:
                self.disk.tier.clear()
        except TierError as error:
            raise CacheError(f"the disk cache was not cleared: {error}") from error

    def shrink(self, nbytes: int) -> None:
        self.memory.shrink(nbytes)
        await_budget(self.memory, self.writers)

    def set_disk_limit(self, nbytes: int) -> None:
        """Set the limit. Nothing is evicted until the first write, or ``enforce_disk_limit``."""
        if self.disk:
            self.disk.tier.set_limit(nbytes)

    def enforce_disk_limit(self) -> None:
        self.flush()
        if self.disk:
            self.disk.attempt(self.disk.tier.enforce_limit, None)

    def flush(self) -> None:
        for writer in self.writers:
            writer.flush()

    def check(self) -> list[str]:
        self.flush()
        problems = self.memory.check()
        if self.disk:
            found = self.disk.attempt(self.disk.tier.check, ["it cannot be read"])
            problems += [f"disk: {problem}" for problem in found]
        return problems

    def stats(self) -> dict[str, int]:
        memory = self.memory
        queued_nbytes = queue_nbytes(memory, self.writers)
        with memory.lock:
            kinds = memory.counts
            stats = {
                "memory_bytes": memory.nbytes + queued_nbytes,
                "memory_limit": memory.limit,
                "memory_blocks": kinds[Kind.BLOCK] + kinds[Kind.WINDOW],
                "memory_checkpoints": kinds[Kind.CHECKPOINT],
                "memory_evictions": memory.evictions,
                "residents": len(memory.residents.all),
                "resident_bytes": memory.residents.nbytes,
                "damaged": self.damaged,
            }
        for writer in self.writers:
            usage = writer.attempt(writer.tier.usage, dict[str, int]())
            usage |= {"bytes_written": writer.written_nbytes, "faults": writer.faults}
            stats |= {f"{writer.name}_{name}": value for name, value in usage.items()}
        return stats

    def close(self) -> None:
        self.flush()
        self.memory = Memory(0)
        for writer in self.writers:
            writer.close()

    @contextlib.contextmanager
    def _leasing(self) -> Iterator[Lease]:
        memory = self.memory
        lease = Lease(memory.now())
        try:
            yield lease
            lease.is_open = False
            memory.release(lease)
        except BaseException:  # Ctrl-C may also land inside release()
            lease.is_open = False
            memory.mend()
            raise

    def _stored_meta(self, namespace: bytes) -> Mapping[str, Any] | None:
        """Return the ``meta`` of a first block in that namespace, if one can be read."""
        root = Entry(Kind.BLOCK, namespace, b"", 0)
        for place in self.places:
            for tokens in place.neighbours(root):
                found = Found(root.sibling(tokens), place)
                if payload := Restorer(self.backend, Lease(0)).payload(found):
                    return payload.meta
        return None

    def _slowest(self, parts: list[Found]) -> str:
        places = (part.place for part in parts)
        return max(places, key=self.places.index, default=self.memory).name

    def _take_resident(self, query: Query, specs: Specs | None, restored: Restored) -> None:
        end = restored.match.cached_tokens
        if (resident := self.memory.take_resident(query.chain, end)) is None:
            return
        # If the model has changed under its model_id, the blocks will say how.
        if specs in (None, with_rows(self.backend.specs(resident.rows), 1)):
            restored.rows = resident.rows
            if len(resident.tokens) == end * TOKEN_NBYTES:
                restored.checkpoint = resident.checkpoint

    def _read(
        self,
        restorer: Restorer,
        restored: Restored,
        window: int,
        specs: Specs | None,
        window_specs: Specs | None,
        spare_tokens: int,
    ) -> bool:
        """Fill in what no resident has given. False if any of it could not be read."""
        match, end = restored.match, restored.match.cached_tokens
        blocks = [] if restored.rows else match.blocks
        checkpoint = None if restored.checkpoint else match.checkpoint
        windows = [] if restored.checkpoint else match.windows
        parts = [*blocks, *windows, *filter(None, [checkpoint])]
        known = [total_nbytes(each or {}) for each in (specs, window_specs)]
        if not restorer.fetch(parts, _TYPICAL_TOKEN_NBYTES if specs is None else max(known)):
            return False
        if blocks:
            restored.rows = restorer.rows(blocks, range(end), spare_tokens, specs)
        if windows:
            span = range(max(0, end - window), end)
            restored.window_rows = restorer.rows(windows, span, 0, window_specs)
        if checkpoint:
            restored.checkpoint = restorer.checkpoint(checkpoint)
        restored.tier = self._slowest(parts)
        return not restorer.failures

    def _discard(self, failures: dict[Found, Exception]) -> Reason | None:
        """Remove what is bad, so that the next commit heals it, and give the first fault."""
        faults = []
        for (entry, place), error in sorted(failures.items(), key=lambda item: item[0].entry.end):
            what = f"the {entry.kind.name.lower()} at token {entry.start} in {place.name}"
            if isinstance(error, MisfitError):
                faults.append(Cause.REFUSED.of(what, str(error)))
            elif getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                faults.append(Cause.UNREADABLE.of(what, str(error)))  # no fault of the file's
            elif isinstance(place, GuardedTier):
                is_missing = isinstance(error, FileNotFoundError)
                if is_missing and not place.holds([entry.key]):  # evicted since the lookup
                    faults.append(Cause.EVICTED.of(entry.start))
                else:
                    why = "it is missing" if is_missing else str(error)
                    faults.append(Cause.DAMAGED.of(what, why))
                    self.damaged += 1
                place.discard(entry, keep_file=isinstance(error, NewerFormatError))
        if faults and faults[0].cause is not Cause.EVICTED:
            logger.warning("a cache miss, %s", faults[0])
        refusals = [fault for fault in faults if fault.cause is Cause.REFUSED]
        return next(iter(refusals or faults), None)

    def _count_hit(self, parts: list[Found], lease: Lease) -> None:
        self.memory.count_hit(lease)
        for writer in self.writers:
            # A remote is sent no tokens but those that it has already.
            if path := [entry for entry, place in parts if writer.is_local or place is writer]:
                touch = functools.partial(writer.tier.touch, path, lease.used, hit=True)
                (writer.later if writer.is_local else writer.submit)(touch)


def _matched_part(chain: Chain, match: Match) -> Entry:
    """Return the matched part of the block in which the match ends."""
    block = chain.block(min(match.matched_tokens // chain.block_size, chain.num_blocks - 1))
    return block.sibling(block.tokens[: (match.matched_tokens - block.start) * TOKEN_NBYTES])


def _follow(shared: Entry, tokens: bytes, places: Sequence[Catalog], num_tokens: int) -> bytes:
    """Extend ``tokens``, the rest of a block that begins with ``shared``, by its children's."""
    block = shared.sibling(shared.tokens + tokens)
    while len(tokens) < num_tokens * TOKEN_NBYTES:
        probe = Entry(Kind.BLOCK, block.key, b"", block.end)
        following = next((t for place in places for t in place.neighbours(probe)), b"")
        if not following or len(following) % TOKEN_NBYTES:
            break
        block, tokens = probe.sibling(following), tokens + following
    return tokens[: num_tokens * TOKEN_NBYTES]
