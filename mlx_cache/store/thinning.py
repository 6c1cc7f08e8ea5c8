"""After a commit: marking its forks, and dropping what its conversation has passed."""

import functools
from typing import Any

from mlx_cache.store.chain import Chain
from mlx_cache.store.committing import Commit
from mlx_cache.store.conversations import Predecessor
from mlx_cache.store.lookup import checkpoints_on
from mlx_cache.store.memory import Memory
from mlx_cache.store.retention import TurnRelation
from mlx_cache.store.tiers.entry import Entry
from mlx_cache.store.writer import DiskWriter


class Thinner:
    """Thins a path: in memory at once, and on disk after its deferred writes, so that it never
    loses a checkpoint before it has the one that replaces it. A remote evicts for itself."""

    def __init__(self, memory: Memory, disk: DiskWriter | None, used: int) -> None:
        self._memory, self._disk, self._used = memory, disk, used

    def thin(self, commit: Commit, spare_windows: list[Entry]) -> None:
        chain, retention = commit.chain, commit.retention
        forks = [at for at in retention.forks if 0 < at <= chain.num_tokens]
        behind = [entry for at in forks for entry in chain.windows_behind(at, commit.window)]
        self._apply("mark_forks", [*map(chain.checkpoint, forks), *behind])
        self._apply("supersede", spare_windows)
        made = [chain.checkpoint(at) for at in commit.checkpoints if at > retention.resumed]
        if made and (disk := self._disk):
            disk.later(functools.partial(disk.tier.mark_transient, made))
        if commit.checkpoints and (commit.turn or retention.passed):
            found = self._checkpoints(chain, 0)
            kept, sparse = retention.sort_out(sorted(found), chain.num_tokens)
            self._apply("touch", [found[at] for at in kept | sparse], self._used)
            if retention.cheap_checkpoints is None:
                self._apply("supersede", [found[at] for at in sparse])
            self._drop([found[at] for at in found.keys() - kept - sparse])
        passing = [at for at in retention.expendable if at <= chain.num_tokens]
        self._apply("supersede", list(map(chain.checkpoint, passing)))
        if commit.predecessor:
            self._abandon(commit.predecessor, commit)

    def _abandon(self, earlier: Predecessor, commit: Commit) -> None:
        """Give up the end of the previous turn, which the conversation has rewritten."""
        old = Chain(commit.chain.namespace, earlier.turn.tokens, commit.chain.block_size)
        if earlier.shared_tokens >= old.num_tokens:
            return
        found = self._checkpoints(old, earlier.shared_tokens) if commit.checkpoints else {}
        if earlier.relation is not TurnRelation.NEXT_TURN:  # it may be another question
            self._apply("supersede", list(found.values()))
            return
        self._drop(list(found.values()))
        indices = range(earlier.shared_tokens // old.block_size, old.num_blocks)
        kinds = (old.block, old.window) if commit.window else (old.block,)
        self._apply("supersede", [entry_at(idx) for entry_at in kinds for idx in indices])

    def _checkpoints(self, chain: Chain, start: int) -> dict[int, Entry]:
        """Return the chain's checkpoints by position, but for those that wait to be dropped."""
        found = checkpoints_on(chain, self._memory, start, chain.num_tokens)
        if disk := self._disk:
            found += disk.undropped(checkpoints_on(chain, disk, start, chain.num_tokens))
        return {entry.end: entry for entry in found}

    def _drop(self, entries: list[Entry]) -> None:
        spared = self._memory.drop(entries)
        dropped = [entry for entry in entries if entry.key not in spared]
        if dropped and self._disk:
            self._disk.drop(dropped)

    def _apply(self, method: str, entries: list[Entry], *args: Any) -> None:
        """Call a method that ``Memory`` and ``DiskTier`` both have."""
        if entries:
            getattr(self._memory, method)(entries, *args)
            if disk := self._disk:
                disk.later(functools.partial(getattr(disk.tier, method), entries, *args))
