"""The contract between the store and a tier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO, ClassVar, NamedTuple

from mlx_cache.store.backends.tensors import Payload
from mlx_cache.store.tiers.entry import Entry


class TierError(Exception):
    """The tier cannot be used just now. The store makes it a counted miss."""


MAX_NOTES = 20_000
LABEL_TOKENS = 40  # of a prompt's beginning, and of its end
UNKNOWN = "unknown"  # version 0.1 recorded neither a library nor a salt


class Origin(NamedTuple):
    """The part of a namespace that can be put into words."""

    library: str = UNKNOWN  # such as "mlx-lm 0.32.2"; empty under a model_id, which covers none
    dtype: str = ""  # of the state, as in "float16" or "float16 on 2 ranks"
    salt_hash: str = UNKNOWN  # empty without a salt


@dataclass(frozen=True)
class Label:
    """Where an entry came from, for people who list or prune a cache. It is in no key."""

    model: str = ""
    preview: str = ""  # the prompt's end
    opening: str = ""  # and its beginning
    origin: Origin = field(default_factory=Origin)
    prompt_tokens: int = 0  # the prompt's length, which no file records

    def for_entry(self, entry: Entry) -> "Label":
        """Leave out the text that lies beyond the entry, which other prompts may share and keep
        when this one is removed. Some options store all of a prompt but its last token."""
        if entry.end >= self.prompt_tokens - 1:
            return self
        return replace(self, preview="", opening=self.opening if entry.end >= LABEL_TOKENS else "")

    @property
    def public_text(self) -> str | None:
        """The prompt's beginning, if it is known to have had no salt."""
        return None if self.origin.salt_hash else self.opening


@dataclass(frozen=True)
class Pin:
    """A pinned prompt. ``bytes`` counts what it shares with others too."""

    id: str
    model: str
    tokens: int
    bytes: int
    text: str | None = None  # how it begins, unless it may have a salt


def prompt_id(key: bytes) -> str:
    """Return what people call the prompt whose last block has this key."""
    return key.hex()[:12]


@dataclass(frozen=True)
class Record:
    """All that goes into one file."""

    entry: Entry
    payload: Payload
    label: Label


def file_overhead_nbytes(entry: Entry) -> int:
    """Return what the disk's index takes for an entry: its tokens twice, and again in the log."""
    return 4 * len(entry.tokens) + 2048


class Catalog(ABC):
    """What a lookup asks of any place that holds entries. An answer may be stale or wrong:
    the store works out keys for itself, and verifies every byte that it reads."""

    name: ClassVar[str]
    is_local: ClassVar[bool] = False  # the disk: we evict from it, and asking it is cheap

    @abstractmethod
    def holds(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return the keys, among these, whose entries are here."""

    @abstractmethod
    def neighbours(self, block: Entry) -> list[bytes]:
        """Return the tokens of the blocks of its kind under the same parent that sort just before,
        and at or just after, this one's. No other block shares a longer prefix with it."""

    @abstractmethod
    def checkpoint_lengths(self, blocks: Sequence[Entry]) -> dict[bytes, Iterable[int]]:
        """Return, by each block's parent, the lengths within it at which a checkpoint may lie."""

    def evicted(self, traces: Sequence[bytes]) -> bool:
        """Tell whether a block with one of these traces was evicted lately."""
        return False


class Tier(Catalog):
    """Holds entries as files of the block format. Any method may raise ``TierError``.

    The writing methods run on one background thread, beside the others. ``used`` is a time in
    nanoseconds, the same for all the entries of one request.
    """

    capacity_nbytes: int | None = None  # the most that one path may take, if that is known

    @abstractmethod
    def open(self, entries: Sequence[Entry], token_nbytes: int) -> list[Callable[[], BinaryIO]]:
        """Return a call for each entry that opens its file, or raises ``OSError``. ``token_nbytes``
        is about what a block takes for each token."""

    @abstractmethod
    def put(self, records: Sequence[Record], used: int) -> int:
        """Store the records, parents first, as far as they fit. Returns the bytes written."""

    @abstractmethod
    def touch(self, entries: Sequence[Entry], used: int, *, hit: bool = False) -> None:
        """Keep the entries for longer."""

    @abstractmethod
    def discard(self, entry: Entry, *, keep_file: bool = False) -> None:
        """Forget an entry that could not be read."""

    @abstractmethod
    def close(self) -> None:
        """Let go of files and connections."""

    def fits(self, file_nbytes: Mapping[Entry, int]) -> bool:
        """Tell whether files of these sizes would fit after every possible eviction, as far as that
        is known. It changes nothing, and may be called before ``start``."""
        return True

    def start(self) -> None:
        """Prepare the tier. This is called once, before anything is written."""
        return

    def usage(self) -> dict[str, int]:
        """Return the tier's figures for ``stats``."""
        return {}
