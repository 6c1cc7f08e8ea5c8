"""Letting a call wait for another thread that is prefilling the same prefix."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mlx_cache.reuse.manager import StoreManager
from mlx_cache.reuse.request import CachedRequest
from mlx_cache.reuse.sharing import WORTH_SHARING, shareable_length


@dataclass(eq=False)
class _Prefill:
    manager: StoreManager
    request: CachedRequest[Any]
    thread: int = field(default_factory=threading.get_ident)
    is_awaited: bool = False


_prefills: list[_Prefill] = []  # those that are running
_changed = threading.Condition()


@contextlib.contextmanager
def after_overlapping_prefills(
    manager: StoreManager, request: CachedRequest[Any]
) -> Iterator[None]:
    """Wait while another thread prefills what this request lacks. The block then restores and
    prefills the request, and others wait for it in turn."""
    own = _Prefill(manager, request)
    with _changed:
        while lender := _lender_of(own):
            lender.is_awaited = True
            _changed.wait()
        if request.stores and request.runner.ranks.size == 1:
            _prefills.append(own)
    try:
        yield
        if own.is_awaited:  # otherwise it is committed only after the first token
            request.commit_as_fork()
    finally:
        with _changed:
            _prefills[:] = [each for each in _prefills if each is not own]
            _changed.notify_all()


def _lender_of(own: _Prefill) -> _Prefill | None:
    """A thread that is inside a prefill, as in a progress callback, waits for nobody."""
    others = [each for each in _prefills if each.manager is own.manager]
    if not others or any(each.thread == own.thread for each in _prefills):
        return None
    least = own.request.stored_tokens() + WORTH_SHARING
    return next((p for p in others if shareable_length(p.request, own.request) >= least), None)
