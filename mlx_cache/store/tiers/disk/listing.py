"""What a folder holds, as prompts. Nothing here changes it, and the work is linear in its size."""

import bisect
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlx_cache.store.chain import Chain
from mlx_cache.store.tiers.base import UNKNOWN, Label, Origin, Pin, prompt_id
from mlx_cache.store.tiers.disk.folder import Folder
from mlx_cache.store.tiers.disk.index import Index, IndexRow
from mlx_cache.store.tiers.entry import TOKEN_NBYTES, Entry, Kind

PinnedPaths = Mapping[bytes, Sequence[IndexRow]]  # by pin, the entries that it keeps


@dataclass(frozen=True)
class StoredPrompt:
    """A path from a root to a leaf, or a pinned one, which longer prompts may go on from."""

    key: bytes  # of its own last block; for a pin, that may have given way to a longer one
    last: IndexRow  # the block that holds its last token
    tokens: int
    nbytes: int  # with what it shares with others
    pinned: bool

    @property
    def id(self) -> str:
        return prompt_id(self.key)

    @property
    def age_s(self) -> float:
        return max(0.0, (time.time_ns() - self.last.used) / 1e9)


def pinned_paths(folder: Folder, index: Index) -> PinnedPaths:
    paths: dict[bytes, list[IndexRow]] = {}
    for row in index.pinned_rows():
        for pin in folder.files.pins(row.key):
            paths.setdefault(pin, []).append(row)
    return paths


def describe_pin(pin: bytes, path: Sequence[IndexRow], folder: Folder | None = None) -> Pin:
    """Describe a pin. Given the folder, read one file's header for its text."""
    last = _last_block(path)
    label = folder.label(last.key) if folder else None
    text = label.public_text if label else None
    nbytes = sum(row.nbytes for row in path)
    return Pin(prompt_id(pin), last.model, _own_tail(pin, last.entry).end, nbytes, text)


def pinned_prompt(
    folder: Folder, pin: bytes, path: Sequence[IndexRow]
) -> tuple[Chain, Label] | None:
    """Return the pinned prompt and its label, or None if one of its blocks is lost."""
    stored = {row.key: row.entry for row in path if row.kind == Kind.BLOCK}
    last = _last_block(path)
    blocks = [_own_tail(pin, last.entry)]
    while blocks[-1].start and blocks[-1].parent in stored:
        blocks.append(stored.pop(blocks[-1].parent))
    if blocks[0].key != pin or blocks[-1].start:
        return None
    tokens = b"".join(block.tokens for block in reversed(blocks))
    chain = Chain(blocks[-1].parent, tokens, blocks[-1].num_tokens)
    return chain, Label(last.model, origin=_origin(folder, path))


def stored_prompts(rows: Sequence[IndexRow], pins: PinnedPaths) -> list[StoredPrompt]:
    """List the folder's prompts, the most recently used first."""
    blocks = sorted((row for row in rows if row.kind == Kind.BLOCK), key=lambda row: row.start)
    own_nbytes, path_nbytes = _with_attached_nbytes(rows), dict[bytes, int]()
    for row in blocks:
        path_nbytes[row.key] = path_nbytes.get(row.parent, 0) + own_nbytes[row.key]
    parents = {row.parent for row in blocks}
    prompts = [
        StoredPrompt(row.key, row, row.entry.end, path_nbytes[row.key], False)
        for row in blocks
        if row.key not in parents and row.key not in pins
    ]
    for key, path in pins.items():
        pin = describe_pin(key, path)
        prompts.append(StoredPrompt(key, _last_block(path), pin.tokens, pin.bytes, True))
    return sorted(prompts, key=lambda prompt: -prompt.last.used)


