"""Emptying memory into the disk, without losing a hit."""

import functools

from mlx_cache.store.memory import Memory
from mlx_cache.store.tiers.base import Record
from mlx_cache.store.tiers.entry import Entry, Kind
from mlx_cache.store.writer import DiskWriter


def move_to_disk(memory: Memory, disk: DiskWriter | None) -> int:
    """Drop the residents, and each unpinned entry once the disk has it. Return the bytes freed.

    An entry that the disk has evicted or someone has removed from it is not written again.
    """
    before_nbytes, saved = memory.nbytes, []
    with memory.lock:
        nodes = list(memory.nodes.values())
    if disk:
        disk.flush()
        for node in nodes:
            if node.unwritten_label and _has_rows(disk, node.entry):
                disk.save([Record(node.entry, node.payload, node.unwritten_label)], node.used)
                disk.submit(functools.partial(disk.tier.mark_transient, [node.entry]))
        disk.flush()
        held = disk.holds([node.entry.key for node in nodes])
        saved = [n.entry for n in nodes if n.entry.key in held or _is_covered(disk, n.entry)]
    memory.give_up(saved)
    return before_nbytes - memory.nbytes


def _has_rows(disk: DiskWriter, checkpoint: Entry) -> bool:
    return _is_covered(
        disk, Entry(Kind.BLOCK, checkpoint.parent, checkpoint.tokens, checkpoint.start)
    )


def _is_covered(disk: DiskWriter, entry: Entry) -> bool:
    """Tell whether the disk has a block that begins with all of this one's tokens."""
    return entry.kind is not Kind.CHECKPOINT and bool(entry.covered_by(disk.neighbours(entry)))
