"""A socket that gives up on a peer which is too slow, however much there is to move."""

import time
from typing import Any

_CHUNK_NBYTES = 1 << 20


class PacedSocket:
    """An exchange, from a first send to the last receive, may take ``grace_s`` and a second for
    each ``bytes_per_s``. A plain timeout would refuse a large value, and allow a trickle."""

    def __init__(self, socket: Any, grace_s: float, bytes_per_s: float) -> None:
        self._socket, self._grace_s, self._bytes_per_s = socket, grace_s, bytes_per_s
        self._deadline = 0.0
        self._is_sending = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def sendall(self, data: Any) -> None:
        if not self._is_sending:
            self._deadline, self._is_sending = time.monotonic() + self._grace_s, True
        view = memoryview(data)
        for at in range(0, len(view), _CHUNK_NBYTES):
            chunk = view[at : at + _CHUNK_NBYTES]
            self._socket.sendall(chunk)
            self._moved(len(chunk))

    def recv(self, *args: Any) -> bytes:
        self._is_sending = False
        data: bytes = self._socket.recv(*args)
        self._moved(len(data))
        return data

    def recv_into(self, *args: Any) -> int:
        self._is_sending = False
        nbytes: int = self._socket.recv_into(*args)
        self._moved(nbytes)
        return nbytes

    def _moved(self, nbytes: int) -> None:
        self._deadline += nbytes / self._bytes_per_s
        if time.monotonic() > self._deadline:
            raise TimeoutError("too slow")
