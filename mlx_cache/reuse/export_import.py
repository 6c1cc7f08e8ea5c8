"""Carrying a prompt's state to another machine, in one file."""

from pathlib import Path
from typing import Any

from mlx_cache import checks
from mlx_cache.errors import CacheError, InputError
from mlx_cache.reuse.manager import PathLike, open_tiers
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.sizes import Size
from mlx_cache.store import PrefixStore
from mlx_cache.store.prompt_entries import prompt_records, require_room_for, store_bundle
from mlx_cache.store.tiers.base import TierError
from mlx_cache.store.tiers.bundle_file import Bundle, write_bundle


def export_bundle(store: PrefixStore, request: CachedRequest[Any], path: PathLike) -> None:
    """Write a warmed request's entries to one file."""
    if request.refusal:
        raise CacheError(f"cannot export the prompt: {request.refusal}")
    runner, keys = request.runner, request.keys
    exactly, near = request.resume_positions()
    store.flush()
    records = prompt_records(
        store.places,
        store.backend,
        keys.prompt_chain(),
        [*exactly, *near],
        runner.window,
        keys.label(),
    )
    write_bundle(Path(path).expanduser(), records, runner.identity)


def import_bundle(
    path: PathLike,
    cache_dir: PathLike,
    *,
    disk_limit: Size | None = None,
    remote: str | None = None,
    pin: bool = False,
) -> int:
    """Store what ``CacheEngine.export_bundle`` wrote in a cache folder, and on the ``remote`` if
    one is given. It needs no model, and returns the prompt's length in tokens."""
    checks.boolean("pin", pin)
    if cache_dir is None:
        raise InputError("import_bundle needs a cache_dir")
    bundle = Bundle(Path(path).expanduser())
    tiers = open_tiers(cache_dir, disk_limit, remote)
    try:
        for tier in tiers:
            require_room_for(bundle, tier)
        # The disk comes last, so that a remote which refuses writes has cost the folder nothing.
        for tier in reversed(tiers):
            tier.start()
            store_bundle(bundle, tier, pin=pin)
    except TierError as error:
        raise CacheError(f"cannot import {path}: {error}") from error
    finally:
        for tier in tiers:
            tier.close()
    return bundle.last_block.entry.end
