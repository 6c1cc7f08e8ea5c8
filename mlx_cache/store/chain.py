"""A token sequence, cut into hash-chained blocks."""

from collections.abc import Iterator

from mlx_cache.store.behaviour import Behaviour
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, Entry, Kind


class Chain:
    """A prompt's blocks. They are hashed on demand, so one that parts early costs little."""

    def __init__(
        self, namespace: bytes, tokens: bytes, block_size: int, behaviour: Behaviour | None = None
    ) -> None:
        """The ``behaviour`` is written into each new entry, and required of each that is read."""
        self.behaviour = behaviour
        self.namespace = namespace
        self.tokens = tokens
        self.block_size = block_size
        self.num_tokens = len(tokens) // TOKEN_NBYTES
        self.num_blocks = -(-self.num_tokens // block_size)
        self._blocks: list[Entry] = []
        self._windows: dict[int, Entry] = {}

    @property
    def key(self) -> bytes:
        """Names the whole sequence in its namespace."""
        return self.block(self.num_blocks - 1).key

    def block(self, idx: int) -> Entry:
        while len(self._blocks) <= idx:
            start = len(self._blocks) * self.block_size
            parent = self._blocks[-1].key if self._blocks else self.namespace
            tokens = self.tokens[start * TOKEN_NBYTES : (start + self.block_size) * TOKEN_NBYTES]
            self._blocks.append(Entry(Kind.BLOCK, parent, tokens, start))
        return self._blocks[idx]

    def blocks(self) -> Iterator[Entry]:
        return map(self.block, range(self.num_blocks))

    def window(self, idx: int) -> Entry:
        """Return the address of the window layers' rows for that block."""
        if idx not in self._windows:
            block = self.block(idx)
            self._windows[idx] = Entry(Kind.WINDOW, block.parent, block.tokens, block.start)
        return self._windows[idx]

    def windows_behind(self, position: int, window: int) -> list[Entry]:
        """Return the window blocks that hold the ``window`` rows before that position."""
        first, last = max(0, position - window), position - 1
        indices = range(first // self.block_size, last // self.block_size + 1)
        return list(map(self.window, indices)) if window and position > 0 else []

    def checkpoint(self, position: int) -> Entry:
        """Return the address of the state after the first ``position`` tokens."""
        block = self.block((position - 1) // self.block_size)
        tokens = block.tokens[: (position - block.start) * TOKEN_NBYTES]
        return Entry(Kind.CHECKPOINT, block.parent, tokens, block.start)
