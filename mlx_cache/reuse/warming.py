"""Storing a prompt for which no reply is wanted, and pinning it."""

from typing import Any

from mlx_cache.errors import InputError, UnsupportedError
from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.request import CachedRequest, OnStep
from mlx_cache.reuse.room import require_room


def warm(
    manager: StoreManager, request: CachedRequest[Any], *, pin: bool, on_step: OnStep = None
) -> None:
    """Prefill and store the whole prompt on this thread. Every rank must call it."""
    if pin:
        require_pinnable(manager, request)
    request.warm(on_step)
    if pin:
        request.pin()


def require_pinnable(manager: StoreManager, request: CachedRequest[Any]) -> None:
    """Raise on every rank unless the prompt can be pinned, before anything is evicted for it."""
    if not request.stores:
        raise InputError("pin cannot be combined with store=False")
    with request.runner.ranks.together():
        if request.refusal:
            raise UnsupportedError(f"cannot pin the prompt: {request.refusal.details[0]}")
        require_room(manager, request, for_pin=True)
