"""Handing a request's outputs from the model's thread to the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_GATHER_S = 0.02


class Mailbox(Generic[T]):
    """A queue that wakes its event loop at most 50 times a second for what is not urgent, since
    each waking takes the interpreter from the model's thread. Make it on the loop."""

    def __init__(self) -> None:
        self._loop, self._has_mail = asyncio.get_running_loop(), asyncio.Event()
        self._items: deque[T] = deque()
        self._is_wake_due, self._woken_s = False, 0.0

    def put(self, item: T, is_urgent: bool) -> None:
        """Add an item, from any thread."""
        self._items.append(item)
        if self._is_wake_due and not is_urgent:
            return
        self._is_wake_due, loop = True, self._loop
        with contextlib.suppress(RuntimeError):  # the event loop has ended
            if is_urgent or (at_s := self._woken_s + _GATHER_S) <= loop.time():
                loop.call_soon_threadsafe(self._has_mail.set)
            else:
                loop.call_soon_threadsafe(loop.call_at, at_s, self._has_mail.set)

    async def take(self) -> Iterator[T]:
        """Wait, and then give all that has come, which may be nothing."""
        await self._has_mail.wait()
        self._has_mail.clear()
        self._is_wake_due, self._woken_s = False, self._loop.time()
        return (self._items.popleft() for _ in range(len(self._items)))
