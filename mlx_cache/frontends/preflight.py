"""Checks that a call makes before it stores anything, since storing evicts."""

import os
import tempfile
from pathlib import Path

from mlx_cache.backends.tensors import total_nbytes, with_rows
from mlx_cache.engine import room
from mlx_cache.engine.manager import StoreManager
from mlx_cache.engine.request import CachedRequest
from mlx_cache.errors import CacheError, InputError, UnsupportedError
from mlx_cache.layers import files
from mlx_cache.runners.mlx_runner import MLXRunner, as_array

NO_ROOM = "it is over --disk-limit, or the folder is unusable"


def require_writable(path: str | os.PathLike[str]) -> None:
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder")
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error


def require_one_rank(request: CachedRequest[MLXRunner]) -> None:
    if request.runner.target.layout.group:
        raise UnsupportedError("one file cannot hold the state of a model on several ranks")


def require_exportable(request: CachedRequest[MLXRunner], path: str | os.PathLike[str]) -> None:
    """Raise unless the prompt's state can be written there, as one of mlx-lm's files."""
    require_writable(path)
    files.require_stock(request.runner.new_cache())
    state_size(request)


def require_room(
    manager: StoreManager, request: CachedRequest[MLXRunner], *, for_pin: bool = False
) -> None:
    """Raise unless the whole prompt can be stored. A request that stores nothing passes."""
    if request.refusal is None:
        room.require_room(manager, request, state_size(request), for_pin=for_pin)


def require_room_to_begin(manager: StoreManager, request: CachedRequest[MLXRunner]) -> None:
    """For ``mlx-cache warm``, which is content with a part of the prompt."""
    if not request.refusal and not room.can_begin(manager.store, request, state_size(request)):
        raise CacheError(f"nothing could be stored: {NO_ROOM}")


def state_size(request: CachedRequest[MLXRunner]) -> room.StateSize:
    """This also raises what mlx-lm would, later on, for a ``kv_bits`` that it cannot apply."""
    request.require_feedable()
    runner, length = request.runner, len(request.tokens)
    token_nbytes = runner.token_nbytes
    if runner.draft:
        token_nbytes += total_nbytes(runner.draft.layout.rows or {})
    if runner.schedule.quantization_cut(length) is not None:
        cache = runner.new_cache(quantized=True)[: runner.target.layout.config.num_layers]
        runner.target.model(as_array(request.inputs[:1])[None], cache=cache)  # never evaluated
        if request.keys.stages[-1].quantized_at is not None:
            specs = runner.tracked.backend.specs(runner.rows(cache))
            token_nbytes = total_nbytes(with_rows(specs, 1))
    window = runner.target.layout.config.get_max_window_size()  # which a short prompt does not fill
    share = min(1.0, length / window) if window else 1.0
    return room.StateSize(token_nbytes, int(runner.checkpoint_nbytes * share))
