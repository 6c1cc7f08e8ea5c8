"""Putting window blocks together, from the rows that a request captured and from stored ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlx_cache.store.backends import Arrays, Backend
from mlx_cache.store.backends.tensors import Payload, Specs, total_nbytes, with_rows
from mlx_cache.store.chain import Chain
from mlx_cache.store.copying import new_payload, place_rows
from mlx_cache.store.lookup import Found, longest_sibling
from mlx_cache.store.tiers.base import Catalog
from mlx_cache.store.tiers.entry import Entry


class WindowRows(NamedTuple):
    """The window layers' rows of the tokens in ``[start, end)``, each (1, ..., tokens, width)."""

    start: int
    end: int
    arrays: Arrays


class WindowBlocks:
    """A window block begins at its block's first token. A request that resumed inside a block has
    only the later rows, so the earlier ones come from the stored block that it resumed from."""

    def __init__(
        self,
        chain: Chain,
        pieces: Sequence[WindowRows],
        backend: Backend,
        places: Sequence[Catalog],
        load: Callable[[Found], Payload | None],
    ) -> None:
        self._chain, self._backend, self._places, self._read = chain, backend, places, load
        self._pieces = sorted(pieces, key=lambda piece: piece.start)
        self._specs: Specs = with_rows(backend.specs(pieces[0].arrays), 1) if pieces else {}
        self.token_nbytes = total_nbytes(self._specs)
        self._earlier: dict[Entry, Found | None] = {}

    def available(self, window: int) -> list[Entry]:
        """Return the blocks that can be had, among those with new rows and those behind the end."""
        chain, size = self._chain, self._chain.block_size
        indices = {entry.start // size for entry in chain.windows_behind(chain.num_tokens, window)}
        for piece in self._pieces:
            indices.update(range(piece.start // size, -(-min(piece.end, chain.num_tokens) // size)))
        for entry in map(chain.window, sorted(indices)):
            if (first := self._first_new_row(entry)) == entry.start:
                self._earlier[entry] = None
            elif (found := longest_sibling(entry, self._places, first)) and found[0] >= first:
                self._earlier[entry] = found[1]
        return list(self._earlier)

    def stored_parts(self) -> list[Entry]:
        """Return the stored blocks that ``build`` will read."""
        return [found.entry for found in self._earlier.values() if found]

    def build(self, entry: Entry) -> Payload | None:
        """Put the window block together. Return None if its stored rows can no longer be read."""
        first, specs, sources = self._first_new_row(entry), self._specs, []
        if earlier := self._earlier[entry]:
            if (stored := self._read(earlier)) is None or earlier.entry == entry:
                return stored
            specs = stored.specs
            sources.append((stored.views(), entry.start, first))
        for piece in self._pieces:
            start, end = max(piece.start, first), min(piece.end, entry.end)
            if start < end:
                rows = slice(start - piece.start, end - piece.start)
                sources.append((self._backend.to_host(piece.arrays, rows), start, end))
        payload = new_payload(with_rows(specs, entry.num_tokens), {})
        into = payload.views()
        for views, start, end in sources:
            place_rows(views.items(), into, slice(start - entry.start, end - entry.start))
        return payload

    def _first_new_row(self, entry: Entry) -> int:
        """Return the position from which the pieces reach the entry's end without a gap."""
        first = entry.end
        for piece in reversed(self._pieces):
            if piece.start < first <= piece.end:
                first = piece.start
        return max(first, entry.start)
