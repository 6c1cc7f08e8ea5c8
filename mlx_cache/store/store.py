"""The prefix store: memory and the tiers below it, behind one lock."""

import contextlib
import errno
import functools
import itertools
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_cache.backends import Arrays, Backend
from mlx_cache.backends.tensors import Payload, Specs, with_rows
from mlx_cache.store.chain import Chain
from mlx_cache.store.committing import Commit, Committer, await_budget, queue_nbytes
from mlx_cache.store.copying import pack
from mlx_cache.store.link import Link
from mlx_cache.store.lookup import Found, Match, Query, checkpoints_on, lookup
from mlx_cache.store.memory import Memory
from mlx_cache.store.residents import Checkpoint, Resident
from mlx_cache.store.restoring import MisfitError, Restorer
from mlx_cache.tiers.base import Catalog, Tier
from mlx_cache.tiers.entry import TOKEN_NBYTES, Entry, Kind
from mlx_cache.tiers.format import NewerFormatError

logger = logging.getLogger("mlx_cache")

_MAX_ATTEMPTS = 8


@dataclass
class Restored:
    """The state after ``match.cached_tokens`` tokens. The arrays are the caller's alone."""

    match: Match
    rows: Arrays = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    tier: str | None = None  # the slowest that any of it came from
    fault: str | None = None  # why less was restored than the tiers listed