def own_keys(prompt: StoredPrompt, rows: Sequence[IndexRow], pins: PinnedPaths) -> set[bytes]:
    """Return the entries that no other prompt needs."""
    blocks = {row.key: row for row in rows if row.kind == Kind.BLOCK}
    children = Counter(row.parent for row in blocks.values())
    pinned = {row.key for pin, path in pins.items() if pin != prompt.key for row in path}
    own, key = set(), prompt.key
    while key in blocks and not children[key] and key not in pinned:
        own.add(key)
        key = blocks[key].parent
        children[key] -= 1
    lost = set(unreachable([row for row in rows if row.key not in own])) - set(unreachable(rows))
    return (own | {row.key for row in lost}) - pinned


def origins(folder: Folder, rows: Sequence[IndexRow]) -> dict[bytes, Origin]:
    """Return each entry's origin by its key, from a file or two of each namespace."""
    namespaces: dict[bytes, bytes] = {}
    members: dict[bytes, list[IndexRow]] = {}
    for row in sorted(rows, key=lambda row: row.start):
        namespaces[row.key] = namespaces.get(row.parent, row.parent)
        members.setdefault(namespaces[row.key], []).append(row)
    found = {namespace: _origin(folder, each) for namespace, each in members.items()}
    return {key: found[namespace] for key, namespace in namespaces.items()}


def unreachable(rows: Sequence[IndexRow]) -> list[IndexRow]:
    """Return the entries below a block that is gone. They serve again if that block heals."""
    children: dict[bytes, list[bytes]] = {}  # the tokens of each parent's blocks, in order
    reached, lost = set(), []
    for row in sorted(rows, key=lambda row: (row.start, row.kind, row.tokens)):
        siblings = children.setdefault(row.parent, [])
        at = bisect.bisect_left(siblings, row.tokens)
        is_covered = row.kind == Kind.BLOCK or any(
            tokens.startswith(row.tokens) for tokens in siblings[at : at + 1]
        )
        if not is_covered or (row.start and row.parent not in reached):
            lost.append(row)
        elif row.kind == Kind.BLOCK:
            reached.add(row.key)
            siblings.append(row.tokens)
    return lost


def _last_block(path: Sequence[IndexRow]) -> IndexRow:
    return max(path, key=lambda row: (row.kind == Kind.BLOCK, row.start))


def _own_tail(pin: bytes, block: Entry) -> Entry:
    """Return the pinned prompt's last block, which may have given way to this longer one."""
    shorter = (block.tokens[:end] for end in range(len(block.tokens), 0, -TOKEN_NBYTES))
    return next((tail for tail in map(block.sibling, shorter) if tail.key == pin), block)


def _origin(folder: Folder, rows: Sequence[IndexRow]) -> Origin:
    """Read the origin from a few files. The latest may record what version 0.1's do not, and the
    dtype of a model without attention shows only in a checkpoint."""
    checkpoints = [row for row in rows if row.kind == Kind.CHECKPOINT][:1]
    samples = dict.fromkeys([max(rows, key=lambda row: row.used), rows[0], *checkpoints])
    found = [label.origin for row in samples if (label := folder.label(row.key))]
    return max(found, key=lambda o: (o.library != UNKNOWN, bool(o.dtype)), default=Origin())


def _with_attached_nbytes(rows: Sequence[IndexRow]) -> dict[bytes, int]:
    """Return each block's bytes, with those of the checkpoints and window blocks on its tokens."""
    nbytes: dict[bytes, int] = {}
    # In this order an entry comes before those that begin with it, so they form a stack.
    prefixes: list[tuple[IndexRow, int]] = []  # each with its bytes and those of the ones under it
    for row in sorted(rows, key=lambda row: (row.parent, row.tokens, -row.kind)):
        while prefixes and not _begins_with(row, prefixes[-1][0]):
            prefixes.pop()
        total = row.nbytes + (prefixes[-1][1] if prefixes else 0)
        if row.kind == Kind.BLOCK:
            nbytes[row.key] = total
        else:
            prefixes.append((row, total))
    return nbytes


def _begins_with(row: IndexRow, other: IndexRow) -> bool:
    return row.parent == other.parent and row.tokens.startswith(other.tokens)
