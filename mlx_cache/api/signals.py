"""Finishing the cache's writes before a signal ends a program that is not ours."""

import contextlib
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mlx_cache.reuse.manager import flush_all

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_LOCK_HOLDERS = ("mlx_cache.store.", "logging")


@contextlib.contextmanager
def flushing_on_signals() -> Iterator[None]:
    """At SIGTERM or SIGHUP, flush every store, and then do what the signal would have done.

    ``signal.signal`` and ``signal.getsignal`` are replaced meanwhile, so that the program sets and
    sees its own handlers as if ours were not in front of them.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one has handlers
        yield
        return
    relay = _Relay()
    # A forked child has a copy of the stores but not their threads, so it must not flush them.
    os.register_at_fork(after_in_child=relay.remove)
    try:
        yield
    finally:
        relay.remove()


class _Relay:
    def __init__(self) -> None:
        self._set, self._get = signal.signal, signal.getsignal
        self._handlers: dict[int, Any] = {}  # the program's, for the signals that come here first
        self._waiting: deque[int] = deque()
        self._is_busy = False  # with a flush, or with waiting for one to be safe
        self._is_removed = False
        for number in _SIGNALS:
            if (handler := self._get(number)) is not None:  # None is one that C code has set
                self.set_handler(number, handler)
        signal.signal, signal.getsignal = self.set_handler, self.get_handler

    def remove(self) -> None:
        if not self._is_removed:
            self._is_removed = True
            signal.signal, signal.getsignal = self._set, self._get
            for number in _SIGNALS:
                if self._get(number) == self._receive:
                    self._set(number, self._handlers[number])

    def get_handler(self, signalnum: int) -> Any:
        handler = self._get(signalnum)
        return self._handlers[signalnum] if handler == self._receive else handler

    def set_handler(self, signalnum: int, handler: Any) -> Any:
        """An ignored signal stays ignored, also in the program's children. Ctrl-C is left alone
        unless it is set to kill, since ``KeyboardInterrupt`` leads to a normal exit."""
        previous = self.get_handler(signalnum)
        may_end = handler == signal.SIG_DFL or (callable(handler) and signalnum != signal.SIGINT)
        if self._is_removed or signalnum not in _SIGNALS or not may_end:
            self._set(signalnum, handler)
        else:
            self._handlers.setdefault(signalnum, previous)
            self._set(signalnum, self._receive)  # which raises on any thread but the main one
            self._handlers[signalnum] = handler
        return previous

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._waiting.append(number)
        if self._is_busy:  # a closing terminal may send two
            return
        self._is_busy = True
        if (holder := _lock_holder(frame)) is None:
            self._flush_and_deliver(frame)
            return
        # The interrupted code may hold a lock that the flush needs, so let it return first.
        profiler = sys.getprofile()

        def await_return(current: FrameType, event: str, _: Any) -> None:
            if current is holder and event == "return":
                sys.setprofile(profiler if callable(profiler) else None)
                self._flush_and_deliver(current.f_back)

        sys.setprofile(await_return)

    def _flush_and_deliver(self, frame: FrameType | None) -> None:
        try:
            flush_all()
        finally:
            self._is_busy = False
            while self._waiting:
                self._deliver(self._waiting.popleft(), frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        handler = self.get_handler(number)
        if callable(handler):
            handler(number, frame)
        elif handler == signal.SIG_DFL:
            self._set(number, handler)
            signal.raise_signal(number)
            self.set_handler(number, handler)  # a container's first process survives it


def _lock_holder(frame: FrameType | None) -> FrameType | None:
    """The outermost of the running calls that may hold a lock that the writers need."""
    holder = None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_LOCK_HOLDERS):
            holder = frame
        frame = frame.f_back
    return holder