class PrefixStore:
    def __init__(self, backend: Backend, memory_limit: int, tiers: Sequence[Tier] = ()) -> None:
        self.backend = backend
        self.links = links = [Link(tier) for tier in tiers]
        self.memory = Memory(memory_limit, functools.partial(_is_saved, links))
        self.damaged = 0
        self._places: list[Catalog] = [self.memory, *links]
        self._lock = threading.RLock()
        self._clock = 0
        self._refused: set[bytes] = set()  # roots whose latest fetch met another model's state
        for link in links:
            link.attempt(link.tier.start, None)

    def peek(self, query: Query) -> Restored:
        """What ``fetch`` would find, without reading or touching it."""
        with self._exclusive():
            match = lookup(query, self._places)
        return Restored(match, tier=self._slowest(match.parts).name if match.parts else None)

    def continuation(self, query: Query, match: Match, num_tokens: int) -> bytes:
        """How the nearest stored prompt goes on after the match, across a block's end too."""
        size, tokens = query.chain.block_size, match.departure
        known = query.chain.tokens[: match.matched_tokens * TOKEN_NBYTES]
        with self._exclusive():
            while tokens and len(tokens) < num_tokens * TOKEN_NBYTES:
                chain = Chain(query.chain.namespace, known + tokens, size)
                last = chain.block(chain.num_blocks - 1)
                probe = Entry(Kind.BLOCK, last.key, b"", last.end)
                following = [t for place in self._places for t in place.neighbours(probe)]
                if not following or not following[0] or len(following[0]) % TOKEN_NBYTES:
                    break
                tokens += following[0]
        return tokens[: num_tokens * TOKEN_NBYTES]

    def fetch(
        self, query: Query, specs: Specs | None, capacity: int | None, *, take_resident: bool = True
    ) -> Restored:
        """Restore the longest usable prefix, into arrays of ``capacity`` rows (None: no spare
        ones) unless a resident has it. ``specs`` are one token's rows, if the caller knows them."""
        with self._exclusive():
            fault = None
            self._refused.discard(_root(query.chain))
            for _ in range(_MAX_ATTEMPTS):
                match = lookup(query, self._places)
                if not match.cached_tokens:
                    return Restored(match, fault=fault)
                restored, failures = self._restore(query, match, specs, capacity, take_resident)
                if restored is not None:
                    self._touch(match.parts)
                    restored.fault = fault
                    return restored
                fault = self._discard(failures) or fault
                if any(isinstance(error, MisfitError) for error in failures.values()):
                    self._refused.add(_root(query.chain))
                    break
            return Restored(Match(), fault=fault)

    def pack(self, checkpoint: Checkpoint) -> Payload:
        """A compact copy, for a later ``commit``."""
        return pack(self.backend, checkpoint.arrays, checkpoint.meta)

    def commit(self, commit: Commit) -> None:
        with self._exclusive():
            if _root(commit.chain) in self._refused:
                return  # or its blocks would replace the other model's, and neither would hit
            used = self._now()
            if commit.resident:
                self.memory.residents.drop_continued(commit.chain)
            Committer(commit, self.backend, self.memory, self.links, used).run()
            if commit.resident:
                self.memory.admit(self._resident(commit, used))
            await_budget(self.memory, self.links)

    def pin(self, chain: Chain, checkpoints: Sequence[int] = (), near: Sequence[int] = ()) -> bool:
        """Keep a committed chain for good, with those checkpoints and the last at or before each
        position ``near``, in each tier that has all of it. False if none has."""

        def path(place: Catalog) -> list[Entry]:
            wanted = [
                checkpoints_on(chain, place, 0, min(at, chain.num_tokens))[-1:]
                for at in near
                if at > 0
            ]
            required = map(chain.checkpoint, checkpoints)
            return [*_path_in(place, chain), *required, *itertools.chain(*wanted)]

        self.flush()
        with self._exclusive():
            if _root(chain) in self._refused:
                return False
            pinned = self.memory.pin(chain.key, path(self.memory))
            for link in self.links:
                pin = functools.partial(link.tier.pin, chain.key, path(link))
                pinned |= link.attempt(pin, False)
            return pinned

    def unpin(self, chain: Chain) -> bool:
        """Release the pin of just that chain. False if it had none."""
        self.flush()
        with self._exclusive():
            found = self.memory.unpin(chain.key, self._now())
            for link in self.links:
                found |= link.attempt(functools.partial(link.tier.unpin, chain.key), False)
            return found

    def shrink(self, nbytes: int) -> None:
        with self._exclusive():
            self.memory.shrink(nbytes)

    def flush(self) -> None:
        for link in self.links:
            link.wait()

    def check(self) -> list[str]:
        self.flush()
        with self._exclusive():
            problems = self.memory.check()
        for link in self.links:
            found = link.attempt(link.tier.check, ["it cannot be read"])
            problems += [f"{link.name}: {problem}" for problem in found]
        return problems

    def stats(self) -> dict[str, Any]:
        with self._exclusive():
            memory, queued = self.memory, queue_nbytes(self.memory, self.links)
            kinds = [node.entry.kind for node in memory.nodes.values()]
            stats = {
                "memory_bytes": memory.nbytes + queued,
                "memory_limit": memory.limit,
                "memory_blocks": kinds.count(Kind.BLOCK),
                "memory_checkpoints": kinds.count(Kind.CHECKPOINT),
                "memory_evictions": memory.evictions,
                "residents": len(memory.residents.all),
                "resident_bytes": memory.residents.nbytes,
                "damaged": self.damaged,
            }
        for link in self.links:
            usage = link.attempt(link.tier.usage, dict[str, int]())
            usage |= {"bytes_written": link.written_nbytes, "faults": link.faults}
            stats |= {f"{link.name}_{name}": value for name, value in usage.items()}
        return stats

    def close(self) -> None:
        self.flush()
        with self._exclusive():
            self.memory = self._places[0] = Memory(0, lambda entry: False)
            for link in self.links:
                link.tier.close()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:  # Ctrl-C can land between any two steps of the bookkeeping
                self.memory.mend()
                raise

    def _slowest(self, parts: list[Found]) -> Catalog:
        return max((part.place for part in parts), key=self._places.index, default=self.memory)

    def _now(self) -> int:
        self._clock = max(self._clock + 1, time.time_ns())
        return self._clock

    def _restore(
        self,
        query: Query,
        match: Match,
        specs: Specs | None,
        capacity: int | None,
        take_resident: bool,
    ) -> tuple[Restored | None, dict[Found, Exception]]:
        end = match.cached_tokens
        resident = self.memory.residents.take(query.chain, end) if take_resident else None
        if (
            resident
            and specs is not None
            and with_rows(self.backend.specs(resident.rows), 1) != specs
        ):
            resident = None  # the model has changed under its model_id; the blocks will say how
        restored = Restored(match)
        if resident is not None:
            restored.rows = resident.rows
            if len(resident.tokens) == end * TOKEN_NBYTES:
                restored.checkpoint = resident.checkpoint
        parts = [] if resident else list(match.blocks)
        if match.checkpoint and not restored.checkpoint:
            parts.append(match.checkpoint)
        slowest = self._slowest(parts)
        begin = functools.partial(Restorer, self.backend, parts)
        restorer = slowest.attempt(begin, None) if isinstance(slowest, Link) else begin()
        if restorer is None:
            return None, {}
        if resident is None:
            restored.rows = restorer.rows(match.blocks, end, capacity or end, specs)
        if match.checkpoint and not restored.checkpoint:
            restored.checkpoint = restorer.checkpoint(match.checkpoint)
        restored.tier = slowest.name
        return (None if restorer.failures else restored), restorer.failures

    def _discard(self, failures: dict[Found, Exception]) -> str | None:
        """Remove what is bad, so that the next commit heals it, and describe the first fault."""
        faults = []
        for (entry, place), error in sorted(failures.items(), key=lambda item: item[0].entry.end):
            what = f"the {entry.kind.name.lower()} at token {entry.start} in {place.name}"
            if isinstance(error, MisfitError):
                faults.append(f"refused: {what} does not fit this model: {error}")
                continue
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                faults.append(f"unreadable: {what}: {error}")  # no fault of the file's
                continue
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            faults.append(f"damaged: {what}: {cause}")
            self.damaged += 1
            assert isinstance(place, Link)
            keep_file = isinstance(error, NewerFormatError)
            place.attempt(functools.partial(place.tier.discard, entry, keep_file=keep_file), None)
        if faults:
            logger.warning("a cache miss, %s", faults[0])
        return faults[0] if faults else None

    def _touch(self, parts: list[Found]) -> None:
        used = self._now()
        self.memory.touch([part.entry for part in parts], used, hit=True)
        for link in self.links:
            # A remote is sent no tokens but those that it has already.
            if path := [entry for entry, place in parts if link.tier.is_local or place is link]:
                link.submit(functools.partial(link.tier.touch, path, used, hit=True))

    def _resident(self, commit: Commit, used: int) -> Resident:
        rows, nbytes = self.backend.retain(commit.rows)
        live = None
        if commit.live is not None:
            arrays, live_nbytes = self.backend.retain(commit.live.arrays)
            live, nbytes = Checkpoint(arrays, commit.live.meta), nbytes + live_nbytes
        chain = commit.chain
        return Resident(chain.namespace, chain.tokens, rows, live, nbytes + len(chain.tokens), used)


def _root(chain: Chain) -> bytes:
    """The same for any two chains that could share a block."""
    return chain.namespace + chain.tokens[:TOKEN_NBYTES]


def _path_in(place: Catalog, chain: Chain) -> list[Entry]:
    """The chain's blocks as the place would hold them: the last may be part of a longer one."""
    *whole, tail = chain.blocks()
    return [*whole, tail.covered_by(place.neighbours(tail)) or tail]


def _is_saved(links: Sequence[Link], entry: Entry) -> bool:
    return any(link.tier.is_local and link.holds([entry.key]) for link in links)
