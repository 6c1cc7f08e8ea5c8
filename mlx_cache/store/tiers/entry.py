"""The address of a block or checkpoint."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from mlx_cache.tokens import TOKEN_DTYPE, shared_length

TOKEN_NBYTES = TOKEN_DTYPE.itemsize
LAYOUT_VERSION = 1  # in the names of folders and Redis keys; each file has its own version
# Chats begin alike, so the first trace of a block cannot tell them apart, and more follow it.
_FIRST_TRACE_TOKENS, _TRACE_STRIDE = 8, 32


class Kind(IntEnum):
    BLOCK = 0  # serves any prefix of its tokens
    CHECKPOINT = 1  # valid only after the last of its tokens
    WINDOW = 2  # a block of the sliding-window layers' rows


@dataclass(frozen=True, slots=True)
class Entry:
    """A block, a checkpoint or a window block. Its parent is the last whole block before it."""

    kind: Kind
    parent: bytes  # that block's key, or the namespace
    tokens: bytes  # at most one block's, as TOKEN_DTYPE
    start: int  # the position of the first of them
    key: bytes = field(init=False)

    def __post_init__(self) -> None:
        digest = hashlib.sha256(bytes([self.kind]) + self.parent + self.tokens).digest()
        object.__setattr__(self, "key", digest)

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // TOKEN_NBYTES

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    def sibling(self, tokens: bytes) -> "Entry":
        """Return the block with other tokens in the same place."""
        return Entry(self.kind, self.parent, tokens, self.start)

    def covered_by(self, neighbours: Iterable[bytes]) -> "Entry | None":
        """Return a block among these siblings that begins with all of this one's tokens."""
        return next((self.sibling(t) for t in neighbours if t.startswith(self.tokens)), None)

    def replaces(self, neighbours: Iterable[bytes]) -> list["Entry"]:
        """Return the shorter blocks among these siblings that this one extends."""
        return [self.sibling(t) for t in neighbours if self.tokens[:-1].startswith(t)]

    def traces(self, beyond: int = 0) -> list[bytes]:
        """Return short digests of this block's beginnings beyond that many tokens. By them a tier
        remembers that it has evicted a block that began like this one."""
        digest, traces, start = hashlib.sha256(self.parent), [], 0
        for end in (*range(_FIRST_TRACE_TOKENS, self.num_tokens, _TRACE_STRIDE), self.num_tokens):
            digest.update(self.tokens[start * TOKEN_NBYTES : end * TOKEN_NBYTES])
            start = end
            if end > beyond:
                traces.append(digest.digest()[:8])
        return traces


def path_order(entry: Entry) -> tuple[int, ...]:
    """Return a key that sorts a path's entries so that each follows all that it depends on."""
    return entry.start, entry.kind, entry.num_tokens


def stored_prefixes(tokens: bytes, at_or_before: Callable[[bytes], bytes | None]) -> list[int]:
    """Return the lengths of the stored sequences that ``tokens`` begins with. ``at_or_before``
    gives the last stored one that sorts no later than its argument, and is called once for each of
    those and for each place where the stored ones branch, however many there are."""
    lengths = []
    while tokens and (found := at_or_before(tokens)):
        shared = common_prefix(found, tokens)
        if tokens.startswith(found):
            lengths.append(shared)
            shared -= 1
        tokens = tokens[: max(0, min(shared * TOKEN_NBYTES, len(tokens) - TOKEN_NBYTES))]
    return lengths


def common_prefix(a: bytes, b: bytes) -> int:
    """Return the ``shared_length`` of two sequences in the form that the store keeps."""
    count = min(len(a), len(b)) // TOKEN_NBYTES
    if a.startswith(b) or b.startswith(a):
        return count
    return shared_length(np.frombuffer(a, TOKEN_DTYPE, count), np.frombuffer(b, TOKEN_DTYPE, count))
