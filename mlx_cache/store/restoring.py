"""Turning a match into arrays: one copy, from memory or from files, every file verified."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from mlx_cache.store.backends import Arrays, Backend
from mlx_cache.store.backends.tensors import (
    Bits,
    Payload,
    Specs,
    difference,
    total_nbytes,
    with_rows,
)
from mlx_cache.store.behaviour import META_KEY, Behaviour
from mlx_cache.store.copying import filled_payload, in_parallel, place_rows
from mlx_cache.store.guarded import GuardedTier
from mlx_cache.store.lookup import Found, Match
from mlx_cache.store.memory import Lease, Memory
from mlx_cache.store.reasons import Reason
from mlx_cache.store.residents import Checkpoint
from mlx_cache.store.tiers.format import DamagedError, Reader


@dataclass
class Restored:
    """The state after ``match.cached_tokens`` tokens. The arrays are the caller's alone."""

    match: Match
    rows: Arrays = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    window_rows: Arrays = field(default_factory=dict)  # in place of a checkpoint
    tier: str | None = None  # the slowest that any of it came from
    fault: Reason | None = None  # why less was restored than the tiers listed


class MisfitError(Exception):
    """Sound state of another model, as when two models were given one ``model_id``."""


class _Source(NamedTuple):
    specs: Specs
    meta: Any
    tensors: Iterable[tuple[str, Bits]]

    def verify(self) -> None:
        """Read a file to its end, where its checksum is checked: a damaged one is no misfit."""
        for _ in self.tensors:
            pass


class Restorer:
    """Reads the parts of one match. What it returns is good only if ``failures`` stays empty."""

    def __init__(self, backend: Backend, lease: Lease, behaviour: Behaviour | None = None) -> None:
        self._behaviour = behaviour
        self.failures: dict[Found, Exception] = {}
        self._backend, self._lease = backend, lease
        self._openers: dict[Found, Callable[[], BinaryIO]] = {}

    def fetch(self, parts: Sequence[Found], token_nbytes: int = 0) -> bool:
        """Get ready to read the parts, in one call to each tier. False if a tier fails."""
        for tier in {part.place for part in parts if isinstance(part.place, GuardedTier)}:
            own = [part for part in parts if part.place is tier]
            if not (openers := tier.open([part.entry for part in own], token_nbytes)):
                return False
            self._openers.update(zip(own, openers, strict=True))
        return True

    def rows(self, blocks: list[Found], span: range, spare: int, expected: Specs | None) -> Arrays:
        """Return each layer's rows at those positions, and ``spare`` zeros. ``expected`` is one
        row."""
        specs = self._specs_of(blocks[0]) if expected is None else expected
        staging = self._backend.allocate(with_rows(specs, len(span) + spare))

        def copy(block: Found) -> None:
            entry = block.entry
            with self._noting_failure(block), self._open(block) as source:
                if misfit := difference(source.specs, with_rows(specs, entry.num_tokens)):
                    source.verify()
                    raise MisfitError(str(misfit))
                start, end = max(entry.start, span.start), min(entry.end, span.stop)
                rows = slice(start - span.start, end - span.start)
                place_rows(source.tensors, staging.views, rows, start - entry.start)

        in_parallel(copy, blocks, total_nbytes(specs) * len(span))
        for name in specs:
            staging.views[name][..., len(span) :, :] = 0
        return staging.finish()

    def checkpoint(self, part: Found) -> Checkpoint | None:
        with self._noting_failure(part), self._open(part) as source:
            staging = self._backend.allocate(source.specs)
            for name, tensor in source.tensors:
                staging.views[name][...] = tensor
            return Checkpoint(
                staging.finish(), {k: v for k, v in source.meta.items() if k != META_KEY}
            )
        return None

    def payload(self, part: Found) -> Payload | None:
        """Return the entry's bytes as they are stored, or None if they cannot be had."""
        if isinstance(part.place, Memory):
            node = self._lease.nodes.get(part.entry.key) or part.place.nodes.get(part.entry.key)
            return node.payload if node else None
        if part in self._openers or self.fetch([part]):
            with self._noting_failure(part), self._open(part) as source:
                return filled_payload(*source)
        return None

    def _specs_of(self, block: Found) -> Specs:
        with self._noting_failure(block), self._open(block) as source:
            source.verify()
            return with_rows(source.specs, 1)
        return {}

    @contextmanager
    def _open(self, part: Found) -> Iterator[_Source]:
        with self._open_any(part) as source:
            if self._behaviour and not self._behaviour.made(source.meta):
                source.verify()
                raise MisfitError("a model with the same content, but other behaviour, stored it")
            yield source

    @contextmanager
    def _open_any(self, part: Found) -> Iterator[_Source]:
        if part not in self._openers:
            payload = self._lease.nodes[part.entry.key].payload
            yield _Source(payload.specs, payload.meta, payload.views().items())
            return
        with self._openers[part]() as stream:
            reader = Reader(stream, part.entry.key)
            yield _Source(reader.header.specs, reader.header.meta, reader.tensors())

    @contextmanager
    def _noting_failure(self, part: Found) -> Iterator[None]:
        # The other parts are still read, so that one request finds all the damage on its path.
        try:
            yield
        except (OSError, DamagedError, MisfitError) as error:
            self.failures[part] = error.with_traceback(None)
