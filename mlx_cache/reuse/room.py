"""Finding out whether a prompt will fit, before anything is evicted for it."""

from collections.abc import Iterable
from typing import Any

from mlx_cache.errors import CacheError
from mlx_cache.reuse.checkpoints import window_ranges
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.runner import StateSize
from mlx_cache.reuse.saver import StateSaver
from mlx_cache.store import PrefixStore
from mlx_cache.store.backends.tensors import total_nbytes
from mlx_cache.store.tiers.entry import Entry

# A little more than a file's header takes, and than each array adds to that.
_HEADER_NBYTES, _ARRAY_HEADER_NBYTES = 2048, 96


def state_size(request: CachedRequest[Any]) -> StateSize:
    """Return the size of the prompt's state. Raise if the model would refuse the prompt."""
    request.require_feedable()
    size: StateSize = request.runner.state_size(request.inputs, request.keys.spans[-1])
    return size


def require_room(
    manager: StoreManager, request: CachedRequest[Any], *, for_pin: bool = False
) -> None:
    """Raise unless some tier can hold all of the prompt beside the pins. A remote makes its own
    room, but takes no pin. A request that stores nothing passes."""
    if request.refusal:
        return
    store, size, (exactly, near) = manager.store, state_size(request), request.resume_positions()
    manager.fit_memory(request.runner.weights_nbytes)
    if _fits_in_memory(store, _entry_nbytes(request, size, exactly if for_pin else exactly[-1:])):
        return
    positions = [*exactly, *near, *_last_commits_positions(manager, request)]
    files = _as_files(request, _entry_nbytes(request, size, positions))
    if not any(writer.fits(files) for writer in store.writers if writer.is_local or not for_pin):
        refusal = (
            f"cannot pin the prompt: its {len(request.tokens)} tokens do not fit"
            if for_pin
            else "cannot store the whole prompt: it does not fit"
        )
        raise CacheError(
            f"{refusal} within memory_limit or disk_limit, beside what is pinned already"
        )


def can_begin(store: PrefixStore, request: CachedRequest[Any]) -> bool:
    """Return whether a tier below memory has room for the first block, and to resume at its end."""
    size, end = state_size(request), request.keys.prompt_chain().block(0).end
    entries = _entry_nbytes(request, size, [end] if request.runner.needs_checkpoint else [])
    files = _as_files(request, {entry: n for entry, n in entries.items() if not entry.start})
    return any(writer.fits(files) for writer in store.writers)


def _last_commits_positions(manager: StoreManager, request: CachedRequest[Any]) -> list[int]:
    """Return where the last commit of a warming will let a request resume. The disk cannot evict
    one entry of a commit for another, so it needs room for them all."""
    runner, keys, store, length = request.runner, request.keys, manager.store, len(request.tokens)
    if not runner.needs_checkpoint:
        return []
    match = keys.deepest(store, lambda _, query: store.peek(query))[1].match
    plan = StateSaver(manager, runner, keys, match, is_on=True).plan
    positions = {*plan.checkpoints, *plan.cheap_checkpoints} - plan.memory_only
    if runner.window:
        for start, end in window_ranges(plan, length, runner.window, manager.block_size):
            positions.update(range(min(end, length), start, -runner.window))
    committed = max((at for at in plan.steps[:-1] if at in plan.checkpoints), default=0)
    return [position for position in positions if position > committed]


def _as_files(request: CachedRequest[Any], entries: dict[Entry, int]) -> dict[Entry, int]:
    specs = request.runner.row_specs(request.keys.spans[0]) or {}
    header_nbytes = _HEADER_NBYTES + _ARRAY_HEADER_NBYTES * len(specs)
    return {entry: nbytes + header_nbytes for entry, nbytes in entries.items()}


def _entry_nbytes(
    request: CachedRequest[Any], size: StateSize, positions: Iterable[int]
) -> dict[Entry, int]:
    """Return the prompt's blocks, and what it takes to resume at those positions."""
    runner, chain = request.runner, request.keys.prompt_chain()
    arrays = {block: block.num_tokens * size.token_nbytes for block in chain.blocks()}
    for position in (at for at in positions if at <= chain.num_tokens):
        if runner.window:
            row_nbytes = total_nbytes(runner.window_specs or {})
            windows = chain.windows_behind(position, runner.window)
            arrays |= {window: window.num_tokens * row_nbytes for window in windows}
        else:
            arrays[chain.checkpoint(position)] = size.checkpoint_nbytes
    return {entry: nbytes + len(entry.tokens) for entry, nbytes in arrays.items()}


def _fits_in_memory(store: PrefixStore, entries: dict[Entry, int]) -> bool:
    memory = store.memory
    with memory.lock:
        pinned = {e for e in entries if (node := memory.nodes.get(e.key)) and node.pins}
        return sum(entries[entry] for entry in entries.keys() - pinned) <= memory.room_nbytes()
