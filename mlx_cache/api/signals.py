"""Finishing the cache's writes before a signal ends a program that is not ours."""

import contextlib
import os
import signal
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mlx_cache.reuse.manager import flush_all

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_LOCK_HOLDERS = ("mlx_cache.store.", "logging")
_RETRY_S = 0.01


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
        self._is_flushing = False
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
        """Stand in for ``signal.signal``. An ignored signal stays ignored, in children too. Ctrl-C
        is left alone unless it is set to kill, since ``KeyboardInterrupt`` exits normally."""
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
        if self._is_flushing:  # a closing terminal may send two
            self._waiting.append(number)
        elif _may_hold_lock(frame):  # a flush now would wait for ever, so send the signal again
            with contextlib.suppress(RuntimeError):  # the program is ending, and flushes as it does
                threading.Timer(_RETRY_S, os.kill, (os.getpid(), number)).start()
        else:
            self._waiting.append(number)
            self._flush_and_deliver(frame)

    def _flush_and_deliver(self, frame: FrameType | None) -> None:
        self._is_flushing = True
        try:
            flush_all()
        finally:
            self._is_flushing = False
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


def _may_hold_lock(frame: FrameType | None) -> bool:
    """Tell whether one of the running calls may hold a lock that the writers need."""
    modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
    return any(str(name).startswith(_LOCK_HOLDERS) for name in modules)
