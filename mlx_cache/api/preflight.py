"""Checks that a call makes before it stores anything, since storing evicts."""

import os
import tempfile
from pathlib import Path

from mlx_cache.errors import CacheError, InputError, UnsupportedError
from mlx_cache.models import cache_files
from mlx_cache.models.room import state_size
from mlx_cache.models.runner import MLXRunner
from mlx_cache.reuse import room
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.request import CachedRequest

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
    cache_files.require_stock(request.runner.new_cache())
    state_size(request)


def require_room_to_begin(manager: StoreManager, request: CachedRequest[MLXRunner]) -> None:
    """For ``mlx-cache warm``, which is content with a part of the prompt."""
    if not request.refusal and not room.can_begin(manager.store, request, state_size(request)):
        raise CacheError(f"nothing could be stored: {NO_ROOM}")
