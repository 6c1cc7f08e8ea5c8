"""Running one completion through its protocol, and keeping its stream alive."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus

from mlx_cache.chats.chat import Json
from mlx_cache.errors import first_line
from mlx_cache.serving.chat_path import ChatPath, HttpError
from mlx_cache.serving.generator import Generator
from mlx_cache.serving.protocols.base import Events, Protocol, StopReply

logger = logging.getLogger("mlx_cache")

KEEP_ALIVE_S = 5.0


class Replying:
    """A stream begins with its first event, so that an earlier failure still gets its status."""

    def __init__(
        self,
        protocol: Protocol,
        open_stream: Callable[[], Callable[[bytes], object]],
        has_client_gone: Callable[[], bool],
    ) -> None:
        self.message: Json = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": []}
        self._protocol, self._open_stream = protocol, open_stream
        self._write: Callable[[bytes], object] | None = None
        self._has_client_gone = has_client_gone
        self._lock = threading.Lock()

    def run(self, generator: Generator, fingerprint: str) -> bool:
        """False if the stream has ended with a failure. Before a stream, that raises instead."""
        protocol = self._protocol
        try:
            with self._keeping_alive(), contextlib.suppress(StopReply):
                request = protocol.path, protocol.request, protocol.job
                ChatPath(generator, fingerprint, *request, self._on_output)
        except Exception as error:
            if self._write is None or isinstance(error, ConnectionError):
                raise
            status, message = status_of(error), first_line(error)
            self._send(lambda: protocol.fail(status, message))
            return False
        self._send(protocol.end)
        return True

    def _on_output(self, output: Json | str) -> None:
        if self._protocol.job.is_abandoned:
            raise ConnectionAbortedError
        if isinstance(output, str):
            self._send(lambda: self._protocol.keep_alive(output))
            return
        for choice in output["choices"]:
            said = choice.get("delta") or choice.get("message") or {}
            for name in ("content", "reasoning", "tool_calls"):
                if said.get(name):
                    self.message[name] += said[name]
        self._send(lambda: self._protocol.add(output))

    @contextlib.contextmanager
    def _keeping_alive(self) -> Iterator[None]:
        """mlx-lm is silent in a queue, inside a prefill step, and until a tool call is whole.
        This also notices a client that has gone meanwhile."""
        is_over = threading.Event()

        def keep_alive() -> None:
            try:
                while not is_over.wait(KEEP_ALIVE_S):
                    if self._protocol.is_streamed:
                        self._send(lambda: self._protocol.keep_alive(": keepalive"))
                    elif self._has_client_gone():
                        raise ConnectionAbortedError
            except OSError:
                self._protocol.job.is_abandoned = True

        thread = threading.Thread(target=keep_alive, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _send(self, make: Callable[[], Events]) -> None:
        with self._lock:
            if self._protocol.is_streamed and self._write is None:
                self._write = self._open_stream()
                self._write(b"".join(map(_encode, self._protocol.begin())))
            for event in make():
                if self._write:
                    self._write(_encode(event))


def status_of(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    logger.error("a request failed: %r", first_line(error))
    return HTTPStatus.INTERNAL_SERVER_ERROR


def _encode(event: Json | str) -> bytes:
    if isinstance(event, dict):
        name = f"event: {event['type']}\n" if "type" in event else ""
        event = f"{name}data: {json.dumps(event)}"
    return f"{event}\n\n".encode()
